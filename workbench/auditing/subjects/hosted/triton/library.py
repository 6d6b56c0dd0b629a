"""Triton as a library of the host: its launches, and their faults as findings."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from workbench.auditing.subjects.hosted.device import LARGEST_GRID
from workbench.auditing.subjects.hosted.host import Host, Library
from workbench.auditing.subjects.hosted.launch import KernelLaunch
from workbench.auditing.subjects.hosted.triton.arithmetic import Value, rounded
from workbench.auditing.subjects.hosted.triton.generator import Generator
from workbench.auditing.subjects.hosted.triton.ir import Module, Type, UnsupportedError
from workbench.auditing.subjects.hosted.triton.memory import ProgramError, Tensors
from workbench.auditing.subjects.hosted.triton.private import RefusedError, Runtime
from workbench.auditing.subjects.hosted.triton.programs import Programs
from workbench.auditing.subjects.kernel.faults import FAULTS, KernelFaultError
from workbench.core.common_checks import CRASH, HANG, RACE
from workbench.core.findings import Finding
from workbench.cuda.machine import Triple
from workbench.samplers.checks import OUT_OF_BOUNDS
from workbench.samplers.loading import calling_line, describe


class Triton(Library):
    """Runs Triton's kernels on the CPU while host code runs."""

    name = "Triton"
    has_states = False
    watched = (OUT_OF_BOUNDS, RACE, CRASH, HANG)

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._generator = Generator(host.numbers)
        self._runtime = Runtime(self._launch, self._guarded)
        for replacement in self._runtime.replacements():
            host.replace(*replacement)

    def explain(self, finding: Finding) -> Finding:
        return self._generator.explain(finding)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Stops the host code at a kernel that cannot be launched."""
        try:
            yield
        except UnsupportedError as error:
            self.host.refuse(str(error))
        except RefusedError as error:
            self.host.stop(_refusal(error))

    def _launch(self, module: Module, sizes: Triple, arguments: list[tuple[str, Any]]) -> None:
        host, kernel = self.host, module.kernel
        x, y, z = map(operator.index, sizes)
        launch = KernelLaunch(kernel.name, kernel.where, (x, y, z), None)
        host.launching(self, launch)
        if not all(0 <= n <= most for n, most in zip(launch.grid, LARGEST_GRID, strict=True)):
            why = f"the grid is {launch.grid}, and a card takes up to {LARGEST_GRID}"
            raise RefusedError(kernel.name, why, calling_line(), asserted=False)
        if module.signals:
            self.unwatched = {RACE: "its programs may put their work in order with atomics."}
        tensors = Tensors(host.memory, careful=host.careful and not module.signals)
        programs = Programs(module, launch.grid, tensors, self._generator, host.timeout)
        self._generator.start(kernel.name, host.careful, counts=not self._runtime.is_tuning)
        try:
            programs.run(
                [
                    tensors.pointer_to(name, value) if kind.is_pointer else _scalar(value, kind)
                    for (name, value), kind in zip(arguments, kernel.definition.types, strict=True)
                ]
            )
            tensors.check_races()
        except UnsupportedError as error:
            host.refuse(str(error), programs.where())
        except ProgramError as error:
            check, where = FAULTS[error.kind][0], error.where or programs.where()
            said = (str(error), error.fix, where, error.program)
            host.stop(launch.fault(error.kind, check, *said, **error.facts))
        except (ArithmeticError, LookupError, TypeError, ValueError, MemoryError) as error:
            # The compiler has accepted the kernel, so this is our limit, and no fault of its own.
            host.refuse(f"this line of a Triton kernel ({describe(error)})", programs.where())


def _scalar(value: Any, kind: Type) -> Value:
    if kind.element.startswith("i"):
        return rounded(np.array([operator.index(value) % 2**64], "u8"), kind.element)
    with np.errstate(over="ignore"):
        return rounded(np.array([float(value)]), kind.element)


def _refusal(error: RefusedError) -> KernelFaultError:
    why, evidence = " ".join(str(error).split())[:300].rstrip("."), {"kernel": error.kernel}
    if error.asserted:
        message = f"{error.kernel} fails a static assertion{f': {why}' if why else ''}."
        evidence["exception"] = "AssertionError"
    else:
        message = f"Triton refuses {error.kernel}, as it would on a GPU: {why}."
    fix = "Check that line. A block's size must be a power of two, with a mask for the padding."
    finding = CRASH.error(message, fix, error.where, evidence)
    return KernelFaultError(finding, "assert" if error.asserted else "gpu-refused", 0)
