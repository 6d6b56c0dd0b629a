"""A run that learns from logs: its estimates, beside the true value."""

from typing import Any

from workbench.reporting.results import ESTIMATORS
from workbench.runs.folder import STATUS
from workbench.runs.follower import RunFollower
from workbench.views.common.curves import Curve
from workbench.views.common.estimate_plots import EstimatePlot
from workbench.views.common.plots import plot_row
from workbench.views.training.scenes.base import Scene, curve_among, document_of

_CURVES = tuple(
    Curve(metric, title, unit, "updates", explain)
    for metric, title, unit, explain in (
        ("return", "Return", "reward per episode", "What greedy play earns in the environment."),
        ("td_loss", "TD loss", "of Q", "It can be small while the policy is bad."),
        (
            "predicted_q",
            "Predicted Q",
            "discounted reward",
            "At an episode's start. It should meet the realised return.",
        ),
        (
            "realised_return",
            "Realised return",
            "discounted reward",
            "What the policy earns when run.",
        ),
        ("weighted_dr", "Weighted DR", "discounted reward", "That return, by the logs alone."),
        ("effective_episodes", "Effective episodes", "count", "Below 30, there is no interval."),
        ("reward_loss", "Reward loss", "squared error", "Of the estimates' model of the reward."),
        ("evaluation_loss", "Evaluation loss", "of F", "Of their model of the policy's value."),
        ("steps_per_second", "Speed", "updates per second", "It dips at each evaluation."),
    )
)
_MEAN_Q = Curve(
    "mean_q", "Mean Q", "discounted reward", "updates", "Steady growth means divergence."
)
_OF_ESTIMATE = "What this estimator makes of the policy at each evaluation, from the logs alone."


class OfflineScene(Scene):
    """The scene of a run that learns from logs."""

    hint = "The Offline tab shows the dataset too, and takes uploads."

    def __init__(self) -> None:
        self._plots = [EstimatePlot(per, 200) for per in ("episode", "step")]
        self._stored: object = None

    @classmethod
    def describe(cls, metric: str) -> Curve | None:
        if metric in ESTIMATORS:
            estimate = Curve(metric, ESTIMATORS[metric], "estimate", "updates", _OF_ESTIMATE)
            return curve_among(_CURVES, metric) or estimate
        return curve_among((*_CURVES, _MEAN_Q), metric)

    def curves(self, run: RunFollower | None) -> tuple[Curve, ...]:
        return _CURVES

    def figures(self) -> list[Any]:
        return [plot_row(*(each.plot for each in self._plots))]

    def display(self, run: RunFollower | None, grew: bool) -> None:
        stored = [(each, document_of(each, STATUS)) for each in (run, *self.earlier)]
        if stored != self._stored:
            self._stored = stored
            for plot in self._plots:
                plot.display(stored[0][1])
                plot.overlay(self.earlier)
