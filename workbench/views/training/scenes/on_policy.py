"""The scenes of on-policy runs: a return for each role, and an animation of one episode."""

from typing import Any

import numpy as np
import panel as pn
import panel_material_ui as pmui
import param
from panel.custom import JSComponent

from workbench.runs.follower import RunFollower
from workbench.samplers.catalogue import OURS
from workbench.views.common.assets import ASSETS
from workbench.views.common.curves import Curve, CurvePlot
from workbench.views.common.plots import plot_row
from workbench.views.common.text import Text
from workbench.views.training.scenes.base import ON_POLICY_CURVES, Scene, curve_among

_EVIDENCE = Curve(
    "sampler_evidence",
    "Against the sampler",
    "1 is the alarm",
    explain="Evidence that the draws depart from the policy's probabilities, or are dependent.",
)
_OF_ROLE = "The reward that one agent of this role collected, on average, in recent episodes."
_MOST_ROLES, _MOST_BUTTONS = 4, 6


MAX_FRAMES = 5000


def _of_role(curve: Curve, role: object) -> Curve:
    return curve._replace(metric=f"{role}/{curve.metric}", title=f"{curve.title}, {role}")


class RolesScene(Scene):
    """The scene of any on-policy run: a return for each role, and one role's other curves."""

    def __init__(self) -> None:
        self._roles: list[str] = []
        self._linked_role = ""
        self._returns: list[CurvePlot] = []
        self._role = pmui.RadioButtonGroup(size="small", margin=(6, 10), options=[""])
        self._top, self._bottom = (pn.Column(sizing_mode="stretch_width") for _ in range(2))

    @property
    def role(self) -> str:
        return "" if self._role.value == self._role.options[0] else str(self._role.value)

    @role.setter
    def role(self, name: str) -> None:
        self._linked_role = name
        if name in self._role.options:
            self._role.value = name

    def figures(self) -> list[Any]:
        return [self._top, *self.own_figures(), self._bottom]

    def own_figures(self) -> list[Any]:
        return []

    @classmethod
    def describe(cls, metric: str) -> Curve | None:
        role, _, name = metric.rpartition("/")
        curve = curve_among((*ON_POLICY_CURVES, _EVIDENCE), name)
        return _of_role(curve, role) if curve and role else curve

    def curves(self, run: RunFollower | None) -> tuple[Curve, ...]:
        first, *of_role, speed = ON_POLICY_CURVES
        settings = run.manifest["settings"] if run else {}
        is_ours = settings.get("sampler", OURS) == OURS and not settings.get("own_sampler")
        if not self._roles:
            return first, *of_role, speed if is_ours else _EVIDENCE
        role = self._role.value
        named = (_of_role(curve, role) for curve in of_role if curve.metric != "clip_fraction")
        return first, *named, _EVIDENCE, speed

    def display(self, run: RunFollower | None, grew: bool) -> None:
        if not grew:
            return
        names = run.series if run else ()
        roles = [name.removesuffix("/return") for name in names if name.endswith("/return")]
        if roles != self._roles:
            self._roles = roles
            self._returns = [
                CurvePlot(
                    Curve(
                        f"{role}/return", f"Return, {role}", "reward per agent", explain=_OF_ROLE
                    ),
                    height=140,
                )
                for role in roles[:_MOST_ROLES]
            ]
            offered = roles[:_MOST_BUTTONS] or [""]
            self._role.param.update(options=offered, value=offered[0], width=130 * len(offered))
            self.role = self._linked_role
            self._top.objects = [plot_row(*(each.plot for each in self._returns))] if roles else []
            self._bottom.objects = [self._role] if roles else []
            if len(roles) > _MOST_ROLES:
                more = f"There are {len(roles)} roles. “Curves” has the series of the others."
                self._bottom.append(Text("hint", more))
        for plot in self._returns:
            plot.display(run, self.earlier)


class Animation(JSComponent):
    """One episode, which plays in the browser, so that the server sends it only once."""

    episode = param.Dict({})

    def __init__(self, width: int) -> None:
        super().__init__(width=width, margin=(4, 8, 0, 8))  # type: ignore[no-untyped-call]
        self._recorded: object = None

    def follow(self, run: RunFollower | None) -> None:
        """Plays the run's latest episode, or nothing if its file cannot be played."""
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


class CartPoleScene(RolesScene):
    """The scene of a CartPole run, which plays its latest episode."""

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


class TagScene(RolesScene):
    """The scene of a Tag run, which plays its latest episode."""

    hint = "The return is the taggers' mean. Train once, then again with a broken sampler."

    def __init__(self) -> None:
        super().__init__()
        self._animation = TagAnimation(width=260)

    def beside(self) -> list[Any]:
        return [self._animation]

    def display(self, run: RunFollower | None, grew: bool) -> None:
        super().display(run, grew)
        self._animation.follow(run)
