"""Runs a kernel where it was asked to, at whatever shape its inputs have."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from workbench.core.errors import DeviceError, InputError, SettingError
from workbench.core.findings import Finding
from workbench.cuda.emulation.build import build_program
from workbench.cuda.emulation.process import Emulator
from workbench.cuda.gpu import GpuTarget
from workbench.cuda.plain_gpu import PlainGpu
from workbench.cuda.source.program import Program
from workbench.cuda.source.tools import CompileError
from workbench.cuda.target import Target
from workbench.samplers.kernel.faults import KernelFaultError
from workbench.samplers.kernel.guessing import lone_size
from workbench.samplers.kernel.loading import KernelFile
from workbench.samplers.kernel.session import Array, Drawn, Session
from workbench.samplers.kernel.sizes import Shape
from workbench.samplers.settings import DrawSettings

_EMULATED_ARCHITECTURE = 75
_REHEARSALS = 2


class KernelSampler:
    """On a GPU, new inputs are first tried under emulation, where a fault has a line."""

    def __init__(self, settings: DrawSettings, target: Target) -> None:
        self._target = target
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

    def prepare(self, shape: Shape) -> Session:
        """The session that draws. One of another shape, or that a fault ended, is replaced."""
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
        session = self.prepare(Shape(*next(iter(inputs.values())).shape))
        if inputs is not self._loaded:
            for each in self._sessions:
                each.load(inputs)
            for rehearsal in self._sessions[:-1]:
                rehearsal.draw(_REHEARSALS)
            self._loaded = inputs
        return session.draw(launches)

    def experiment(self, inputs: Mapping[str, Array]) -> Session:
        """The emulated session, with these inputs. A GPU is spared what may break it."""
        self.prepare(Shape(*next(iter(inputs.values())).shape))
        assert self.emulated
        self.emulated.load(inputs)
        self._loaded = None
        return self.emulated

    @contextmanager
    def ignoring_warnings(self) -> Iterator[None]:
        """For launches that no user would make."""
        before = dict(self._warnings)
        try:
            yield
        finally:
            self._warnings.clear()
            self._warnings.update(before)

    def close(self) -> None:
        for session in self._sessions:
            session.close()
        self._sessions, self._loaded = [], None

    def _open(self, shape: Shape) -> list[Session]:
        target = self._target
        if not isinstance(target, GpuTarget):
            return [self._emulate(shape)]
        program = self.file.program(shape, int(target.architecture.removeprefix("sm_")))
        sessions = [self.file.open(program, PlainGpu(target, program), shape, self._warnings)]
        try:
            return sessions if self.why_not_emulated else [self._emulate(shape), *sessions]
        except (CompileError, DeviceError) as error:  # NVRTC took it, so the lack is ours.
            self.why_not_emulated = str(error)
            return sessions

    def _emulate(self, shape: Shape) -> Session:
        program = self.file.program(shape, _EMULATED_ARCHITECTURE)
        if program not in self._builds:
            self._builds[program] = build_program(program)
        return self.file.open(program, Emulator(self._builds[program]), shape, self._warnings)

    @contextmanager
    def _blaming_the_source(self) -> Iterator[None]:
        try:
            yield
        except SettingError:
            raise
        except InputError as error:
            raise SettingError(self._setting, str(error)) from error
