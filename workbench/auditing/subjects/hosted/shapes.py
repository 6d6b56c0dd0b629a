"""Which shapes host code takes. It may refuse one itself, or have an array of a fixed size."""

import numpy as np

from workbench.auditing.rows import hard_rows, tile
from workbench.auditing.subjects.base import MisbehavedError, Shape, Subject
from workbench.auditing.subjects.kernel.arguments import LaunchShape
from workbench.auditing.subjects.kernel.faults import KernelFaultError
from workbench.auditing.subjects.shapes import ShapeFinder

_MOST_THREADS = LaunchShape(256, 64, 4)  # that any probe has
_MOST_TOKENS = 2**20


class HostShapes(ShapeFinder):
    """Tries each shape with one call of the subject."""

    def __init__(self, subject: Subject) -> None:
        super().__init__(self._call)
        self._subject = subject

    def fit(self, shape: Shape, may_keep_states: bool) -> Shape:
        if may_keep_states and not self._found:
            # Host code often makes its generators' states in the first call, for that many threads.
            envs, agents, k = _MOST_THREADS
            if self._subject.settings.samples_tokens:  # A row may have to hold its top-k.
                envs, k = max(1, min(envs, _MOST_TOKENS // (agents * shape[2]))), shape[2]
            self._failure(LaunchShape(envs, agents, k))
        return self.nearest(LaunchShape(*shape))

    def _call(self, shape: LaunchShape) -> None:
        subject = self._subject
        if subject.settings.sampler_kind == "categorical":
            subject.bind(tile(hard_rows(shape.k), shape.envs, shape.agents))(1)
        else:
            subject.bind_call(subject.noise_inputs(np.zeros(shape), np.zeros(shape)), shape)()

    def _is_a_limit(self, error: MisbehavedError, shape: LaunchShape) -> bool:
        if exception := error.finding.evidence.get("exception"):
            # Each library has an exception of its own for a launch that a real card refuses.
            return exception in ("AssertionError", "ValueError") or not self._subject.is_emulated
        if not (overrun := _overrun(error)):
            return super()._is_a_limit(error, shape)
        # Where a test of the thread's index is missing, the array grows with the shape.
        try:
            self._call(LaunchShape(2 * shape.envs + 1, shape.agents, 2 * shape.k))
        except MisbehavedError as again:
            return _overrun(again) == overrun
        return False


def _overrun(error: MisbehavedError) -> tuple[object, object] | None:
    """The argument that a kernel ran out of, and its length."""
    if not isinstance(error, KernelFaultError) or error.kind not in ("outside", "outside-spare"):
        return None
    return error.finding.evidence.get("argument"), error.finding.evidence.get("length")
