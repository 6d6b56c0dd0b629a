"""The user's CUDA kernel as a subject of the audit."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from workbench.auditing.evidence import Evidence
from workbench.auditing.rows import hard_rows, invalid_tables, tile
from workbench.auditing.statistics.sequential import Floats
from workbench.auditing.subjects.base import (
    Call,
    Draw,
    Shape,
    Subject,
    silently_accepted,
    whole_actions,
)
from workbench.auditing.subjects.kernel.arguments import ARRAYS, LaunchShape
from workbench.auditing.subjects.kernel.faults import REFUSALS, KernelFaultError
from workbench.auditing.subjects.kernel.sampler import KernelSampler
from workbench.auditing.subjects.kernel.session import Array, Session
from workbench.auditing.subjects.kernel.shapes import KernelShapes
from workbench.auditing.subjects.kernel.stream_causes import Advice, Observed, trace_stream_fault
from workbench.auditing.subjects.kernel.trials import KernelTrials
from workbench.auditing.subjects.trials import Trials
from workbench.core.common_checks import CRASH, HANG, RACE
from workbench.core.findings import Finding
from workbench.cuda.backend import Backend
from workbench.cuda.machine import MAX_BLOCK, CType
from workbench.samplers.checks import (
    BAD_INPUT,
    BARRIER,
    CHOSEN_UNIFORMS,
    GRAPH_REPLAY,
    GUESS,
    LAYOUT,
    OUT_OF_BOUNDS,
    STREAM_CHECKS,
    UNWRITTEN_OUTPUT,
    WIDE_LAUNCH,
)
from workbench.samplers.settings import DrawSettings

_SAMPLER = 0  # among a session's kernels


class KernelSubject(Subject):
    """A `__global__` function from the user's CUDA source, run on a GPU or in the emulator."""

    shares_process = False  # Invalid rows go only to the emulator, which has its own.

    def __init__(self, settings: DrawSettings, backend: Backend) -> None:
        super().__init__(settings, backend)
        self._sampler = KernelSampler(settings, backend)
        self._shapes = KernelShapes(self._sampler, self._try_shape)
        self._input_roles: list[str] = []
        self._types: dict[str, CType] = {}
        """The sampling kernel's, by role."""

    @property
    def hardware(self) -> str:
        return self.backend.label + ", emulating CUDA" * self.is_emulated

    @property
    def is_emulated(self) -> bool:
        return self.backend.kind == "cpu"

    def bind_call(self, inputs: list[torch.Tensor], shape: tuple[int, ...]) -> Call:
        self.prepare(inputs[0].shape)
        arrays = self._by_role(inputs)

        def call() -> tuple[torch.Tensor, torch.Tensor | None]:
            actions, log_probs, _ = self._sampler.draw(arrays, 1)
            first = self._as_tensor(actions[0])
            if log_probs is None:
                return first, None
            # Their own type says how much rounding to allow.
            dtype = getattr(torch, self._types["log_probs"].dtype_name)
            return first, self._as_tensor(log_probs[0]).to(dtype)

        return call

    def bare_call(self, inputs: list[torch.Tensor]) -> Callable[[], object]:
        """Launches it on the inputs of the last checked call."""
        return self._sampler.prepare(LaunchShape(*inputs[0].shape)).bare_launch()

    def bind(self, probs: Floats) -> Draw:
        self.prepare(probs.shape)
        return super().bind(probs)

    def bind_inputs(self, given: list[torch.Tensor]) -> Draw:
        """Asks for all rounds at once, since each request crosses to another process."""
        arrays, width = self._by_role(given), given[0].shape[-1]

        def draw(rounds: int) -> torch.Tensor:
            actions = self._as_tensor(self._sampler.draw(arrays, rounds).actions)
            return whole_actions(actions, width).int()

        return draw

    def fit(self, shape: Shape, exact: bool) -> Shape:
        if self.settings.sampler_kind != "categorical":
            return shape
        if not exact:
            return self._shapes.nearest(LaunchShape(*shape))
        self._try_shape(LaunchShape(*shape))
        return shape

    def explain(self, finding: Finding) -> Finding:
        return _trace_stream_fault(finding, self._sampler.emulated)

    def remarks(self) -> list[Finding]:
        guessed = self._sampler.file.guessed
        options = " ".join(
            f"--{name.replace('_', '-')} {guessed[name]}"
            for name in ("args", "init", "init_args", "dtype")
            if name in guessed
        )
        kernel = f"the kernel {guessed['kernel']}" if "kernel" in guessed else ""
        message = f"Guessed from names and types: {', with '.join(filter(None, [kernel, options]))}"
        note = GUESS.note(message, evidence=dict(guessed))
        notes = [note] if guessed else []
        if missing := self._sampler.file.missing_headers:
            message = f"These headers were not found, and left out: {', '.join(missing)}."
            fix = "If the device code depends on them, name their folder with -I."
            notes.append(GUESS.warning(message, fix))
        return [*notes, *self._sampler.warnings, *self._shapes.remarks]

    def close(self) -> None:
        self._sampler.close()

    @contextmanager
    def trials(self) -> Iterator[Trials | None]:
        sampler = self._sampler
        with sampler.ignoring_warnings():
            yield None if sampler.why_not_emulated else KernelTrials(sampler, self._by_role)

    def check_bad_input(self, shape: Shape, evidence: Evidence) -> None:
        """A kernel cannot raise. It refuses a row by an assertion, or by writing no action."""
        if self._sampler.why_not_emulated:
            return
        accepted: list[str] = []
        fix = "Check the rows, at least in a debug mode, and assert, or write the action -1."
        for name, probs in invalid_tables(*shape, self.settings.logits):
            try:
                with self._sampler.ignoring_warnings():
                    session = self._sampler.experiment(self._arrays(probs))
                    action = session.draw(1).actions[0, -1, -1]
            except KernelFaultError as error:
                if error.kind in (*REFUSALS, "unwritten"):
                    continue
                message = f"Given an invalid row ({name}): {error.finding.message}"
                evidence.add([], BAD_INPUT.warning(message, fix, error.finding.where))
                break
            if np.isin(action, range(shape[2])):
                accepted.append(name)
        evidence.add([BAD_INPUT], silently_accepted(accepted, fix))

    def list_coverage(self, evidence: Evidence, stopped: bool) -> None:
        watched, emulated = [OUT_OF_BOUNDS, UNWRITTEN_OUTPUT, CRASH, HANG], [BARRIER, RACE]
        if cause := " ".join(self._sampler.why_not_emulated.split()):
            why = f"it needs the emulator, as does finding a read outside an argument. {cause}"
            evidence.skip(why, *emulated, CHOSEN_UNIFORMS, BAD_INPUT)
        else:
            watched += emulated
        if stopped:
            evidence.stop_before(*watched)
        else:
            evidence.add(watched)
        evidence.skip("a raw pointer has no strides.", LAYOUT)
        evidence.skip("the audit launches a kernel itself, outside any graph.", GRAPH_REPLAY)
        if not self.settings.block:
            why = f"more than {MAX_BLOCK:,} agents do not fit in a block"
            evidence.skip(f"{why}; --block flattens the launch.", WIDE_LAUNCH)

    def prepare(self, shape: tuple[int, ...]) -> None:
        """Builds the kernel for this shape. Only then is it known which inputs it takes."""
        session = self._sampler.prepare(LaunchShape(*shape))
        if not self._input_roles:
            roles = [argument.role for argument in session.plan.calls[_SAMPLER].arguments]
            self._input_roles = [r for r, use in ARRAYS.items() if use == "input" and r in roles]
            logits = self.settings.logits or "logits" in roles
            self.settings = self.settings.changed({"logits": logits, "mask": "mask" in roles})
            self.dtype = getattr(
                torch, self._sampler.file.guessed.get("dtype", self.settings.dtype)
            )
            if self.dtype.itemsize == 2:
                # Twice what rounding a row can move. More would leave bfloat16 no room to pass.
                self.tolerance = torch.finfo(self.dtype).eps / 2
            self._types = {a.role: a.type for a in session.plan.calls[_SAMPLER].arguments}

    def _arrays(self, probs: Floats) -> dict[str, Array]:
        self.prepare(probs.shape)
        return self._by_role(self.inputs(probs))

    def _by_role(self, inputs: list[torch.Tensor]) -> dict[str, Array]:
        widened = (x.float() if x.dtype is torch.bfloat16 else x for x in inputs)
        arrays = (tensor.cpu().numpy() for tensor in widened)
        return dict(zip(self._input_roles, arrays, strict=True))

    def _try_shape(self, shape: LaunchShape) -> None:
        self.bind(tile(hard_rows(shape.k), shape.envs, shape.agents))(3)

    def _as_tensor(self, values: Array) -> torch.Tensor:
        if values.dtype.kind == "u":  # torch can do little with these
            values = values.astype(np.int64)
        return torch.tensor(values, device=self.backend.device)


def _trace_stream_fault(finding: Finding, session: Session | None) -> Finding:
    in_streams = any(finding.code == check.code for check in STREAM_CHECKS)
    if session is None or not in_streams or finding.where.file:
        return finding
    kernels = [
        Observed(reporter, session.seen[entry], is_repeated=entry == _SAMPLER)
        for entry, reporter in enumerate(session.reporters)
    ]
    has_step = any(argument.role == "step" for argument in session.plan.calls[_SAMPLER].arguments)
    advice = Advice(
        unseeded="Call curand_init for every thread's state, in a kernel named by --init.",
        reseeded="Seed once, in a set-up kernel, or add a step to the offset. If the host passes a "
        "new seed to each launch, give that parameter the role step.",
        offset=" If the host does that, give the parameter the role offset, in place of step."
        * has_step,
    )
    return trace_stream_fault(finding, kernels, advice)
