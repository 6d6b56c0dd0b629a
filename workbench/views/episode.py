"""The animation of one episode. It plays in the browser, so the server sends it only once."""

from typing import Any

import numpy as np
import param
from panel.custom import JSComponent

from workbench.views.assets import ASSETS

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
