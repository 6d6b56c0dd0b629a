"""Reads and builds the user's kernel, and runs it at whatever shape its inputs have."""

import math
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from workbench.auditing.subjects.kernel.arguments import (
    LaunchShape,
    bind_roles,
    geometry_for,
    guess_dtype,
    guess_init,
    guess_kernel,
    guess_roles,
    lone_size,
    require_inputs,
    split_roles,
)
from workbench.auditing.subjects.kernel.faults import KernelFaultError, dropping_new
from workbench.auditing.subjects.kernel.session import Array, Drawn, KernelCall, Plan, Session
from workbench.core.errors import DeviceError, InputError, SettingError
from workbench.core.files import user_path
from workbench.core.findings import Finding
from workbench.cuda.backend import Backend
from workbench.cuda.emulation.build import build_program
from workbench.cuda.emulation.process import Emulator
from workbench.cuda.gpu import GpuBackend
from workbench.cuda.machine import MAX_BLOCK, MAX_SHARED_BYTES, CType, Machine
from workbench.cuda.plain_gpu import PlainGpu
from workbench.cuda.source.compiler import CompileError, Source, emulated_architecture, preprocess
from workbench.cuda.source.program import Entry, Outline, Program, find_kernel
from workbench.formats.text import read_text, with_newlines
from workbench.samplers.catalogue import MAX_SOURCE_BYTES, built_in_source
from workbench.samplers.settings import DrawSettings

_TRIAL_LAUNCHES = 2


class KernelSampler:
    """Launches the user's kernel on a GPU or in the emulator, and rebuilds it for each shape.

    On a GPU, new inputs are first tried under emulation, where a fault has a line.
    """

    def __init__(self, settings: DrawSettings, backend: Backend) -> None:
        self._backend = backend
        self._setting = "source" if settings.source else "own"
        with self._blaming_the_source():
            self.file = KernelFile(settings)
        self._builds: dict[Program, Path] = {}
        self._warnings: dict[str, Finding] = {}
        self._sessions: list[Session] = []
        self._loaded: Mapping[str, Array] | None = None
        self.why_not_emulated = ""

    @property
    def emulated(self) -> Session | None:
        return self._sessions[0] if self._sessions and not self.why_not_emulated else None

    @property
    def warnings(self) -> list[Finding]:
        return list(self._warnings.values())

    def forget_warning(self, kind: str) -> None:
        self._warnings.pop(kind, None)

    def prepare(self, shape: LaunchShape) -> Session:
        """Returns the session that draws. It is opened anew for another shape, or after a fault."""
        sessions = self._sessions
        if not sessions or any(s.ended or s.plan.shape != shape for s in sessions):
            self.close()
            with self._blaming_the_source():
                self._sessions = self._open(shape)
        return self._sessions[-1]

    def draw(self, inputs: Mapping[str, Array], launches: int) -> Drawn:
        try:
            return self._draw(inputs, launches)
        except KernelFaultError as error:
            if not self._stopped_at_a_guessed_size(error):
                raise
            first, knows_k = error, self.file.is_told("k", self._sessions[0])
        # With one thread for each environment, `num_envs` is the number of rows.
        guessed, self.file.counts_rows = dict(self.file.guessed), True
        self.close()
        try:
            return self._draw(inputs, launches)
        except KernelFaultError as error:
            if error.kind == "outside" and not knows_k:  # That is how a hard-coded K is found.
                raise
        self.file.guessed, self.file.counts_rows = guessed, False
        self.close()
        raise first

    def _stopped_at_a_guessed_size(self, error: KernelFaultError) -> bool:
        size = lone_size(self.file.guessed.get("args", "").split(","))
        if error.kind != "unwritten" or not size:
            return False
        rows_done: int = error.finding.evidence["thread"]
        return bool(rows_done == getattr(self._sessions[0].plan.shape, size))

    def _draw(self, inputs: Mapping[str, Array], launches: int) -> Drawn:
        session = self.prepare(LaunchShape(*next(iter(inputs.values())).shape))
        if inputs is not self._loaded:
            for each in self._sessions:
                each.load(inputs)
            for emulated in self._sessions[:-1]:
                emulated.draw(_TRIAL_LAUNCHES)
            self._loaded = inputs
        return session.draw(launches)

    def experiment(self, inputs: Mapping[str, Array]) -> Session:
        """Returns the emulated session with these inputs, for launches that could break a GPU."""
        self.prepare(LaunchShape(*next(iter(inputs.values())).shape))
        assert self.emulated
        self.emulated.load(inputs)
        self._loaded = None
        return self.emulated

    def ignoring_warnings(self) -> AbstractContextManager[None]:
        return dropping_new(self._warnings)

    def close(self) -> None:
        for session in self._sessions:
            session.close()
        self._sessions, self._loaded = [], None

    def _open(self, shape: LaunchShape) -> list[Session]:
        backend = self._backend
        if not isinstance(backend, GpuBackend):
            return [self._emulate(shape)]
        program = self.file.program(shape, int(backend.architecture.removeprefix("sm_")))
        sessions = [self.file.open(program, PlainGpu(backend, program), shape, self._warnings)]
        try:
            return sessions if self.why_not_emulated else [self._emulate(shape), *sessions]
        except (CompileError, DeviceError) as error:  # NVRTC took it, so the lack is ours.
            self.why_not_emulated = str(error)
            return sessions

    def _emulate(self, shape: LaunchShape) -> Session:
        program = self.file.program(shape)
        if program not in self._builds:
            self._builds[program] = build_program(program)
        backend = self._backend
        limit = backend.card.shared_bytes if isinstance(backend, GpuBackend) else MAX_SHARED_BYTES
        emulator = Emulator(self._builds[program], limit)
        return self.file.open(program, emulator, shape, self._warnings)

    @contextmanager
    def _blaming_the_source(self) -> Iterator[None]:
        try:
            yield
        except SettingError:
            raise
        except InputError as error:
            raise SettingError(self._setting, str(error)) from error


class KernelFile:
    """The user's CUDA source, read once. Its macros are expanded anew for each shape."""

    def __init__(self, settings: DrawSettings) -> None:
        self.settings = settings
        self.guessed: dict[str, str] = {}
        """The value that was guessed for each setting that the user left empty."""
        self.counts_rows = False
        """Whether a lone size is guessed to be the number of rows, whatever its name."""
        self._source, self._name = _read(settings)
        self._defines = _words(settings.define, "define")
        for define in self._defines:
            if not re.match(r"[A-Za-z_]\w*($|[=(])", define):
                raise SettingError("define", f"must be NAME or NAME=VALUE, not {define!r}.")
        self._programs: dict[tuple[object, ...], Program] = {}

    @property
    def missing_headers(self) -> list[str]:
        return next((program.missing_headers for program in self._programs.values()), [])

    def program(self, shape: LaunchShape, architecture: int | None = None) -> Program:
        """Returns the device code for a card of that architecture, or else for the emulator."""
        architecture = architecture or emulated_architecture(self._source)
        defines = [shape.fill(define) for define in self._defines]
        names = shape.fill(self._name), shape.fill(self.settings.init.strip())
        key = (architecture, *names, *defines)
        if key not in self._programs:
            expanded = preprocess(self._source, defines, architecture)
            outline = Outline(expanded.text)
            self._programs[key] = Program(
                outline, expanded.libraries, self._entries(outline, *names)
            )
        return self._programs[key]

    def open(
        self, program: Program, machine: Machine, shape: LaunchShape, warnings: dict[str, Finding]
    ) -> Session:
        settings = self.settings
        calls: list[KernelCall] = []
        for number, entry in enumerate(program.entries):
            setting = ("args", "init_args")[number]
            with self._showing_the_guess(setting):
                calls.append(self._call(entry, machine.signature(number), setting))
        with self._showing_the_guess("args"):
            may_guess = settings.sampler_kind == "categorical" and settings.dtype == "float32"
            if may_guess and (guess := guess_dtype(calls[0].arguments)):
                self.guessed["dtype"] = guess
            dtype = self.guessed.get("dtype", settings.dtype)
            require_inputs(calls[0].arguments, dtype, settings.sampler_kind)
        geometry = geometry_for(settings, shape)
        for call in calls:
            if math.prod(geometry.block) > (call.most_threads or MAX_BLOCK):
                problem = f"__launch_bounds__ allows {call.kernel} {call.most_threads} threads."
                raise SettingError("block", problem)
        continuous = settings.sampler_kind != "categorical"
        plan = Plan(calls, shape, geometry, settings.seed, settings.kernel_timeout, continuous)
        return Session(machine, plan, warnings)

    def is_told(self, size: str, session: Session) -> bool:
        """Whether the kernel learns this size in any way."""
        roles = [argument.role for argument in session.plan.calls[0].arguments]
        settings = self.settings
        options = " ".join([self._name, settings.define, settings.block, settings.grid, *roles])
        return size in roles or f"{{{size}}}" in options.lower()

    @contextmanager
    def _showing_the_guess(self, setting: str) -> Iterator[None]:
        """Adds the guess to an error, so that the user is not blamed for roles they never gave."""
        try:
            yield
        except SettingError as error:
            if error.setting != setting or setting not in self.guessed:
                raise
            guess = f"--{setting.replace('_', '-')} {self.guessed[setting]}"
            raise SettingError(setting, f"{error.problem} The guess was {guess}") from None

    def _entries(self, outline: Outline, name: str, init: str) -> list[Entry]:
        if not name:
            name = self.guessed["kernel"] = guess_kernel(outline)
        kernel = find_kernel(outline, name, self._source.name)
        if (
            not init
            and not self.settings.args.strip()
            and (init := guess_init(outline, kernel.definition))
        ):
            self.guessed["init"] = init
        if self.settings.init_args.strip() and not init:
            raise SettingError("init", "init-args needs the name of the set-up kernel.")
        return [kernel, *([find_kernel(outline, init, self._source.name)] if init else [])]

    def _call(self, entry: Entry, types: list[CType], setting: str) -> KernelCall:
        names = entry.definition.parameter_names[: len(types)]
        roles = split_roles(getattr(self.settings, setting))
        if not roles and types:
            roles = guess_roles(entry.name, names, types, setting)
            if self.counts_rows and (size := lone_size(roles)):
                roles = ["threads" if role == size else role for role in roles]
            self.guessed[setting] = ",".join(roles)
        arguments = bind_roles(entry.name, names, types, roles, setting)
        return KernelCall(entry.name, entry.place, arguments, entry.definition.most_threads)


def _read(settings: DrawSettings) -> tuple[Source, str]:
    folders = [user_path(name).absolute() for name in _words(settings.include, "include")]
    for folder in folders:
        if not folder.is_dir():
            raise SettingError("include", f"there is no folder {folder}.")
    if settings.source:
        source = Source(settings.editor_file, with_newlines(settings.source), tuple(folders))
        return source, settings.kernel.strip()
    if not settings.kernel_file:
        return Source(f"{settings.sampler}.cu", built_in_source(settings.sampler), ()), ""
    file, name = settings.kernel_file
    path = user_path(file).absolute()
    if not path.is_file():
        names = ", ".join(sorted(other.name for other in path.parent.glob("*.cu"))[:30])
        there = f"Its folder has: {names}." if names else "Its folder has no .cu file."
        raise InputError(f"There is no file {file}. {there}")
    return Source(str(path), read_text(path, MAX_SOURCE_BYTES), (path.parent, *folders)), name


def _words(text: str, setting: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise SettingError(setting, f"{error}.") from error
