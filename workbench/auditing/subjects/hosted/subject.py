"""The user's function as a subject without a GPU, so that any kernels it launches are emulated."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from workbench.auditing.evidence import Evidence
from workbench.auditing.statistics.sequential import Floats
from workbench.auditing.subjects.base import Call, MisbehavedError, Shape
from workbench.auditing.subjects.function import FunctionSubject
from workbench.auditing.subjects.function_trials import function_trials
from workbench.auditing.subjects.hosted.host import Host, NotEmulatedError
from workbench.auditing.subjects.hosted.memory import is_unwritten
from workbench.auditing.subjects.hosted.shapes import HostShapes
from workbench.auditing.subjects.kernel.faults import FAULTS, REFUSALS, KernelFaultError
from workbench.auditing.subjects.trials import Trials
from workbench.core.arrays import as_array
from workbench.core.errors import RowError
from workbench.core.findings import Finding, Where
from workbench.cuda.backend import Backend
from workbench.samplers.checks import STREAM_CHECKS, UNWRITTEN_OUTPUT
from workbench.samplers.settings import DrawSettings

_CAREFUL_CALLS = 2  # after each change of the inputs


class HostedSubject(FunctionSubject):
    """A function that runs inside a `Host`. One that launches no kernel is audited as it is."""

    def __init__(
        self, function: Callable[..., Any], settings: DrawSettings, backend: Backend, host: Host
    ) -> None:
        super().__init__(function, settings, backend, backend.synchronize)
        self.host, self._calls = host, 0
        self._shapes = HostShapes(self)

    @property
    def hardware(self) -> str:
        return self.backend.label + ", emulating CUDA" * bool(self.host.launched)

    @property
    def is_emulated(self) -> bool:
        return self.host.poses

    def invoke(self, *arguments: Any) -> Any:
        host, invoke = self.host, super().invoke
        host.careful, self._calls = self._calls < _CAREFUL_CALLS, self._calls + 1

        def call() -> Any:
            if host.poses or host.careful:
                host.send(arguments)
            return invoke(*arguments)

        return host.run(call)

    def bind_call(self, inputs: list[torch.Tensor], shape: tuple[int, ...]) -> Call:
        self._calls, unchecked = 0, super().bind_call(inputs, shape)

        def call() -> tuple[torch.Tensor, torch.Tensor | None]:
            actions, log_probs = unchecked()
            self._require_written("actions", actions)
            self._require_written("log-probabilities", log_probs)
            return actions, log_probs

        return call

    def fit(self, shape: Shape, exact: bool) -> Shape:
        if exact or not self.host.poses:
            return shape
        return self._shapes.fit(shape, self.host.may_keep_states)

    def explain(self, finding: Finding) -> Finding:
        if any(finding.code == check.code for check in STREAM_CHECKS):
            for library in self.host.launched:
                finding = finding if finding.where.file else library.explain(finding)
        return finding

    def remarks(self) -> list[Finding]:
        return [*self._shapes.remarks, *self.host.remarks()]

    @contextmanager
    def trials(self) -> Iterator[Trials | None]:
        host = self.host
        with host.ignoring_warnings(), function_trials(self, self._late_errors, host) as trials:
            yield trials

    def check_layout(self, one_hot: Floats, evidence: Evidence) -> None:
        with self.host.ignoring_warnings():
            super().check_layout(one_hot, evidence)

    def check_bad_input(self, shape: Shape, evidence: Evidence) -> None:
        with self.host.ignoring_warnings():
            super().check_bad_input(shape, evidence)

    def list_coverage(self, evidence: Evidence, stopped: bool) -> None:
        watched, unwatched = self.host.coverage()
        if stopped:
            evidence.stop_before(*watched)
        else:
            evidence.add(watched)
        for check, why in unwatched.items():
            evidence.skip(why, check)

    def close(self) -> None:
        self.host.close()

    def _harm(self, error: BaseException) -> Finding | None:
        if isinstance(error, KernelFaultError) and error.kind not in REFUSALS:
            return error.finding
        return None

    def _misreading(self, error: MisbehavedError | RowError) -> str:
        if isinstance(error, NotEmulatedError):
            raise error
        if isinstance(error, KernelFaultError) and error.kind in ("outside", "unwritten", "hang"):
            return f"its kernel goes wrong ({error.finding.located_message.rstrip('.')})"
        return super()._misreading(error)

    def _require_written(self, name: str, result: torch.Tensor | None) -> None:
        if result is None or not (launch := self.host.last_launch):
            return
        if not (unwritten := is_unwritten(as_array(result))).any():
            return
        index = tuple(int(n) for n in np.argwhere(unwritten)[0])
        count, first = int(unwritten.sum()), int(unwritten.argmax())
        message = (
            f"After a launch of {launch.kernel} with {launch.size}, {count:,} of the "
            f"{unwritten.size:,} {name} that it returns are unwritten, first {list(index)}, "
            f"which is number {first:,}."
        )
        fix = FAULTS["unwritten"][2] + " Round the number of blocks up."
        where = Where(launch.place.file, launch.place.line, index=index)
        evidence = {"kernel": launch.kernel, "thread": first, "count": count}
        finding = UNWRITTEN_OUTPUT.error(message, fix, where, evidence)
        raise KernelFaultError(finding, "unwritten", 0)
