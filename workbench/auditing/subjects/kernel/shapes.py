"""Finds launches that a kernel is written for.

The audit chooses its own shapes, so a `float sums[32]` that overflows at 2,048 actions is a limit
and no fault. An array that overflows even in a small launch is one.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from workbench.auditing.subjects.kernel.arguments import LaunchShape, geometry_for
from workbench.auditing.subjects.kernel.faults import OVERFLOWS, REFUSALS, KernelFaultError
from workbench.auditing.subjects.kernel.sampler import KernelSampler
from workbench.core.errors import SettingError
from workbench.core.findings import Finding
from workbench.cuda.machine import MAX_BLOCK
from workbench.samplers.checks import GUESS, LIMIT

_SMALL = LaunchShape(8, 16, 4)
_WARP = 32
_ONE_SHAPE = " If the kernel is written for one shape, give it: --shape ENVS,AGENTS,K."

Failure = KernelFaultError | SettingError


class ShapeFinder:
    """Finds the largest launch near a wanted one that a kernel takes. `attempt` tries one."""

    def __init__(self, sampler: KernelSampler, attempt: Callable[[LaunchShape], None]) -> None:
        self._sampler, self._attempt = sampler, attempt
        self._settings = sampler.file.settings
        self._found: dict[LaunchShape, LaunchShape] = {}
        self._own_k: int | None = None
        self._most_agents = MAX_BLOCK
        self._remarks: dict[object, Finding] = {}

    @property
    def remarks(self) -> list[Finding]:
        return list(self._remarks.values())

    def nearest(self, wanted: LaunchShape) -> LaunchShape:
        if wanted not in self._found:
            self._found[wanted] = self._search(self._allowed(wanted))
        return self._found[wanted]

    def _allowed(self, wanted: LaunchShape) -> LaunchShape:
        if not self._found:
            calls = self._sampler.prepare(wanted).plan.calls
            self._most_agents = min(call.most_threads or MAX_BLOCK for call in calls)
            self._own_k = self._hard_coded_k(wanted)
        shape = wanted._replace(k=self._own_k or wanted.k)
        if self._settings.block:
            return shape
        return shape._replace(agents=min(shape.agents, self._most_agents))

    def _search(self, wanted: LaunchShape) -> LaunchShape:
        failure = self._failure(wanted)
        if failure is None:
            return self._in_whole_warps(wanted)
        small = self._small(wanted)
        largest_first = sorted(range(3), key=lambda axis: small[axis] / wanted[axis])
        for axes in [*((axis,) for axis in largest_first), (0, 1, 2)]:
            least = LaunchShape(*(small[n] if n in axes else wanted[n] for n in range(3)))
            if least == wanted or self._failure(least):
                continue
            # From the smallest up, since each step may need a build of its own.
            while (larger := _doubled(least, wanted)) != wanted:
                if nearer := self._failure(larger):
                    failure = nearer
                    break
                least = larger
            self._remarks.setdefault(axes, _limit(failure, least))
            return least
        if isinstance(failure, KernelFaultError):
            failure.finding = replace(failure.finding, fix=failure.finding.fix + _ONE_SHAPE)
        raise failure

    def _failure(self, shape: LaunchShape) -> Failure | None:
        """Returns a failure that a smaller launch could excuse. Any other fault is raised."""
        try:
            self._attempt(shape)
        except KernelFaultError as error:
            if error.kind not in (*OVERFLOWS, *REFUSALS):
                raise
            return error
        except SettingError as error:
            if not self._found:
                raise
            return error
        return None

    def _small(self, wanted: LaunchShape) -> LaunchShape:
        """Returns a small shape that still fills two blocks, to reach the end of their arrays."""
        block = math.prod(geometry_for(self._settings, _SMALL).block)
        envs = max(_SMALL.envs, -(-2 * block // _SMALL.agents))
        return LaunchShape(*map(min, wanted, (envs, _SMALL.agents, self._own_k or _SMALL.k)))

    def _in_whole_warps(self, shape: LaunchShape) -> LaunchShape:
        """Rounds the agents up to whole warps, if the kernel shuffles from lanes that it lacks."""
        session = self._sampler.emulated
        shuffle = session and session.seen.get((0, "absent-lane"))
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


def _limit(failure: Failure, used: LaunchShape) -> Finding:
    instead = f"The audit used {used} instead."
    if isinstance(failure, SettingError):
        return LIMIT.note(f"In a larger launch: {failure.problem} {instead}")
    finding = replace(failure.finding, code=LIMIT.code)
    message = f"{finding.message} {instead}"
    if failure.kind in REFUSALS:
        return replace(finding, severity="note", message=message, fix="")
    fix = "If larger launches must work, enlarge the array; if not, assert the limit."
    return replace(finding, severity="warning", message=message, fix=fix)


def _doubled(shape: LaunchShape, most: LaunchShape) -> LaunchShape:
    return LaunchShape(*(min(2 * size, limit) for size, limit in zip(shape, most, strict=True)))
