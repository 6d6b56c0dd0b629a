"""The emulated card: its modules, their variables, and the processes that run their kernels."""

import contextlib
import functools
import re
import weakref
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from workbench.auditing.subjects.hosted.cuda_c.arguments import Parameter
from workbench.auditing.subjects.hosted.cuda_c.building import Build, Recipe, entry_for
from workbench.auditing.subjects.hosted.cuda_c.loans import Loans, Slots
from workbench.auditing.subjects.hosted.memory import MEMORY, Bytes
from workbench.core.errors import DeviceError
from workbench.cuda.emulation.process import HostedEmulator
from workbench.cuda.machine import MAX_BLOCK, SHARED_BYTES, Launches, Outcome

_MOST_PROCESSES = 8


class Card:
    """What the modules of one piece of host code share: the heap, and the arrays' slots."""

    def __init__(self) -> None:
        self.heap_limit = 8 << 20
        self._processes: dict[Path, _Process] = {}

    @functools.cached_property
    def slots(self) -> Slots:
        return Slots()

    def process_for(self, build: Build) -> "_Process":
        """Returns the build's one process. The one that was unused for longest may make room."""
        process = self._processes.pop(build.path, None)
        if process is None or not process.emulator.is_alive:
            if len(self._processes) == _MOST_PROCESSES:
                self._processes.pop(next(iter(self._processes))).close()
            process = _Process(build, self.slots.file)
        self._processes[build.path] = process
        return process

    def close(self) -> None:
        while self._processes:
            self._processes.popitem()[1].close()


class _Process:
    """A running program. Its variables hold the values of one module at a time."""

    def __init__(self, build: Build, file: int) -> None:
        self.emulator, self._program = HostedEmulator(build.path, file), build.program
        names = build.program.variables
        self.variables = dict(zip(names, self.emulator.variables(len(names)), strict=True))
        self.initial = self._download()
        self._user: weakref.ref[Module] | None = None
        self._parameters: dict[int, list[Parameter]] = {}

    def parameters(self, entry: int) -> list[Parameter]:
        if entry not in self._parameters:
            names = self._program.entries[entry].definition.parameter_names
            types, sizes = self.emulator.signature(entry), self.emulator.parameter_sizes(entry)
            names += [f"parameter {n + 1}" for n in range(len(names), len(types))]  # of a pack
            self._parameters[entry] = list(map(Parameter, names, types, sizes))
        return self._parameters[entry]

    def declaration(self, name: str) -> Parameter:
        """Describes a variable as a pointer to its elements, which is how host code sees it."""
        type, size = self.variables[name].type, self.variables[name].size
        return Parameter(name, type._replace(pointee_bytes=type.number_bytes), size)

    def serve(self, module: "Module") -> None:
        if self._user is None or self._user() is not module:
            self._save()
            for name, content in (self.initial | module.saved).items():
                self.upload(name, np.frombuffer(content, np.uint8))
            self._user = weakref.ref(module)
            module.sent.clear()

    def upload(self, name: str, content: Bytes) -> None:
        if not self.variables[name].is_const:
            self.emulator.upload(self.variables[name].address, content)

    def close(self) -> None:
        with contextlib.suppress(DeviceError):  # It may have been killed.
            self._save()
        self.emulator.close()

    def _save(self) -> None:
        if self._user and (module := self._user()):
            module.saved = self._download()

    def _download(self) -> dict[str, bytes]:
        return {name: self.emulator.download(each.address) for name, each in self.variables.items()}


class Module:
    """One loading of a build, which has variables of its own."""

    def __init__(self, card: Card, recipe: Recipe, build: Build) -> None:
        self.card, self.recipe, self.build = card, recipe, build
        self.saved: dict[str, bytes] = {}
        """Its variables, as they were when a process last stopped serving it."""
        self.sent: dict[str, bytes] = {}
        """What the process has, of the variables that host code can reach."""
        self.opted_in: dict[str, int] = {}
        """The dynamic shared memory that host code has allowed some of its kernels."""
        self._mirrors: dict[str, Bytes] = {}

    def entry_name(self, symbol: str) -> str | None:
        """Returns the C++ name of the kernel that the driver knows by this one, if there is one."""
        outline, name = self.build.program.outline, _demangled(symbol)
        if symbol in self.recipe.expressions:
            return entry_for(outline, symbol).name
        for kernel in outline.kernels:
            if self.recipe.is_extern_c or outline.is_unmangled(kernel):
                if kernel.name == symbol:
                    return kernel.namespace + kernel.name
            elif kernel.namespace + kernel.name == name:
                return name
        return None

    def variable(self, symbol: str) -> tuple[Bytes, Parameter] | None:
        """Returns memory that follows the variable from launch to launch, and its declaration."""
        process, name = self.card.process_for(self.build), _demangled(symbol) or symbol
        if name not in process.variables:
            return None
        declaration = process.declaration(name)
        if name not in self._mirrors:
            process.serve(self)
            self._mirrors[name] = MEMORY.allocate(declaration.size)
            self._fetch(process, name, Loans(self.card.slots))
        return self._mirrors[name], declaration

    def run(self, process: _Process, loans: Loans, launches: Launches) -> Outcome:
        """Launches a kernel. After a fault, the host's arrays are as they were before."""
        process.serve(self)
        for name, mirror in self._mirrors.items():
            content = mirror.copy()
            if process.declaration(name).may_hold_pointers:
                loans.to_kernel(content)
            if content.tobytes() != self.sent.get(name):
                process.upload(name, content)
                self.sent[name] = content.tobytes()
        outcome = process.emulator.launch_with(loans, self.card.heap_limit, launches)
        if outcome.outputs is None:
            process.close()
            return outcome
        loans.take_back()
        for name in self._mirrors.keys() - self.build.constants:
            self._fetch(process, name, loans)
        return outcome

    def _fetch(self, process: _Process, name: str, loans: Loans) -> None:
        content = process.emulator.download(process.variables[name].address)
        # If it has not changed, the kernel may have written the mirror through a pointer.
        if content != self.sent.get(name):
            self._mirrors[name][:], self.sent[name] = np.frombuffer(content, np.uint8), content
            if process.declaration(name).may_hold_pointers:
                loans.to_host(self._mirrors[name])


@dataclass
class Kernel:
    """A kernel of a module."""

    module: Module
    name: str

    @property
    def most_dynamic_bytes(self) -> int:
        """Of shared memory. Host code may raise it."""
        return self.module.opted_in.get(self.name, SHARED_BYTES)

    @most_dynamic_bytes.setter
    def most_dynamic_bytes(self, size: int) -> None:
        self.module.opted_in[self.name] = size

    @property
    def number(self) -> int:
        return self.module.build.entries[self.name]

    @functools.cached_property
    def most_threads(self) -> int:
        same = (entry for entry in self.module.build.program.entries if entry.name == self.name)
        return next((entry.definition.most_threads for entry in same), None) or MAX_BLOCK


def _demangled(symbol: str) -> str:
    """Returns the name in a mangled symbol, with its namespace but no template's arguments."""
    found = re.match(r"_Z(N?)L?", symbol)
    parts: list[str] = []
    rest = symbol[found.end() :] if found else ""
    while found and (length := re.match(r"\d+", rest)) and (found[1] or not parts):
        end = length.end() + int(length[0])
        parts.append(rest[length.end() : end])
        rest = rest[end:]
    return "::".join(parts)
