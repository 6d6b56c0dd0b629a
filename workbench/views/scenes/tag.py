"""The scene of both games of Tag."""

from typing import Any

from workbench.runs.follower import RunFollower
from workbench.views.scenes.animation import TagAnimation
from workbench.views.scenes.roles import RolesScene


class TagScene(RolesScene):
    hint = "The return is the taggers' mean. Train once, then again with a broken sampler."

    def __init__(self) -> None:
        super().__init__()
        self._animation = TagAnimation(width=260)

    def beside(self) -> list[Any]:
        return [self._animation]

    def display(self, run: RunFollower | None, grew: bool) -> None:
        super().display(run, grew)
        self._animation.follow(run)
