"""Tells the first update after a rollout, in which the policy is still the one that acted."""

import torch

from workbench.watching.ledger import Ledger
from workbench.watching.optimisers import Optimised
from workbench.watching.rules.update import Update, is_weight
from workbench.watching.tracing.tracer import Tracer

_ACTION_DRAWS = {"multinomial", "normal", "bernoulli"}


class FreshRollouts:
    def __init__(self, ledger: Ledger, tracer: Tracer) -> None:
        self._ledger, self._tracer = ledger, tracer
        self._last_steps: dict[Optimised, tuple[int, int]] = {}
        """By optimiser: the environment's steps and the traced operations before its last step."""

    def see_step(self, optimised: Optimised) -> None:
        self._last_steps[optimised] = self._ledger.env_steps, self._tracer.count

    def forget(self, optimised: Optimised) -> None:
        self._last_steps.pop(optimised, None)

    def precede(self, update: Update, scores: torch.Tensor, weights: list[torch.Tensor]) -> bool:
        """Whether the policy has acted since its weights last changed. A critic may have learnt in
        between. Without an environment, the actions behind the `scores` must be drawn since then.
        """
        if update.after_rollout:
            return True
        ids = set(map(id, weights))
        steps = [
            step
            for optimised, step in list(self._last_steps.items())
            if not ids.isdisjoint(map(id, optimised.weights))
        ]
        if not steps:
            return False
        env_steps, operations = max(steps)
        if self._ledger.env_steps:
            return self._ledger.env_steps > env_steps
        tape = update.tape
        for entry in tape.ancestry(scores):
            if entry.op.name in _ACTION_DRAWS and any(
                is_weight(read)
                for given in entry.inputs
                for earlier in tape.ancestry(given, entry.index)
                for read in earlier.inputs
            ):
                return entry.index >= operations  # It is the oldest draw.
        return False
