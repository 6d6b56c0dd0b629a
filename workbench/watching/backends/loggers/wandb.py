"""Follows `wandb.log` and a run's `log`, in every mode of Weights & Biases."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType
from typing import Any

from workbench.watching.backends.loggers.relay import Relay
from workbench.watching.context import Context
from workbench.watching.events import Finishing, on
from workbench.watching.scalars import Scalar, scalars_in


@dataclass
class _Run:
    """Counts a run's steps as wandb does, since asking for them waits for its service."""

    step: int = 0
    axes: dict[str, str] = field(default_factory=dict)
    """By a name, or its start and a `*`: the metric that `define_metric` made its x axis."""
    positions: dict[str, int] = field(default_factory=dict)
    """The latest value of each axis."""
    held: dict[str, Scalar] = field(default_factory=dict)
    """Of a row that is not committed, the values whose axis may yet be logged."""

    def axis_of(self, name: str) -> str:
        globs = [key for key in self.axes if key[-1:] == "*" and name.startswith(key[:-1])]
        return self.axes.get(name) or self.axes.get(max(globs, key=len, default=""), "")


class WeightsAndBiases:
    """Adds each logged number at its step, or at the value of its own x axis."""

    def __init__(self, context: Context, relay: Relay) -> None:
        self._patches, self._relay = context.patches, relay
        self._runs: dict[int, _Run] = {}
        context.patches.when_imported("wandb", self._hook)
        context.events.subscribe(self)

    def _hook(self, wandb: ModuleType) -> None:
        if not hasattr(wandb, "sdk"):  # The folder of its logs, where it is not installed.
            return
        run_class = wandb.sdk.wandb_run.Run
        for owner in (run_class, *run_class.__subclasses__()):
            for name, around in (("log", self._log), ("define_metric", self._define_metric)):
                if name in vars(owner):
                    self._patches.wrap(owner, name, around)
        self._patches.wrap(wandb, "init", self._init)
        if wandb.run is not None:  # Its methods were bound before they were hooked.
            self._hook_instance(wandb, wandb.run)
        self._wandb = wandb

    def _init(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before = self._wandb.run
        run = original(*args, **kwargs)
        with self._relay.guard:
            if run is not before:
                self._runs.pop(id(run), None)
                self._hook_instance(self._wandb, run)
        return run

    def _hook_instance(self, wandb: ModuleType, run: Any) -> None:
        """Some releases disable a run by giving it functions of its own."""
        for name, around in (("log", self._log), ("define_metric", self._define_metric)):
            if name in vars(run):
                self._patches.wrap(run, name, partial(_as_method, around, run))
            if wandb.run is run and getattr(wandb, name) != getattr(run, name):
                self._patches.replace(wandb, name, getattr(run, name))

    def _define_metric(
        self, original: Callable[..., Any], run: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        metric = original(run, *args, **kwargs)
        with self._relay.guard:
            given = dict(zip(("name", "step_metric"), args, strict=False)) | kwargs
            if axis := given.get("step_metric"):
                axes = self._runs.setdefault(id(run), _Run()).axes
                axes[given["name"]] = getattr(axis, "name", axis)
        return metric

    def _log(self, original: Callable[..., Any], run: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(run, *args, **kwargs)
        with self._relay.guard:
            given = dict(zip(("data", "step", "commit"), args, strict=False)) | kwargs
            if isinstance(data := given.get("data"), Mapping):
                state = self._runs.setdefault(id(run), _Run())
                self._see_row(state, scalars_in(data), given.get("step"), given.get("commit"))
        return result

    def _see_row(self, run: _Run, values: dict[str, Scalar], step: Any, commit: Any) -> None:
        at = run.step if step is None else int(step)
        if at > run.step:
            self._release(run)
            run.step = at
        if run.axes:
            for axis in set(run.axes.values()) & values.keys():
                if isinstance(position := values[axis], float) and math.isfinite(position):
                    run.positions[axis] = int(position)
                    del values[axis]
            run.held |= {name: values.pop(name) for name in list(values) if run.axis_of(name)}
        outer = self._relay.step
        self._relay.add("wandb", outer if step is None and outer is not None else at, values)
        if commit is not False:
            self._release(run)
        run.step += bool(commit or (commit is None and step is None))

    def _release(self, run: _Run) -> None:
        rows: dict[int, dict[str, Scalar]] = {}
        for name, value in run.held.items():
            rows.setdefault(run.positions.get(run.axis_of(name), run.step), {})[name] = value
        run.held = {}
        for step, values in rows.items():
            self._relay.add("wandb", step, values)

    @on(Finishing)
    def _finish(self, event: Finishing) -> None:
        for run in self._runs.values():
            self._release(run)


def _as_method(
    around: Callable[..., Any], run: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    return around(lambda _, *rest, **named: original(*rest, **named), run, *args, **kwargs)
