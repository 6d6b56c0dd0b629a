"""Which shapes a kernel from a file of CUDA takes, by what its source and its launches show."""

import math
from collections.abc import Callable

from workbench.auditing.subjects.kernel.arguments import LaunchShape, geometry_for
from workbench.auditing.subjects.kernel.faults import KernelFaultError
from workbench.auditing.subjects.kernel.sampler import KernelSampler
from workbench.auditing.subjects.shapes import SMALL, ShapeFinder
from workbench.core.errors import SettingError
from workbench.cuda.machine import MAX_BLOCK
from workbench.samplers.checks import GUESS

_WARP = 32


class KernelShapes(ShapeFinder):
    """Also knows the largest block, a hard-coded number of actions, and a need for whole warps."""

    def __init__(self, sampler: KernelSampler, attempt: Callable[[LaunchShape], None]) -> None:
        super().__init__(attempt)
        self._sampler, self._settings = sampler, sampler.file.settings
        self._own_k: int | None = None
        self._most_agents = MAX_BLOCK

    def _allowed(self, wanted: LaunchShape) -> LaunchShape:
        if not self._found:
            calls = self._sampler.prepare(wanted).plan.calls
            self._most_agents = min(call.most_threads or MAX_BLOCK for call in calls)
            self._own_k = self._hard_coded_k(wanted)
        shape = wanted._replace(k=self._own_k or wanted.k)
        if self._settings.block:
            return shape
        return shape._replace(agents=min(shape.agents, self._most_agents))

    def _small(self, wanted: LaunchShape) -> LaunchShape:
        """Returns a small shape that still fills two blocks, to reach the end of their arrays."""
        block = math.prod(geometry_for(self._settings, SMALL).block)
        envs = max(SMALL.envs, -(-2 * block // SMALL.agents))
        return LaunchShape(*map(min, wanted, (envs, SMALL.agents, self._own_k or SMALL.k)))

    def _accepted(self, shape: LaunchShape) -> LaunchShape:
        """Rounds the agents up to whole warps, if the kernel shuffles from lanes that it lacks."""
        session = self._sampler.emulated
        shuffle = session and session.seen[0].get("absent-lane")
        if self._settings.block or not shuffle or shuffle["exists"]:
            return shape
        self._sampler.forget_warning("absent-lane")
        whole = shape._replace(agents=-(-shape.agents // _WARP) * _WARP)
        return shape if self._failure(whole) else whole

    def _hard_coded_k(self, first: LaunchShape) -> int | None:
        """Finds a K that the kernel is not told, from where it overruns rows that are too short."""
        if self._sampler.file.is_told("k", self._sampler.prepare(first)):
            return None
        k = 2
        try:
            with self._sampler.ignoring_warnings():
                self._attempt(LaunchShape(16, 32, k))
        except KernelFaultError as error:
            facts = error.finding.evidence
            if error.kind in ("null", "barrier", "hang"):
                raise
            reads_rows = error.kind == "outside" and facts.get("role") in (
                "probs",
                "logits",
                "mask",
            )
            k = facts["index"] // max(1, facts["thread"]) if reads_rows else 0
            if not 2 <= k < facts.get("thread", 0) or self._settings.grid:
                problem = "the kernel is not told the number of actions. Give it: ENVS,AGENTS,K."
                raise SettingError("shape", problem) from None
        message = f"The kernel is not told the number of actions. By its reads, that is {k}."
        self._remarks["k"] = GUESS.note(message, evidence={"k": k})
        return k
