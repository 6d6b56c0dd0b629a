"""Recomputes the advantages in a library's rollout buffer, or in the script's own variables."""

from collections.abc import Mapping
from dataclasses import replace
from types import FrameType, ModuleType
from typing import Any

import numpy as np

from workbench.core.errors import InputError
from workbench.inspecting.rollouts.arrays import role_of
from workbench.inspecting.rollouts.boundaries import BOUNDARY
from workbench.inspecting.rollouts.check import CODES, check_rollout
from workbench.inspecting.rollouts.formulas import RETURNS
from workbench.watching.arrays import as_numpy, is_array, is_tensor
from workbench.watching.events import Backward, BufferFilled, EnvStep, on
from workbench.watching.rule import Rule
from workbench.watching.sites import Site, calling_frames, here

_TABLES = {"rewards", "values", "advantages", "returns", "dones", "terminated", "truncated"}
# Slips that no estimator has on purpose. Anything else may be a formula of the script's own.
_SURE = {
    *("flags-early", "flags-late", "flags-ignored", "rewards-early", "rewards-late", "forwards"),
    *("wrong-axis", "discount-once", "discount-from-start", "discounted-present", "same-value"),
    *(
        "negated",
        "no-values-added",
        "standardised-returns",
        "value-crosses",
        "sum-crosses",
        "terminal-bootstrap",
    ),
}
_ROWS = {"last_values", "next_values", "last_dones"}
_KEPT_ENDS = 4096


class Rollouts(Rule):
    """Gives the 1st, 2nd, 4th, 8th… rollout to `check_rollout`."""

    checks = (RETURNS, BOUNDARY)
    unchecked = "no rollout buffer that shows this was seen"

    def setup(self) -> None:
        self._counts = {"library": 0, "script": 0}
        self._found = False
        self._ends: dict[int, Any] = {}
        """By step: the first flags of a NumPy environment, to tell what a script's `dones` mean."""

    @on(EnvStep)
    def keep_ends(self, step: EnvStep) -> None:
        if self.clock.env_steps <= _KEPT_ENDS:
            flags = step.terminated, step.terminated if step.truncated is None else step.truncated
            if not is_tensor(flags[0]) and all(hasattr(flag, "__add__") for flag in flags):
                self._ends[self.clock.env_steps - 1] = flags[0] + flags[1]

    @on(BufferFilled)
    def see_buffer(self, buffer: BufferFilled) -> None:
        if self._due("library"):
            self._check(buffer.arrays, buffer.site, certain=True)

    @on(Backward)
    def see_variables(self, backward: Backward) -> None:
        """At the first update after a rollout, in a script without a library's buffer."""
        steps, tape, now = backward.rollout_steps, backward.tape, self.clock.env_steps
        if steps < 2 or self._counts["library"] or not self._due("script"):
            return
        ends = [self._ends.get(step) for step in range(now - steps, now)]
        for frame in calling_frames():
            if arrays := _buffers(frame, steps):
                result = arrays["advantages"]
                sources = tape.sources(result) if hasattr(result, "grad_fn") else []
                site = sources[-1].site if sources else here()
                self._check(_disambiguated(arrays, ends) | _discounts(frame), site, certain=False)
                return

    def _due(self, kind: str) -> bool:
        count = self._counts[kind] = self._counts[kind] + 1
        return not self._found and count.bit_count() == 1

    def _check(self, arrays: dict[str, Any], site: Site, certain: bool) -> None:
        """Unless `certain`, the variables may hold something else than their names suggest."""
        try:
            report = check_rollout(arrays)
        except InputError as error:
            self.findings.not_checked[RETURNS.code] = f"the buffer was not understood: {error}"
            return
        for finding in report.findings:
            formula = finding.evidence.get("formula")
            if finding.code not in CODES:
                continue
            if not certain and formula not in (*_SURE, "misplaced"):
                why = "the advantages depend on more than the script's rewards, values and dones"
                self.findings.not_checked |= dict.fromkeys(CODES, why)
                return
            if not certain and formula == "misplaced":
                message = f"{finding.message} Those are the values of the script's variables."
                finding = replace(finding, severity="warning", message=message)
            where = site.where(self.clock.step, finding.where.index)
            self.findings.put(
                None, replace(finding, where=where, evidence=finding.evidence | site.describe())
            )
            self._found |= finding.severity == "error"
        self.findings.checked.update(code for code in report.checked if code in CODES)


def _disambiguated(arrays: dict[str, Any], ends: list[Any]) -> dict[str, Any]:
    """`dones` may mark ends or starts. The environment's own flags tell which."""
    dones = arrays.get("dones")
    if dones is None or len(ends) != len(dones) or any(end is None for end in ends):
        return arrays
    ended, flags = np.reshape(ends, (len(ends), -1)) != 0, as_numpy(dones) != 0
    rest = {role: array for role, array in arrays.items() if role not in ("dones", "last_dones")}
    if np.array_equal(flags, ended):
        return rest | {"episode_starts": np.vstack([0 * ended[:1], ended[:-1]]), "dones": ended[-1]}
    if np.array_equal(flags[1:], ended[:-1]):
        return rest | {"episode_starts": flags, "dones": ended[-1]}
    return arrays


def _buffers(frame: FrameType, steps: int) -> dict[str, Any]:
    """Variables [steps, num_envs] by role, with the row that follows them; empty if some lack."""
    named = [(role_of(name), v) for name, v in frame.f_locals.items() if is_array(v) and v.ndim]
    named = [(role, v) for role, v in named if role and not getattr(v, "requires_grad", False)]
    shape = next((v.shape for role, v in named if role == "rewards" and v.ndim == 2), None)
    if shape is None or shape[0] != steps:
        return {}
    found = {role: v for role, v in named if role in _TABLES and v.shape == shape}
    if not ({"values", "advantages"} <= found.keys() and found.keys() & {"dones", "terminated"}):
        return {}
    rows = {role: v for role, v in named if role in _ROWS and v.reshape(-1).shape[0] == shape[1]}
    return found | {role.replace("next_", "last_"): v.reshape(-1) for role, v in rows.items()}


def _discounts(frame: FrameType) -> dict[str, float]:
    """γ and λ from variables or from a settings object, where they are beyond doubt."""
    scopes: list[Mapping[str, Any]] = [frame.f_locals, frame.f_globals]
    holders = [held for scope in scopes for held in scope.values() if not callable(held)]
    scopes += [
        vars(held)
        for held in holders
        if type(held).__dictoffset__ and not isinstance(held, ModuleType)
    ]
    seen: dict[str, set[float]] = {"gamma": set(), "gae_lambda": set()}
    for scope in scopes:
        for name, value in scope.items():
            if type(value) is float and (role := role_of(str(name))) in seen:
                seen[role].add(value)
    return {role: values.pop() for role, values in seen.items() if len(values) == 1}
