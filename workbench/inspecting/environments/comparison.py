"""`env.differs`: the first step at which an environment differs from its reference."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from workbench.core.arrays import as_array
from workbench.core.findings import Finding, Where
from workbench.envs.checks import DIFFERS
from workbench.envs.masks import Flags
from workbench.envs.roles import map_leaves
from workbench.inspecting.environments.recording import (
    CheckedEnv,
    Inspection,
    Step,
    Work,
)
from workbench.inspecting.environments.traces import (
    Floats,
)

TOLERANCE = 1e-5
_MAX_SINGLES = 16
_LOST_TO_ROUNDING = 1e-3


def compare_with_reference(inspection: Inspection) -> Work[None]:
    comparison = _Comparison(inspection.checked, inspection.make_reference)
    with contextlib.closing(comparison), np.errstate(all="ignore"):
        finding = yield from comparison.run(inspection.seed, inspection.steps)
    inspection.findings[:0] = [finding] if finding else []
    inspection.data["against"] = {
        "transitions": comparison.transitions,
        "largest_error": comparison.largest_error,
        "state_copied": comparison.shares_state,
    }


@dataclass
class _Pair:
    """One reference, and the environments under check that it stands for."""

    reference: CheckedEnv
    envs: slice
    live: Flags = field(default_factory=lambda: np.zeros(0, bool))
    drift: Floats = field(default_factory=lambda: np.zeros(0))
    """How far rounding has carried each environment from its reference in this episode."""
    size: Floats | float = 0.0
    restarting: Flags = field(default_factory=lambda: np.zeros(0, bool))

    @property
    def count(self) -> int:
        return int(self.envs.stop - self.envs.start)


class _DiffersError(Exception):
    def __init__(self, finding: Finding) -> None:
        self.finding = finding


class _Comparison:
    """Steps an environment and its reference with the same actions, until they differ."""

    def __init__(self, checked: CheckedEnv, make_reference: Callable[[], Any]) -> None:
        self._checked, first = checked, CheckedEnv(make_reference())
        self._pairs = [_Pair(first, slice(0, min(first.num_envs, checked.num_envs)))]
        for index in range(1, 0 if first.is_vector else min(checked.num_envs, _MAX_SINGLES)):
            if (env := make_reference()) is first.env:
                break
            self._pairs.append(_Pair(CheckedEnv(env), slice(index, index + 1)))
        self.transitions, self.largest_error = 0, 0.0
        self.shares_state = self._must_reset = False
        self._step, self._seed = 0, 0

    def run(self, seed: int, steps: int) -> Work[Finding | None]:
        self._checked.seed_actions(seed)
        self._seed = seed - 1000
        try:
            for self._step in range(steps):
                if not any(pair.live.any() for pair in self._pairs) or self._must_reset:
                    self._reset()
                self._advance()
                yield (self._step + 1) / steps
        except _DiffersError as error:
            return error.finding
        return None

    def close(self) -> None:
        for pair in self._pairs:
            pair.reference.close()

    def _reset(self) -> None:
        self._seed += 1000
        self._must_reset, start = False, self._checked.reset(self._seed)
        for pair in self._pairs:
            theirs = pair.reference.reset(self._seed + pair.envs.start)[: pair.count]
            pair.live, pair.drift = np.ones(pair.count, bool), np.zeros(pair.count)
            pair.restarting = np.zeros(pair.count, bool)
            try:
                self._compare(pair, "start obs", start[pair.envs], theirs, pair.live)
            except _DiffersError:
                # Their generators differ, so the reference is put in the environment's state.
                if start.shape[1] != theirs.shape[1] or not self._hand_over_state(pair):
                    raise
                self.shares_state = True

    def _advance(self) -> None:
        checked = self._checked
        actions = checked.random_actions()
        ours = checked.step(actions)
        self._must_reset = checked.autoreset == "disabled" and bool(ours.ended.any())
        for pair in self._pairs:
            if pair.live.any():
                self._compare_step(
                    pair, ours, pair.reference.step(self._actions_for(pair, actions))
                )

    def _actions_for(self, pair: _Pair, actions: Any) -> Any:
        def share(array: Any) -> Any:
            array = array if self._checked.is_vector else np.asarray(array)[None]
            if not pair.reference.is_vector:
                return array[pair.envs.start]
            return array[np.arange(pair.reference.num_envs) % len(array)]

        return map_leaves(share, actions)

    def _compare_step(self, pair: _Pair, ours: Step, theirs: Step) -> None:
        mine, other = pair.envs, slice(pair.count)
        modes = (self._checked.autoreset, pair.reference.autoreset)
        ended = ours.ended[mine] | theirs.ended[other]
        # After a reset it shows its start, which is compared only if seeds decide alike.
        hidden = [m == "same-step" for m in modes] & ~np.stack(
            [ours.has_final[mine], theirs.has_final[other]], 1
        )
        shown = pair.live & ~(ended & hidden.any(1)) & ~(pair.restarting & self.shares_state)
        self._compare(pair, "obs", ours.final[mine], theirs.final[other], shown)
        for name in ("terminated", "truncated", "reward"):
            values = (
                getattr(step, name)[part, None] for step, part in ((ours, mine), (theirs, other))
            )
            self._compare(pair, name, next(values), next(values), pair.live)
        self.transitions += int(pair.live.sum())
        pair.drift[ended] = 0
        if modes[0] != modes[1] or modes[0] == "disabled":
            pair.live &= ~ended
            self._must_reset |= modes[1] == "disabled" and pair.reference.is_vector and any(ended)
        elif modes[0] == "same-step" and not self.shares_state:
            self._compare(pair, "start obs", ours.obs[mine], theirs.obs[other], pair.live & ended)
        pair.restarting = ended & (modes[0] == "next-step")
        pair.live &= pair.drift < _LOST_TO_ROUNDING
        if self.shares_state and pair.live.any():
            self._hand_over_state(pair)
            pair.drift[:] = 0

    def _compare(self, pair: _Pair, name: str, ours: Any, theirs: Any, among: Flags) -> None:
        if ours.shape != theirs.shape:
            message = (
                f"Its {name} has {ours.shape[1]} values, and the reference's {theirs.shape[1]}."
            )
            raise _DiffersError(DIFFERS.error(message, "Give both the same spaces."))
        ours, theirs = ours.astype(float), theirs.astype(float)
        same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
        size = np.nan_to_num(np.abs(theirs), posinf=0)
        if "obs" in name:  # A small value may be the difference of the last step's large ones.
            now = size.max(1, initial=0)
            size, pair.size = size + np.maximum(now, pair.size)[:, None] + 1e-3, now
        else:
            size = size + 1
        error = np.where(same, 0, np.nan_to_num(np.abs(ours - theirs) / size, nan=np.inf))
        # Rounding grows from step to step, but does not leap.
        growth = 3 if "obs" in name else 30
        bad = (error > TOLERANCE + growth * pair.drift[:, None]) & among[:, None]
        if bad.any():
            env, column = np.argwhere(bad)[0].tolist()
            values = ours[env, column], theirs[env, column]
            raise _DiffersError(self._finding(name, pair.envs.start + env, column, *values))
        if "obs" in name and among.any():
            pair.drift[among] = np.maximum(pair.drift, error.max(1, initial=0))[among]
            self.largest_error = max(self.largest_error, float(pair.drift.max()))

    def _finding(self, name: str, env: int, column: int, ours: float, theirs: float) -> Finding:
        label = self._checked.observer.component(column) if "obs" in name else name
        when, fix = (
            f"At step {self._step:,}",
            "Compare the two versions of the code behind this field.",
        )
        if name == "start obs":
            when = f"In a reset at step {self._step:,}"
            fix = (
                "If only their generators differ, give both a `state` attribute, the reference's "
                "writable: it is then put in the environment's state before each step."
            )
        kind = bool if name in ("terminated", "truncated") else "{:.8g}".format
        return DIFFERS.error(
            f"{when}, {label} of environment {env} is {kind(ours)}, "
            f"and the reference's {kind(theirs)}.",
            fix,
            Where(step=self._step, index=(env, column) if "obs" in name else (env,)),
            {"step": self._step, "copy": env, "field": name.split()[-1], "column": column}
            | {"value": ours, "reference": theirs, "seed": self._seed},
        )

    def _hand_over_state(self, pair: _Pair) -> bool:
        source = getattr(_core(self._checked.env), "state", None)
        if source is None:
            return False
        rows = _by_env(as_array(source), self._checked)[pair.envs]
        reference = _core(pair.reference.env)
        inner = getattr(reference, "envs", None) or [reference]
        for number, env in enumerate(map(_core, inner[: len(rows)])):
            if (held := getattr(env, "state", None)) is None:
                return False
            state = np.array(as_array(held))
            whole = pair.reference.is_vector and env is reference
            target = _by_env(state, pair.reference) if whole else state.reshape(1, -1)
            if target.shape[1:] != rows.shape[1:] or not np.shares_memory(target, state):
                return False
            target[: len(rows)] = rows if whole else rows[number]
            env.state = (
                torch.as_tensor(state, device=held.device) if torch.is_tensor(held) else state
            )
        return True


def _core(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


def _by_env(state: Any, checked: CheckedEnv) -> Any:
    """Returns a view [envs, components]. Kernels often have these axes the other way round."""
    if state.ndim == 2 and state.shape[0] != checked.num_envs == state.shape[1]:
        return state.T
    return state.reshape(checked.num_envs, -1)
