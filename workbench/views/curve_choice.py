"""Which of a run's series the Training view draws."""

from collections.abc import Iterable

import panel_material_ui as pmui

from workbench.views.curves import Curve
from workbench.views.followed_logs import Followed
from workbench.views.form import FULL_WIDTH
from workbench.views.metric_names import same_metric

PLOTS = 9
NO_CURVE = Curve("", "", "", "")
# With more series than plots, those whose names hold one of these words are drawn first.
_INTERESTING = ("return", "rew", "loss", "grad", "entropy", "kl")
_STEPS = "optimiser steps"
_WATCHERS = {
    "episode_return": (
        "Episode return",
        "sum of rewards",
        "environment steps",
        "What each episode collected, as the environment gave it; it should rise.",
    ),
    "loss": ("Loss", "value", _STEPS, "What this line called backward on; in RL it need not fall."),
    "grad_norm": (
        "Gradient norm",
        "at the step",
        _STEPS,
        "The length of the gradient that the optimiser used. Steady growth comes before a NaN.",
    ),
    "entropy": (
        "Entropy",
        "nats",
        _STEPS,
        "How undecided the policy is. If it falls to 0 early, the agent stops exploring.",
    ),
    "deviation": (
        "Policy's σ",
        "geometric mean",
        _STEPS,
        "The size of the policy's noise. If it falls to 0 early, the agent stops exploring.",
    ),
}


class CurveChoice:
    def __init__(self) -> None:
        self.control = pmui.MultiChoice(
            label="Curves (or else the likeliest)",
            max_items=PLOTS,
            visual_size="small",
            **FULL_WIDTH,
        )
        self._asked: object = None
        self._curves: list[Curve] = []

    def curves(self, run: Followed | None, ours: tuple[Curve, ...]) -> list[Curve]:
        """One for each plot, the large one first."""
        asked = run, run and len(run.series), ours, list(self.control.value)
        if asked != self._asked:  # Among hundreds of series, this is too slow for every poll.
            self._asked, self._curves = asked, self._choose(run, ours)
        return self._curves

    def _choose(self, run: Followed | None, ours: tuple[Curve, ...]) -> list[Curve]:
        known = [same_metric(curve.metric, run.series) for curve in ours] if run else []
        ranked = sorted(run.series, key=_rank) if run else []
        names = list(dict.fromkeys([*filter(None, known), *ranked]))
        if run and run.manifest.get("command") == "watch":
            names = ranked
        chosen = self._offer(names)
        if run is None or run.manifest.get("command") == "train":
            named = {curve.metric: curve for curve in ours}
            curves = [named.get(name) or curve_of(name) for name in chosen] or list(ours)
        else:
            curves = [curve_of(name) for name in chosen or names]
        return [*curves, *[NO_CURVE] * PLOTS][:PLOTS]

    def among(self, names: Iterable[str]) -> list[str]:
        ranked = sorted(names, key=_rank)
        return (self._offer(ranked) or ranked)[:PLOTS]

    def _offer(self, names: list[str]) -> list[str]:
        """Returns those that are chosen."""
        if names != self.control.options:
            self.control.options = names
        return [name for name in self.control.value if name in names]


def _rank(name: str) -> int:
    words = (i for i, word in enumerate(_INTERESTING) if word in name.lower())
    return next(words, len(_INTERESTING))


def curve_of(name: str) -> Curve:
    kind, at, place = name.partition("@")
    if at and kind in _WATCHERS:
        title, *rest = _WATCHERS[kind]
        return Curve(name, title if place == "env" else f"{title}, {place}", *rest)
    return Curve(name, name, "value")
