"""Passes logged values on to the curves, once each, though one logger may call others."""

import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from workbench.watching.context import Context
from workbench.watching.curves import Curves
from workbench.watching.scalars import Scalar, scalars_in


@dataclass
class _Call:
    """A framework's call that hands values to its loggers."""

    step: int
    names: Collection[str]
    done: set[str] = field(default_factory=set)
    """Those that are in the curves."""

    def original_of(self, name: str) -> str | None:
        """A logger may get `loss` as `train/loss` or `run-loss`, `eval_loss` as `eval/loss`."""
        forms = (name, name.replace("/", "_", 1), name.partition("/")[2], name.partition("-")[2])
        return next((form for form in forms if form in self.names), None)


class Relay:
    """What the hooks on all loggers give their values to."""

    def __init__(self, context: Context, curves: Curves) -> None:
        self._curves, self._clock = curves, context.clock
        self.guard = context.findings.guard("writing curves")
        self._thread = threading.local()

    @property
    def step(self) -> int | None:
        """That of the framework's call which is running, if any."""
        call: _Call | None = getattr(self._thread, "call", None)
        return call.step if call else None

    def add(self, logger: str, step: int, values: Mapping[str, Scalar]) -> None:
        if call := getattr(self._thread, "call", None):
            originals = {name: call.original_of(name) for name in values}
            values = {name: v for name, v in values.items() if originals[name] not in call.done}
            call.done.update(filter(None, originals.values()))
        if values:
            self._curves.add(step, values, logger)

    @contextmanager
    def passing_on(
        self, logger: str, step: Any, values: Any, done: Collection[str] = ()
    ) -> Iterator[None]:
        """Goes around a call that hands values to any number of loggers. Each keeps the name that
        the first of those gives it, and is added afterwards if none took it, unless it is `done`.
        """
        outer, call = getattr(self._thread, "call", None), None
        with self.guard:
            values = dict(values) if isinstance(values, Mapping) else {}
            call = _Call(self._clock.step if step is None else int(step), values, set(done))
        self._thread.call = call
        try:
            yield
        finally:
            self._thread.call = outer
        if call:
            with self.guard:
                left = {name: value for name, value in values.items() if name not in call.done}
                self.add(logger, call.step, scalars_in(left))
