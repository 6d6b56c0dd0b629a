"""Finds actions that sit at their bounds, and log-probabilities that sum too many terms."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from workbench.core.checks import Check
from workbench.envs.conventions import convention_of
from workbench.watching.arrays import is_array, nonfinite, shape_text
from workbench.watching.events import EnvStep, TracedUpdate, on
from workbench.watching.rule import Rule
from workbench.watching.sites import Site

if TYPE_CHECKING:  # Actions are also checked in scripts without torch.
    import torch

    from workbench.watching.backends.torch.tape import Entry
    from workbench.watching.backends.torch.update import Update

SATURATED = Check(
    code="policy.saturated",
    severities=("warning",),
    commands=("watch", "train"),
    summary="Continuous actions are stuck at a bound.",
    explanation="""
        A squashed or clipped action at its bound passes almost no gradient back, so the policy
        stays there. It is reported when 90% of one component's values are within 0.5% of a bound,
        over at least 16 batches and 64 actions.

        It is also reported when a log-probability sums 1,000 terms or more. That treats all agents
        as one action, and swamps the reward in an entropy term.
    """,
    bad="action = torch.tanh(actor(obs) + noise)  # observations in the hundreds",
    good="action = torch.tanh(actor((obs - mean) / std) + noise)",
    unchecked="too few continuous actions with bounds were seen",
)

MARGIN = 0.005
"""An action within this share of the range from a bound is at it."""
SHARE = 0.9
LOOKS, ACTIONS = 16, 64
"""A verdict takes at least this many batches, and actions."""
SUMMED_TERMS = 1000
_EVERY_STEP_UNTIL, _THEN_EVERY = 1000, 13
_NOISE = ("normal", "randn", "randn_like")


@dataclass
class _Window:
    at_bound: Any = 0
    actions: int = 0
    looks: int = 0


class Saturation(Rule):
    """Counts actions at their bounds: those given to an environment, and those in an update."""

    checks = (SATURATED,)

    def setup(self) -> None:
        self._windows: dict[tuple[Any, int], _Window] = {}
        self._look_at = 0

    @on(EnvStep)
    def see_step(self, step: EnvStep) -> None:
        earlier, action, env = self.clock.env_steps - 1, step.action, step.env
        if type(action) is int or earlier < self._look_at:
            return
        self._look_at = earlier + (1 if earlier < _EVERY_STEP_UNTIL else _THEN_EVERY)
        if not is_array(action) or "float" not in str(action.dtype) or 0 in action.shape:
            return
        space = convention_of(env).action_space(env)
        self.deferred.read(action, partial(self._see_actions, space, step.site))

    def _see_actions(self, space: Any, site: Site, actions: Any) -> None:
        if nonfinite(actions):
            return
        if hasattr(space, "low") and hasattr(space, "high") and actions.size % space.low.size == 0:
            rows = actions.reshape(-1, space.low.size)
            self._count(rows, space.low.ravel(), space.high.ravel(), site, None)
        elif space is None and abs(actions).max() <= 1:  # undeclared, but evidently squashed
            self._count(actions.reshape(len(actions) if actions.ndim else 1, -1), -1, 1, site, None)

    @on(TracedUpdate)
    def see_update(self, event: TracedUpdate) -> None:
        update = event.update
        for entry in update.entries:
            if entry.op.name == "sum" and entry.outputs[0].requires_grad:
                self._see_sum(update, entry)
            elif (bounds := _bounds(entry)) and _is_noisy(update, entry.inputs[0], 2):
                actions = update.values(entry.outputs[0])
                if actions is not None and actions.ndim:
                    self._count(
                        actions.reshape(-1, actions.shape[-1]), *bounds, entry.site, entry.site.key
                    )

    def _count(self, rows: Any, low: Any, high: Any, site: Site, source: Any) -> None:
        """`rows` is a NumPy array [samples, components]. Those of one `source` count together."""
        import numpy as np

        with np.errstate(all="ignore"):
            margin = np.where(np.isfinite(high - low) & (high > low), (high - low) * MARGIN, np.nan)
            at_bound = ((rows <= low + margin) | (rows >= high - margin)).sum(0)
        if np.isnan(margin).all():
            return
        key = source, rows.shape[1]
        window = self._windows.setdefault(key, _Window())
        window.at_bound = window.at_bound + at_bound
        window.actions += len(rows)
        window.looks += 1
        if window.looks >= LOOKS and window.actions >= ACTIONS:
            self.mark_checked()
            del self._windows[key]
            shares = window.at_bound / window.actions
            if shares.max() >= SHARE and not self.findings.get(SATURATED, "bounds"):
                self._warn(shares, window.actions, site)

    def _warn(self, shares: Any, actions: int, site: Site) -> None:
        stuck = [int(i) for i in (shares >= SHARE).nonzero()[0][:16]]
        message = (
            f"Actions are stuck at a bound: {shares.max():.0%} of the last {actions:,} in "
            f"component {int(shares.argmax())}, at optimiser step {self.clock.step:,}. A squashed "
            "or clipped action there passes almost no gradient back."
        )
        fix = (
            "Normalise the observations, start the last layer small, and see that the policy's "
            "scale fits the bounds. If the best control really is all or nothing, ignore this."
        )
        evidence = {"components": stuck, "share": float(shares.max())}
        self.report(SATURATED, "warning", message, fix, site, evidence, key="bounds")

    def _see_sum(self, update: Update, entry: Entry) -> None:
        summed, total = entry.inputs[0], entry.outputs[0]
        terms = summed.numel() // max(1, total.numel())
        if terms < SUMMED_TERMS or not _is_log_probability(update, summed, 4):
            return
        readers = [reader.op.name for reader in update.readers(entry)]
        # A sum that ends the loss is a sum over the batch, not one joint action.
        if total.numel() == 1 and not any(
            not t.requires_grad for r in update.readers(entry) for t in r.inputs
        ):
            return
        if readers and not self.findings.get(SATURATED, "summed"):
            message = (
                f"The log-probability is summed over {terms:,} terms, from "
                f"{shape_text(summed.shape)}. That treats all agents as one action: it swamps "
                "the reward in an entropy term, and overflows in a ratio."
            )
            fix = "Make each agent a row of the batch, and sum only over one agent's components."
            self.report(SATURATED, "warning", message, fix, entry.site, {"terms": terms}, "summed")


def _bounds(entry: Entry) -> tuple[float, float] | None:
    limits = [value for value in entry.args[1:3] if isinstance(value, int | float)]
    if entry.op.name == "clamp" and len(limits) == 2:
        return limits[0], limits[1]
    return (-1.0, 1.0) if entry.op.name == "tanh" else None


def _is_noisy(update: Update, tensor: torch.Tensor, depth: int) -> bool:
    """Whether it is a Gaussian draw: a mean plus scaled noise."""
    for entry in update.tape.writers(tensor) or filter(None, [update.computed_by(tensor)]):
        if entry.op.name in _NOISE:
            return depth < 2 or bool(entry.inputs)
        if depth and entry.op.name in ("add", "mul", "addcmul"):
            return any(_is_noisy(update, read, depth - 1) for read in entry.inputs)
    return False


def _is_log_probability(update: Update, tensor: torch.Tensor, depth: int) -> bool:
    entry = update.computed_by(tensor)
    if entry is None:
        return False
    through = entry.site.through
    if through and "distributions" in through.co_filename:
        return through.co_name == "log_prob"
    if entry.op.name == "gather":
        return getattr(update.computed_by(entry.inputs[0]), "op", entry.op).name == "_log_softmax"
    if entry.op.name in ("add", "sub") and any(_is_half_log_tau(value) for value in entry.args):
        return True
    passes = entry.op.name in ("add", "sub", "sum") and depth > 0
    return passes and any(_is_log_probability(update, read, depth - 1) for read in entry.inputs)


def _is_half_log_tau(value: Any) -> bool:
    """The constant of a Gaussian's log-density, as written out by hand."""
    return isinstance(value, float) and abs(abs(value) - 0.5 * math.log(math.tau)) < 1e-3
