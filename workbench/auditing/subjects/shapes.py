"""Finds launches that a kernel is written for.

The audit chooses its own shapes, so a `float sums[32]` that overflows at 2,048 actions is a limit
and no fault. An array that overflows even in a small launch is one.
"""

from collections.abc import Callable
from dataclasses import replace

from workbench.auditing.subjects.base import MisbehavedError
from workbench.auditing.subjects.kernel.arguments import LaunchShape
from workbench.auditing.subjects.kernel.faults import OVERFLOWS, REFUSALS, KernelFaultError
from workbench.core.errors import SettingError
from workbench.core.findings import Finding
from workbench.samplers.checks import LIMIT

SMALL = LaunchShape(8, 16, 4)
_ONE_SHAPE = " If the kernel is written for one shape, give it: --shape ENVS,AGENTS,K."

Failure = MisbehavedError | SettingError


class ShapeFinder:
    """Finds the largest launch near a wanted one that a kernel takes. `attempt` tries one."""

    def __init__(self, attempt: Callable[[LaunchShape], None]) -> None:
        self._attempt = attempt
        self._found: dict[LaunchShape, LaunchShape] = {}
        self._remarks: dict[object, Finding] = {}

    @property
    def remarks(self) -> list[Finding]:
        return list(self._remarks.values())

    def nearest(self, wanted: LaunchShape) -> LaunchShape:
        if wanted not in self._found:
            self._found[wanted] = self._search(self._allowed(wanted))
        return self._found[wanted]

    def _allowed(self, wanted: LaunchShape) -> LaunchShape:
        """Returns the shape to try first."""
        return wanted

    def _small(self, wanted: LaunchShape) -> LaunchShape:
        """Returns the shape at which a failure is a fault."""
        return LaunchShape(*map(min, wanted, SMALL))

    def _accepted(self, shape: LaunchShape) -> LaunchShape:
        """Returns the shape to use, once the first has worked."""
        return shape

    def _is_a_limit(self, error: MisbehavedError, shape: LaunchShape) -> bool:
        """Whether a smaller launch could excuse this."""
        return isinstance(error, KernelFaultError) and error.kind in (*OVERFLOWS, *REFUSALS)

    def _search(self, wanted: LaunchShape) -> LaunchShape:
        failure = self._failure(wanted)
        if failure is None:
            return self._accepted(wanted)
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
        except MisbehavedError as error:
            if not self._is_a_limit(error, shape):
                raise
            return error
        except SettingError as error:
            if not self._found:
                raise
            return error
        return None


def _limit(failure: Failure, used: LaunchShape) -> Finding:
    instead = f"The audit used {used} instead."
    if isinstance(failure, SettingError):
        return LIMIT.note(f"In a larger launch: {failure.problem} {instead}")
    finding = replace(failure.finding, code=LIMIT.code)
    message = f"{finding.message.rstrip('.')}. {instead}"
    if not isinstance(failure, KernelFaultError) or failure.kind in REFUSALS:
        return replace(finding, severity="note", message=message, fix="")
    fix = "If larger launches must work, enlarge the array; if not, assert the limit."
    return replace(finding, severity="warning", message=message, fix=fix)


def _doubled(shape: LaunchShape, most: LaunchShape) -> LaunchShape:
    return LaunchShape(*(min(2 * size, limit) for size, limit in zip(shape, most, strict=True)))
