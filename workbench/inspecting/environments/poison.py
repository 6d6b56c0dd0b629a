"""Planting a NaN, as a diverged policy or simulation would. The next episode must be sound."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from workbench.core.findings import Finding
from workbench.inspecting.environments.driver import Driver
from workbench.inspecting.environments.leftovers import ASSIGN, surviving_nan
from workbench.inspecting.environments.recording import Recorder, Work
from workbench.inspecting.environments.trace import Mode, Trace, restarts, with_finite_readings

_MOST_STEPS = 1100
_MOST_ARRAYS = 4


def nan_after_reset(
    recorder: Recorder, clean: Trace, mode: Mode | None, seed: int
) -> Work[Finding | None]:
    limits = np.flatnonzero(clean.truncated.any(1))
    steps = min(int(limits[0]) + 3, _MOST_STEPS) if len(limits) else 20
    driver, before = recorder.driver, {}
    sensors = driver.observer.sensor_components()
    changing: dict[str, None] = {}

    def in_action(step: int, actions: Any) -> Any:
        return np.full_like(actions, np.nan) if step == 0 else actions

    def in_state(step: int, actions: Any, only: str | None = None) -> Any:
        """Only in what a step changes: constants need not be reset."""
        for name, array in _float_arrays(driver).items():
            if step == 0:
                before[name] = array * 1
            elif step == 1 and name in before and before[name].shape == array.shape:
                changed = array != before[name]
                if changed.any() and only in (None, name):
                    array[changed], changing[name] = np.nan, None
        return actions

    takes_floats = np.dtype(driver.action_space.dtype or object).kind == "f"
    plantings: list[tuple[str, Callable[[int, Any], Any]]] = [("its state", in_state)]
    if takes_floats:
        plantings.insert(0, ("one action", in_action))
    while plantings:
        place, plant = plantings.pop(0)
        try:
            spoilt = yield from recorder.run(seed, steps, plant)
            after = yield from recorder.run(seed, 3)
        except Exception:
            continue  # To refuse a NaN is fine.
        spoilt, after = (with_finite_readings(trace, sensors) for trace in (spoilt, after))
        finding = surviving_nan(restarts(spoilt, mode), spoilt.components) if mode else None
        if not finding and not np.isfinite(after.after).all():
            part = after.components[np.argwhere(~np.isfinite(after.after))[0][2]]
            message = f"A NaN survives reset(): {part} is not finite in the next episode."
            finding = Finding("env.reset", "error", message, ASSIGN)
        if finding:
            return replace(finding, message=f"{finding.message} The check put that NaN in {place}.")
        if plant is in_state and len(limits) and not spoilt.truncated.any() and len(changing) > 1:
            # One of the arrays is its clock, and with a NaN there no episode ends.
            names = list(changing)[:_MOST_ARRAYS]
            plantings += [(f"its {name}", partial(in_state, only=name)) for name in names]
    return None


def _float_arrays(driver: Driver) -> dict[str, Any]:
    """The environment's own attributes; for a vector, those with an entry for each copy."""
    attributes = getattr(getattr(driver.env, "unwrapped", driver.env), "__dict__", {})
    if isinstance(state := attributes.get("state"), Mapping):
        attributes = {**attributes, **state}
    return {
        name: array
        for name, array in attributes.items()
        if (isinstance(array, np.ndarray) and array.dtype.kind == "f")
        or (torch.is_tensor(array) and array.is_floating_point())
        if not driver.is_vector or driver.copies in array.shape
    }
