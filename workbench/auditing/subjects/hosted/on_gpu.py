"""Host code as a subject on a real GPU, where its kernels run as they are, and unwatched."""

from collections.abc import Callable
from typing import Any

from workbench.auditing.evidence import Evidence
from workbench.auditing.subjects.base import Shape
from workbench.auditing.subjects.function import FunctionSubject
from workbench.auditing.subjects.hosted.shapes import HostShapes
from workbench.core.common_checks import RACE
from workbench.core.findings import Finding
from workbench.cuda.backend import Backend
from workbench.samplers.checks import ARGUMENT, BARRIER, OUT_OF_BOUNDS, UNWRITTEN_OUTPUT
from workbench.samplers.settings import DrawSettings


class GpuHostSubject(FunctionSubject):
    """A function that uses Numba, Triton, PyCUDA or CuPy, and so may not take every shape."""

    def __init__(
        self, function: Callable[..., Any], settings: DrawSettings, backend: Backend
    ) -> None:
        super().__init__(function, settings, backend, backend.synchronize)
        self._shapes = HostShapes(self)

    def fit(self, shape: Shape, exact: bool) -> Shape:
        return shape if exact else self._shapes.fit(shape, may_keep_states=True)

    def remarks(self) -> list[Finding]:
        return self._shapes.remarks

    def list_coverage(self, evidence: Evidence, stopped: bool) -> None:
        why = "a GPU does not watch its kernels; --device cpu emulates them, and does."
        evidence.skip(why, OUT_OF_BOUNDS, UNWRITTEN_OUTPUT, BARRIER, RACE, ARGUMENT)
