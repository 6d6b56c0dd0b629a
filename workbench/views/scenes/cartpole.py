"""The animation of one episode. It plays in the browser, so the server sends it only once."""

from typing import Any

import numpy as np
import param
from panel.custom import JSComponent

from workbench.runs.follower import RunFollower
from workbench.views.assets import ASSETS
from workbench.views.scenes.base import Scene

MAX_FRAMES = 5000


class CartPoleAnimation(JSComponent):
    episode = param.Dict({})

    _esm = (ASSETS / "cartpole.js").read_text(encoding="utf-8")

    def __init__(self) -> None:
        super().__init__(width=260, margin=(4, 8, 0, 8))  # type: ignore[no-untyped-call]

    def display(self, recorded: dict[str, Any]) -> None:
        """`recorded` is a run's episode file. One that cannot be played shows nothing."""
        try:
            frames = np.array(recorded["frames"][:MAX_FRAMES], dtype=np.float64)[:, [0, 2]]
            title = f"Policy after {int(recorded['step']):,} steps"
        except (KeyError, IndexError, TypeError, ValueError, OverflowError):
            self.episode = {}
        else:
            self.episode = {"title": title, "frames": np.nan_to_num(frames).tolist()}


class CartPoleScene(Scene):
    hint = (
        "Explained variance falls once the pole stays up: returns are then all alike, with "
        "nothing left to explain."
    )

    def __init__(self) -> None:
        self._animation = CartPoleAnimation()
        self._episode: object = None

    def beside(self) -> list[Any]:
        return [self._animation]

    def display(self, run: RunFollower | None, grew: bool) -> None:
        episode = run.episode if run else None
        if episode is not self._episode:
            self._episode = episode
            self._animation.display(episode or {})
