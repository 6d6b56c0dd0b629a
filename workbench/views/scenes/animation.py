"""The animation of one episode. It plays in the browser, so the server sends it only once."""

from typing import Any

import numpy as np
import param
from panel.custom import JSComponent

from workbench.runs.follower import RunFollower
from workbench.views.assets import ASSETS

MAX_FRAMES = 5000


class Animation(JSComponent):
    episode = param.Dict({})

    def __init__(self, width: int) -> None:
        super().__init__(width=width, margin=(4, 8, 0, 8))  # type: ignore[no-untyped-call]
        self._recorded: object = None

    def follow(self, run: RunFollower | None) -> None:
        """An episode file that cannot be played shows nothing."""
        recorded = run.episode if run else None
        if recorded is self._recorded:
            return
        self._recorded = recorded
        try:
            assert recorded
            frames = self.drawn(np.nan_to_num(np.array(recorded["frames"][:MAX_FRAMES], float)))
            title = f"Policy after {int(recorded['step']):,} steps"
        except (AssertionError, KeyError, IndexError, TypeError, ValueError, OverflowError):
            self.episode = {}
        else:
            self.episode = {"title": title, "frames": frames.tolist()}

    def drawn(self, frames: Any) -> Any:
        """What its script needs of the recorded frames."""
        raise NotImplementedError


class CartPoleAnimation(Animation):
    _esm = (ASSETS / "cartpole.js").read_text(encoding="utf-8")

    def drawn(self, frames: Any) -> Any:
        return frames[:, [0, 2]]


class TagAnimation(Animation):
    _esm = (ASSETS / "tag.js").read_text(encoding="utf-8")

    def drawn(self, frames: Any) -> Any:
        return frames[:, [0, 1, 2], :].clip(0, 1000).astype(int)
