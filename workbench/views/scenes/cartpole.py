"""CartPole's scene."""

from typing import Any

from workbench.runs.follower import RunFollower
from workbench.views.scenes.animation import CartPoleAnimation
from workbench.views.scenes.roles import RolesScene


class CartPoleScene(RolesScene):
    hint = (
        "Explained variance falls once the pole stays up: returns are then all alike, with "
        "nothing left to explain."
    )

    def __init__(self) -> None:
        super().__init__()
        self._animation = CartPoleAnimation(width=260)

    def beside(self) -> list[Any]:
        return [self._animation]

    def display(self, run: RunFollower | None, grew: bool) -> None:
        self._animation.follow(run)
