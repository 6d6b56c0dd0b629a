"""The user's function as a subject without a GPU, so that any kernels it launches are emulated."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from workbench.auditing.evidence import Evidence
from workbench.auditing.subjects.base import Call, MisbehavedError
from workbench.auditing.subjects.function import FunctionSubject
from workbench.auditing.subjects.hosted.host import Host
from workbench.core.findings import Finding
from workbench.cuda.backend import Backend
from workbench.samplers.checks import STREAM_CHECKS
from workbench.samplers.settings import DrawSettings

_CAREFUL_CALLS = 2  # after each change of the inputs


class HostedSubject(FunctionSubject):
    """A function that runs inside a `Host`. One that launches no kernel is audited as it is."""

    def __init__(
        self, function: Callable[..., Any], settings: DrawSettings, backend: Backend, host: Host
    ) -> None:
        super().__init__(function, settings, backend, backend.synchronize)
        self.host, self._calls = host, 0

    @property
    def hardware(self) -> str:
        return self.backend.label + ", emulating CUDA" * bool(self.host.launched)

    def bind_call(self, inputs: list[torch.Tensor], shape: tuple[int, ...]) -> Call:
        self._calls = 0
        return super().bind_call(inputs, shape)

    def invoke(self, *arguments: Any) -> Any:
        host = self.host
        host.careful, self._calls = self._calls < _CAREFUL_CALLS, self._calls + 1
        call = functools.partial(super().invoke, *arguments)
        if host.poses or host.careful:
            host.send(arguments)
        try:
            with host.running():
                return call()
        except MisbehavedError:
            raise
        except Exception:
            if host.poses:
                raise
            # Plain torch code may have named "cuda" for the first time.
            try:
                with host.running(redirect=True):
                    result = call()
            except Exception:
                if host.poses:
                    raise
            if host.poses:
                return result
            raise

    def explain(self, finding: Finding) -> Finding:
        if any(finding.code == check.code for check in STREAM_CHECKS):
            for library in self.host.launched:
                finding = finding if finding.where.file else library.explain(finding)
        return finding

    def remarks(self) -> list[Finding]:
        return self.host.remarks()

    def list_coverage(self, evidence: Evidence, stopped: bool) -> None:
        for library in self.host.launched:
            watched = [check for check in library.watched if check not in library.unwatched]
            if stopped:
                evidence.stop_before(*watched)
            else:
                evidence.add(watched)
            for check, why in library.unwatched.items():
                evidence.skip(why, check)

    def close(self) -> None:
        self.host.close()
