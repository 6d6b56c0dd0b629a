"""The scene of a run that has no pictures of its own, and the base of the others."""

from collections.abc import Iterable, Sequence
from typing import Any

from workbench.runs.follower import RunFollower
from workbench.views.common.curves import Curve
from workbench.views.common.followed_logs import Followed

ON_POLICY_CURVES = (
    Curve(
        "return",
        "Return",
        "reward per episode",
        explain="The mean reward that recent episodes collected; it should rise.",
    ),
    Curve(
        "policy_loss",
        "Policy loss",
        "objective",
        explain="What the policy's update lowers. It stays near 0 and does not measure progress.",
    ),
    Curve(
        "value_loss",
        "Value loss",
        "squared error",
        explain="How far the critic's predictions are from the returns; it can rise as they grow.",
    ),
    Curve(
        "entropy",
        "Entropy",
        "nats",
        explain="How undecided the policy is. If it falls to 0 early, the agent stops exploring.",
    ),
    Curve(
        "kl",
        "KL",
        "nats",
        explain="How far an update moved the policy. Above about 0.05, the steps are too large.",
    ),
    Curve(
        "clip_fraction",
        "Clip fraction",
        "share of samples",
        explain="The share of samples whose probability moved beyond PPO's clip range.",
    ),
    Curve(
        "explained_variance",
        "Explained variance",
        "1 is perfect",
        explain="How much of the returns' variation the critic predicts; 0 is none of it.",
    ),
    Curve(
        "grad_norm",
        "Gradient norm",
        "L2 norm",
        explain="The gradient's length before it is capped. Steady growth comes before a NaN.",
    ),
    Curve(
        "steps_per_second",
        "Speed",
        "steps per second",
        explain="Steps of all environments per second, with the updates' time included.",
    ),
)


def curve_among(curves: Iterable[Curve], metric: str) -> Curve | None:
    return next((curve for curve in curves if curve.metric == metric), None)


def document_of(run: Followed | None, name: str) -> dict[str, Any]:
    """Returns one of a run's JSON files. Another program's log has none."""
    return run.document(name) if isinstance(run, RunFollower) else {}


class Scene:
    """What the Training view shows of one kind of run, beside its curves.

    A scene builds its figures once, and then only receives data.
    """

    hint = ""
    """Shown under the settings."""
    listed_runs: Sequence[str] = ()
    """The names of the runs that this visitor may see, newest first."""
    earlier: Sequence[Followed] = ()
    """The runs to overlay, in every plot for which they have data."""

    @classmethod
    def describe(cls, metric: str) -> Curve | None:
        """The title, units and explanation of one of the run's series."""
        return curve_among(ON_POLICY_CURVES, metric)

    def curves(self, run: RunFollower | None) -> tuple[Curve, ...]:
        """Returns the curves to draw: at most nine, the large one first."""
        return ON_POLICY_CURVES

    def beside(self) -> list[Any]:
        """Narrow things that go to the right of the large curve."""
        return []

    def figures(self) -> list[Any]:
        """Rows that go between the large curve and the small ones."""
        return []

    def display(self, run: RunFollower | None, grew: bool) -> None:
        """Called several times a second. `grew` says whether any curve or overlay has changed.

        Anybody may have written the folder, so a document of the wrong shape shows nothing.
        """
