"""Whether the hooks look closely, or rest.

A resting hook only checks for NaN and counts. It emits no event, except at one step in `STRIDE`.
"""

from time import monotonic

STRIDE = 128
"""While the hooks rest, one optimiser step in so many is still looked at closely."""
ENV_STRIDE = 127
"""The same for environments. It is prime, so that it keeps to no place in a rollout."""
_TICK_SECONDS = 0.5


class Attention:
    """The parts of the watcher that need to see every step just now. With none, the hooks rest."""

    def __init__(self) -> None:
        self.on_updates: set[object] = set()
        """Those that need each backward pass and optimiser step."""
        self.on_environments: set[object] = set()
        self._tick_at = 0.0

    def ask(self, who: object, updates: bool = False, environments: bool = False) -> None:
        """Says what `who` needs from now on, in place of what it asked for before."""
        (self.on_updates.add if updates else self.on_updates.discard)(who)
        (self.on_environments.add if environments else self.on_environments.discard)(who)

    def tick_is_due(self) -> bool:
        """Whether a resting hook should emit a `Tick`, so that the page stays up to date."""
        if (now := monotonic()) < self._tick_at:
            return False
        self._tick_at = now + _TICK_SECONDS
        return True
