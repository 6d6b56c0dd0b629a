"""What PyCUDA's and CuPy's emulations have in common: compiling, launching and watching."""

import builtins
import io
import math
import operator
import sys
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any, ClassVar

import numpy as np
import torch

from workbench.auditing.subjects.base import MisbehavedError
from workbench.auditing.subjects.hosted.cuda_c.arguments import (
    Argument,
    MismatchError,
    Parameter,
    received,
)
from workbench.auditing.subjects.hosted.cuda_c.building import Build, Recipe, build
from workbench.auditing.subjects.hosted.cuda_c.card import Card, Kernel, Module
from workbench.auditing.subjects.hosted.cuda_c.lines import noting_open, with_users_lines
from workbench.auditing.subjects.hosted.cuda_c.loans import Loans, TooMuchError, slot_of
from workbench.auditing.subjects.hosted.cuda_c.reporter import STREAM_ADVICE, HostReporter, Pointer
from workbench.auditing.subjects.hosted.device import LARGEST_BLOCK, LARGEST_GRID
from workbench.auditing.subjects.hosted.host import Host, Library
from workbench.auditing.subjects.hosted.imports import module_of, users_modules
from workbench.auditing.subjects.hosted.launch import KernelLaunch
from workbench.auditing.subjects.hosted.stand_ins import Lacking, running_host, stand_in
from workbench.auditing.subjects.kernel.faults import Event, KernelFaultError
from workbench.auditing.subjects.kernel.stream_causes import Observed, trace_stream_fault
from workbench.core.common_checks import CRASH, HANG, RACE
from workbench.core.errors import DeviceError
from workbench.core.findings import Finding, Where
from workbench.cuda.emulation.build import ENTRY_FILE, RefusedError
from workbench.cuda.machine import NOT_CHOSEN, Geometry, Launches, Outcome, Triple
from workbench.cuda.source.compiler import CompileError
from workbench.samplers.checks import ARGUMENT, BARRIER, OUT_OF_BOUNDS
from workbench.samplers.loading import calling_line

_Key = tuple[str, Where]
"""A kernel's name and place, which are the same in its builds for all shapes."""


class CudaC(Library):
    """A library that compiles CUDA C++ for host code, and launches it."""

    watched = (OUT_OF_BOUNDS, ARGUMENT, BARRIER, RACE, CRASH, HANG)
    packs_arguments: ClassVar[bool]
    compile_error: ClassVar[type[SyntaxError]]
    """What the library raises for a source. As a SyntaxError, it has the source's own line."""
    lookup_error: ClassVar[type[Exception]]
    """What it raises for a name that a module does not have."""

    def __init__(self, host: Host, modules: Iterable[ModuleType]) -> None:
        super().__init__(host)
        self.card = Card()
        self.entropy = np.random.SeedSequence(torch.initial_seed())
        """For generators that host code does not seed, so that an audit's seed repeats it."""
        self._cards = {self.card}
        self._builds: dict[Recipe, Build] = {}
        self._modules: dict[Recipe, Module] = {}
        self._observed: dict[_Key, tuple[HostReporter, dict[str, Event]]] = {}
        self._is_repeated: dict[_Key, bool] = {}
        by_name = {module.__name__: module for module in modules}
        is_loaded = not by_name.keys().isdisjoint(sys.modules)
        for name, module in by_name.items():
            host.replace(sys.modules, name, module)
            parent, _, child = name.rpartition(".")
            if parent:
                setattr(by_name[parent], child, module)
        if is_loaded:
            self._replace_real_objects(by_name)
        host.replace(builtins, "open", noting_open)
        host.replace(io, "open", noting_open)

    @staticmethod
    def running(module: str) -> "CudaC":
        """Returns the emulation of "pycuda" or "cupy", for the host code that is running."""
        library = running_host().library(module)
        assert isinstance(library, CudaC)
        return library

    def load_once(self, recipe: Recipe) -> Module:
        """Returns the same module for the same recipe."""
        if recipe not in self._modules:
            self._modules[recipe] = self.load(recipe)
        return self._modules[recipe]

    def load(self, recipe: Recipe) -> Module:
        """Returns a new module. Its source is compiled only the first time."""
        host = self.host
        if recipe not in self._builds:
            try:
                marked = with_users_lines(recipe.text, host.is_host_code, calling_line())
                self._builds[recipe] = build(recipe, marked)
            except RefusedError as error:
                host.refuse(error.what, self._place_of(error))
            except DeviceError as error:
                host.refuse(f"CUDA C++ on this machine ({error})")
            except CompileError as error:
                where = self._place_of(error)
                hints = [line for line in str(error).splitlines()[1:] if "(see -I)" in line]
                message = " ".join([error.first, *hints])
                raise self.compile_error(message, (where.file, where.line, None, None)) from None
        return Module(self.card, recipe, self._builds[recipe])

    def kernel(self, module: Module, symbol: str) -> Kernel:
        if name := module.entry_name(symbol):
            return Kernel(module, name)
        defined = [kernel.name for kernel in module.build.program.outline.kernels]
        hint = 'Declare it extern "C".' if symbol in defined else f"It has: {', '.join(defined)}."
        raise self.lookup_error(f"named symbol not found: the module has no {symbol!r}. {hint}")

    def variable(self, module: Module, symbol: str) -> tuple[Any, Parameter]:
        self._cards.add(module.card)
        if found := module.variable(symbol):
            return found
        raise self.lookup_error(f"named symbol not found: the module has no variable {symbol!r}.")

    def launch(
        self,
        kernel: Kernel,
        grid: Sequence[int],
        block: Sequence[int],
        shared_bytes: int,
        arguments: Sequence[Argument],
    ) -> list[Parameter]:
        """Runs a kernel to its end, or stops the host code. Returns its parameters."""
        host, module = self.host, kernel.module
        if refusal := module.build.refused.get(kernel.name):
            host.refuse(refusal.what, self._place_of(refusal))
        if kernel.name not in module.build.entries:
            host.refuse(f"asking for the template {kernel.name} by a mangled name")
        self._cards.add(module.card)
        place = module.build.program.entries[kernel.number].place
        geometry = Geometry(_triple(grid), _triple(block), operator.index(shared_bytes), 0)
        launch = KernelLaunch(kernel.name, place, geometry.grid, geometry.block)
        host.launching(self, launch)
        try:
            return self._run(kernel, launch, geometry, arguments)
        except MismatchError as mismatch:
            host.stop(MisbehavedError(mismatch.finding(kernel.name, calling_line())))
        except KernelFaultError as fault:
            host.stop(fault)
        except TooMuchError as limit:
            host.refuse(str(limit))
        except DeviceError as error:
            host.refuse(f"CUDA C++ on this machine ({error})")

    def explain(self, finding: Finding) -> Finding:
        kernels = [
            Observed(reporter, events, self._is_repeated[key])
            for key, (reporter, events) in reversed(self._observed.items())
        ]
        return trace_stream_fault(finding, kernels, STREAM_ADVICE)

    def close(self) -> None:
        for card in self._cards:
            card.close()

    def _replace_real_objects(self, modules: dict[str, ModuleType]) -> None:
        """Serves a function whose module imported the real library before the audit began."""
        for namespace in map(vars, users_modules()):
            for name, value in [*namespace.items()]:
                origin = module_of(value)
                if origin.partition(".")[0] in modules:
                    self.host.replace(namespace, name, self._in_place_of(value, modules))

    def _in_place_of(self, real: Any, modules: dict[str, ModuleType]) -> Any:
        if isinstance(real, ModuleType):
            return modules.get(real.__name__) or stand_in(real.__name__, {})
        name = getattr(real, "__name__", "")
        found = (getattr(module, name) for module in modules.values() if hasattr(module, name))
        lacking = Lacking(f"a {type(real).__name__} that the real {self.name} has made", True)
        return next(found, lacking)

    def _run(
        self, kernel: Kernel, launch: KernelLaunch, geometry: Geometry, given: Sequence[Argument]
    ) -> list[Parameter]:
        host, module, key = self.host, kernel.module, (launch.kernel, launch.place)
        process, loans = module.card.process_for(module.build), Loans(module.card.slots)
        parameters = process.parameters(kernel.number)
        values = received(parameters, given, self.packs_arguments)
        words, pointers = _slots(parameters, given, values, loans)
        careful = host.careful or key not in self._observed
        if reason := _why_refused(kernel, geometry):
            outcome = Outcome(None, {"": {"kind": "gpu-refused", "name": reason}})
        else:
            row = np.array([[*self._chosen(), *words]], np.uint64)
            launches = Launches(kernel.number, geometry, row, host.timeout, careful)
            outcome = module.run(process, loans, launches)
        self._is_repeated[key] = not host.careful  # A set-up has no place in the later calls.
        if careful or outcome.events:
            draws = "draw" in outcome.events
            known = (module.build.path, launch, calling_line(), pointers, draws)
            reporter = HostReporter(process.emulator, kernel.name, geometry, *known)
            if host.numbers.chosen and "chosen" in outcome.events:
                host.numbers.replaced = reporter.replaced(outcome.events, host.numbers.chosen.word)
            self._judge(reporter, outcome)
            self._remember(key, reporter, outcome.events, careful)
        host.numbers.take(outcome.numbers_drawn)
        return parameters

    def _place_of(self, error: CompileError) -> Where:
        return calling_line() if error.where.file in (None, ENTRY_FILE) else error.where

    def _chosen(self) -> tuple[int, int]:
        """Returns which of the launch's numbers to replace, and with what."""
        numbers = self.host.numbers
        if numbers.chosen and numbers.chosen.number >= numbers.drawn:
            return numbers.chosen.number - numbers.drawn, numbers.chosen.word
        return NOT_CHOSEN, 0

    def _judge(self, reporter: HostReporter, outcome: Outcome) -> None:
        events, warnings = outcome.events, self.host.warnings
        for kind, event in events.items():
            if kind not in warnings and (warning := reporter.warning(event)):
                warnings[kind] = warning
        if "bytewise" in events and (pointer := reporter.pointer_in(events["bytewise"])):
            raise MismatchError.between(pointer.parameter, pointer.argument)
        if outcome.outputs is None:
            fault = reporter.fault(list(events.values())[-1], self.host.timeout)
            # A failed allocation, even an earlier one, explains a null pointer.
            for earlier, seen in [(reporter, events), *self._observed.values()]:
                if fault.kind == "null" and "heap-full" in seen:
                    warnings.pop("heap-full", None)
                    raise earlier.heap_exhausted(seen["heap-full"], fault)
            raise fault
        if race := events.get("race"):
            raise reporter.race(race)

    def _remember(
        self, key: _Key, reporter: HostReporter, events: dict[str, Event], careful: bool
    ) -> None:
        """Keeps the events of a kernel's latest careful launch, and any that cannot recur."""
        before, seen = self._observed.pop(key, (reporter, {}))
        # Another build has other addresses.
        is_same = before.program == reporter.program
        lasting = {k: seen[k] for k in seen if is_same and (k == "unseeded" or not careful)}
        self._observed[key] = reporter, lasting | events


def _triple(sizes: Sequence[int]) -> Triple:
    if not 1 <= len(sizes) <= 3:
        raise ValueError(f"A grid or a block has one to three sizes, not {len(sizes)}.")
    x, y, z, *_ = (*map(operator.index, sizes), 1, 1)
    return x, y, z


def _why_refused(kernel: Kernel, geometry: Geometry) -> str:
    """Returns why a card would refuse the launch, if it would."""
    if math.prod(geometry.block) > kernel.most_threads:
        return f"the most is {kernel.most_threads:,}"
    for name, largest in (("grid", LARGEST_GRID), ("block", LARGEST_BLOCK)):
        sizes = getattr(geometry, name)
        if not all(1 <= size <= limit for size, limit in zip(sizes, largest, strict=True)):
            return f"the {name} is {sizes}, and must lie between (1, 1, 1) and {largest}"
    if not 0 <= (geometry.shared_bytes or 0) <= kernel.most_dynamic_bytes:
        limit = f"it has opted in to {kernel.most_dynamic_bytes:,}"
        return f"it is given {geometry.shared_bytes:,} bytes of shared memory, and {limit}"
    return ""


def _slots(
    parameters: Sequence[Parameter], given: Sequence[Argument], values: list[bytes], loans: Loans
) -> tuple[list[int], list[Pointer]]:
    """Returns the arguments as the words that prelude.h reads, and the pointers among them."""
    slots: list[int] = []
    structures: list[int] = []
    pointers = []
    for parameter, argument, value in zip(parameters, given, values, strict=True):
        if parameter.type.is_pointer:
            is_not_bytes = not parameter.takes_array_of(argument.dtype_name)  # for a char*
            slots.append(loans.lend(argument.address, parameter, is_not_bytes))
            pointers.append(Pointer(parameter, argument, *slot_of(slots[-1])))
            continue
        content = np.frombuffer(value + bytes(-len(value) % 8), np.uint8).copy()
        if parameter.may_hold_pointers:
            loans.to_kernel(content)
        words = content.view(np.uint64).tolist()
        slots.append(words[0] if len(words) == 1 else len(parameters) + len(structures))
        structures += words if len(words) > 1 else []
    return slots + structures, pointers
