"""policy.saturated: actions that sit at their bounds."""

from dataclasses import dataclass
from typing import Any

from workbench.core.findings import Finding
from workbench.watching.arrays import as_numpy, is_array
from workbench.watching.findings import Findings
from workbench.watching.sites import Site, here

MARGIN = 0.005
"""Of the range: an action this near to a bound is at it."""
SHARE = 0.9
LOOKS, ACTIONS = 16, 64
"""A verdict takes at least this many batches, and actions."""
_EVERY_STEP_UNTIL, _THEN_EVERY = 1000, 13


@dataclass
class _Window:
    at_bound: Any = 0
    actions: int = 0
    looks: int = 0


class Saturation:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._windows: dict[tuple[Any, int], _Window] = {}

    def see(self, env: Any, action: Any) -> None:
        steps = self._clock.env_steps
        if (steps > _EVERY_STEP_UNTIL and steps % _THEN_EVERY) or not is_array(action):
            return
        if "float" not in str(action.dtype) or 0 in action.shape:
            return
        space: Any = getattr(env, "single_action_space", None) or getattr(env, "action_space", None)
        actions = as_numpy(action)
        if hasattr(space, "low") and hasattr(space, "high") and actions.size % space.low.size == 0:
            rows = actions.reshape(-1, space.low.size)
            self.count("env", rows, space.low.ravel(), space.high.ravel(), None)
        elif space is None and abs(actions).max() <= 1:  # undeclared, but evidently squashed
            self.count("env", actions.reshape(len(actions) if actions.ndim else 1, -1), -1, 1, None)

    def count(self, key: Any, rows: Any, low: Any, high: Any, site: Site | None) -> None:
        """`rows` is a NumPy array [samples, components]."""
        import numpy as np

        with np.errstate(all="ignore"):
            margin = np.where(np.isfinite(high - low) & (high > low), (high - low) * MARGIN, np.nan)
            at_bound = ((rows <= low + margin) | (rows >= high - margin)).sum(0)
        if np.isnan(margin).all():
            return
        window = self._windows.setdefault((key, rows.shape[1]), _Window())
        window.at_bound = window.at_bound + at_bound
        window.actions += len(rows)
        window.looks += 1
        if window.looks >= LOOKS and window.actions >= ACTIONS:
            self._findings.checked.add("policy.saturated")
            del self._windows[key, rows.shape[1]]
            shares = window.at_bound / window.actions
            if shares.max() >= SHARE and not self._findings.get("policy.saturated", "bounds"):
                self._warn(shares, window.actions, site or here())

    def _warn(self, shares: Any, actions: int, site: Site) -> None:
        stuck = [int(i) for i in (shares >= SHARE).nonzero()[0][:16]]
        step = self._clock.step
        message = (
            f"Actions are stuck at a bound: {shares.max():.0%} of the last {actions:,} in "
            f"component {int(shares.argmax())}, at optimiser step {step:,}. A squashed or clipped "
            "action there passes almost no gradient back."
        )
        fix = (
            "Normalise the observations, start the last layer small, and see that the policy's "
            "scale fits the bounds. If the best control really is all or nothing, ignore this."
        )
        evidence = {"components": stuck, "share": float(shares.max()), **site.describe()}
        finding = Finding("policy.saturated", "warning", message, fix, site.where(step), evidence)
        self._findings.put("bounds", finding)
