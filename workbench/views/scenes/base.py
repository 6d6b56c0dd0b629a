"""The scene of a run that has no pictures of its own, and the base of the others."""

from typing import Any

from workbench.runs.follower import RunFollower
from workbench.views.curves import Curve

ON_POLICY_CURVES = (
    Curve("return", "Return", "mean of last 100"),
    Curve("policy_loss", "Policy loss", "clipped objective"),
    Curve("value_loss", "Value loss", "squared error"),
    Curve("entropy", "Entropy", "nats"),
    Curve("kl", "KL", "nats"),
    Curve("clip_fraction", "Clip fraction", "share of samples"),
    Curve("explained_variance", "Explained variance", "1 is perfect"),
    Curve("grad_norm", "Gradient norm", "before clipping"),
    Curve("steps_per_second", "Speed", "steps per second"),
)


class Scene:
    """Builds its figures once, and then only receives data."""

    hint = ""
    """Shown under the settings."""

    def curves(self, run: RunFollower | None) -> tuple[Curve, ...]:
        """At most nine, the large one first."""
        return ON_POLICY_CURVES

    def beside(self) -> list[Any]:
        """Narrow things that go to the right of the large curve."""
        return []

    def figures(self) -> list[Any]:
        """Rows that go between the large curve and the small ones."""
        return []

    def display(self, run: RunFollower | None, grew: bool) -> None:
        """Called several times a second. `grew` says whether any curve has changed.

        Anybody may have written the folder, so a document of the wrong shape shows nothing.
        """
