"""From settings to a kernel's source, and from there to a session at any shape."""

import math
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager

from workbench.core.errors import InputError, SettingError
from workbench.core.files import user_path
from workbench.core.findings import Finding
from workbench.cuda.machine import MAX_BLOCK, CType, Machine
from workbench.cuda.source.outline import Outline
from workbench.cuda.source.preprocess import Source, preprocess
from workbench.cuda.source.program import Entry, Program, find_kernel
from workbench.formats.text import read_text, tidy
from workbench.samplers.catalogue import BROKEN_KERNELS
from workbench.samplers.kernel.examples import EDITOR_FILE, MAX_SOURCE_BYTES, example_source
from workbench.samplers.kernel.guessing import guess_init, guess_kernel, guess_roles, lone_size
from workbench.samplers.kernel.roles import bind_roles, require_inputs, split_roles
from workbench.samplers.kernel.session import Call, Plan, Session
from workbench.samplers.kernel.sizes import Shape, geometry_for
from workbench.samplers.settings import DrawSettings


class KernelFile:
    """The file is read once. Its macros may depend on the shape, so each is expanded anew."""

    def __init__(self, settings: DrawSettings) -> None:
        self.settings = settings
        self.guessed: dict[str, str] = {}
        """By setting."""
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

    def program(self, shape: Shape, architecture: int) -> Program:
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
        self, program: Program, machine: Machine, shape: Shape, warnings: dict[str, Finding]
    ) -> Session:
        settings = self.settings
        calls: list[Call] = []
        for number, entry in enumerate(program.entries):
            setting = ("args", "init_args")[number]
            with self._showing_the_guess(setting):
                calls.append(self._call(entry, machine.signature(number), setting))
        with self._showing_the_guess("args"):
            require_inputs(calls[0].arguments, settings.dtype, settings.sampler_kind)
        geometry = geometry_for(settings, shape)
        for call in calls:
            if math.prod(geometry.block) > (call.most_threads or MAX_BLOCK):
                problem = f"__launch_bounds__ allows {call.kernel} {call.most_threads} threads."
                raise SettingError("block", problem)
        continuous = settings.sampler_kind != "categorical"
        plan = Plan(calls, shape, geometry, settings.seed, settings.kernel_patience, continuous)
        return Session(machine, plan, warnings)

    def is_told(self, size: str, session: Session) -> bool:
        """Whether the kernel learns this size in any way."""
        roles = [argument.role for argument in session.plan.calls[0].arguments]
        settings = self.settings
        options = " ".join([self._name, settings.define, settings.block, settings.grid, *roles])
        return size in roles or f"{{{size}}}" in options.lower()

    @contextmanager
    def _showing_the_guess(self, setting: str) -> Iterator[None]:
        """Or the user is blamed for roles that they never gave."""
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

    def _call(self, entry: Entry, types: list[CType], setting: str) -> Call:
        names = entry.definition.parameter_names[: len(types)]
        roles = split_roles(getattr(self.settings, setting))
        if not roles and types:
            roles = guess_roles(entry.name, names, types, setting)
            if self.counts_rows and (size := lone_size(roles)):
                roles = ["threads" if role == size else role for role in roles]
            self.guessed[setting] = ",".join(roles)
        arguments = bind_roles(entry.name, names, types, roles, setting)
        return Call(entry.name, entry.place, arguments, entry.definition.most_threads)


def _read(settings: DrawSettings) -> tuple[Source, str]:
    folders = [user_path(name).absolute() for name in _words(settings.include, "include")]
    for folder in folders:
        if not folder.is_dir():
            raise SettingError("include", f"there is no folder {folder}.")
    if settings.source:
        return Source(EDITOR_FILE, tidy(settings.source), tuple(folders)), settings.kernel.strip()
    if not settings.kernel_file:
        broken = BROKEN_KERNELS[settings.sampler]
        text = example_source().replace(broken.right, broken.wrong)
        return Source(f"{settings.sampler}.cu", text, ()), ""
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
