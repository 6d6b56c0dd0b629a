"""Runs the rules that need torch. One that fails does not keep the others from running."""

from typing import TYPE_CHECKING

import torch
from torch.utils.weak import WeakIdKeyDictionary

from workbench.watching.optimisers import Optimised
from workbench.watching.rules.broadcast import Broadcast
from workbench.watching.rules.fresh_rollouts import FreshRollouts
from workbench.watching.rules.gradients import Gradients
from workbench.watching.rules.policy import Policy
from workbench.watching.rules.ratio import Ratio
from workbench.watching.rules.rollouts import Rollouts
from workbench.watching.rules.square_batch import see_square_batches
from workbench.watching.rules.targets import STEPS_APART, Targets
from workbench.watching.rules.update import Update
from workbench.watching.rules.wide_target import see_wide_targets
from workbench.watching.sites import Site
from workbench.watching.tracing.backward import BackwardTrace
from workbench.watching.tracing.measure import unobserved
from workbench.watching.tracing.tape import Entry
from workbench.watching.tracing.tracing import Tracing

if TYPE_CHECKING:
    from workbench.watching.session import Session

_EVERY_UPDATE_UNTIL = 32
# After that, this many operations run between two updates that are examined, per one examined.
_OPS_PER_EXAMINED = 4


class Rules:
    def __init__(self, session: "Session", tracing: Tracing) -> None:
        self._ledger = ledger = session.ledger
        self.stepped: WeakIdKeyDictionary = WeakIdKeyDictionary()
        """The weights of the optimisers that have taken a step."""
        stepped = self.stepped.__contains__
        self._tracer = tracing.tracer
        self._broadcast = Broadcast(ledger)
        self._fresh_rollouts = FreshRollouts(ledger, tracing.tracer)
        self._ratio = Ratio(ledger, tracing, stepped, self._fresh_rollouts)
        learning = WeakIdKeyDictionary()  # the weights that have had a gradient
        self.targets = Targets(ledger, tracing.models, stepped, learning.__contains__)
        self._gradients = Gradients(ledger, tracing, learning, self.targets.holds)
        self._policy = Policy(session.patches, ledger, session.metrics, session.envs.saturation)
        session.envs.episodes.on_returns = self._policy.progress.see_returns
        self._ends = session.envs.episodes.ends
        self._rollouts = Rollouts(session.patches, ledger)
        self._examined: dict[str, tuple[int, int]] = {}
        tracing.tracer.on_batch.append(self._see_entries)

    def _see_entries(self, entries: list[Entry]) -> None:
        for rule in (self._ratio, self.targets, self._policy):
            with self._ledger.guard(f"checking {type(rule).__name__.lower()}"):
                rule.see_entries(entries)

    def see_rollout(self, steps: int) -> None:
        with self._ledger.guard("checking a rollout"):
            ends = self._ends[self._ledger.env_steps - steps : self._ledger.env_steps]
            self._rollouts.see_variables(steps, ends, self._tracer.tape)

    def see_update(self, loss: torch.Tensor, site: Site, after_rollout: bool) -> Update | None:
        times, due_at = self._examined.get(site.label, (0, 0))
        long_rollout = after_rollout and self._tracer.count >= due_at - _OPS_PER_EXAMINED * 50
        if times >= _EVERY_UPDATE_UNTIL and self._tracer.count < due_at and not long_rollout:
            return None
        update = Update(self._tracer.tape, loss, site, after_rollout)
        due_at = self._tracer.count + _OPS_PER_EXAMINED * len(update.entries)
        self._examined[site.label] = times + 1, due_at
        if not update.entries:  # The loss was computed out of the trace's sight.
            return update
        with self._ledger.guard("checking shapes"):
            see_wide_targets(update, self._ledger, self._broadcast.see(update))
            see_square_batches(update, self._ledger)
        for rule in (self._ratio, self.targets, self._policy):
            with self._ledger.guard(f"checking {type(rule).__name__.lower()}"):
                rule.see(update)
        return update

    def after_backward(self) -> None:
        with self._ledger.guard("checking ratio"), unobserved():
            self._ratio.after_backward()

    def see_step(
        self, optimised: Optimised, loss: float, update: Update | None, trace: BackwardTrace | None
    ) -> None:
        self._fresh_rollouts.see_step(optimised)
        with self._ledger.guard("checking gradients"):
            self._gradients.see(optimised, loss, update, trace)

    def after_step(self) -> None:
        if self._ledger.step % STEPS_APART == 0:
            with self._ledger.guard("checking targets"), unobserved():
                self.targets.review()
            with self._ledger.guard("checking policy"):
                self._policy.judge()

    def forget(self, optimised: Optimised) -> None:
        self._fresh_rollouts.forget(optimised)
        with self._ledger.guard("checking gradients"), unobserved():
            self._gradients.forget(optimised)

    def finish(self) -> None:
        with self._ledger.guard("checking gradients"), unobserved():
            self._gradients.finish()
        with self._ledger.guard("checking targets"), unobserved():
            self.targets.judge()
        with self._ledger.guard("checking policy"):
            self._policy.judge()
