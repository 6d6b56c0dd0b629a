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
_WATCHERS = {
    "episode_return": ("Episode return", "sum of rewards", "environment steps"),
    "loss": ("Loss", "value", "optimiser steps"),
    "grad_norm": ("Gradient norm", "at the step", "optimiser steps"),
    "entropy": ("Entropy", "nats", "optimiser steps"),
    "deviation": ("Policy's σ", "geometric mean", "optimiser steps"),
}


class CurveChoice:
    def __init__(self) -> None:
        self.control = pmui.MultiChoice(
            label="Curves (or else the likeliest)",
            max_items=PLOTS,
            visual_size="small",
            **FULL_WIDTH,
        )

    def curves(self, run: Followed | None, ours: tuple[Curve, ...]) -> list[Curve]:
        """One for each plot, the large one first."""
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
        title, unit, steps = _WATCHERS[kind]
        return Curve(name, title if place == "env" else f"{title}, {place}", unit, steps)
    return Curve(name, name, "value")
