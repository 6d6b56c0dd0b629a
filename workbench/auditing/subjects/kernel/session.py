"""A kernel on one machine, at one shape: its arrays, its set-up, and launch after launch."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.auditing.subjects.kernel.arguments import ARRAYS, Argument, LaunchShape
from workbench.auditing.subjects.kernel.faults import Event, KernelFaultError, RoleReporter
from workbench.core.errors import SettingError
from workbench.core.findings import Finding, Where
from workbench.cuda.machine import (
    NOT_CHOSEN,
    UNWRITTEN,
    CType,
    Geometry,
    Launches,
    Machine,
    Outcome,
)
from workbench.cuda.plain_gpu import PlainGpu

Array = NDArray[Any]
MAX_ARRAY_BYTES = 2**30
_MOST_BYTE_ACTIONS = 128  # beyond it, one would look unwritten or negative
_CAREFUL_LAUNCHES = 2  # after each change of the inputs


class KernelCall(NamedTuple):
    """A kernel, and what each of its parameters is given."""

    kernel: str
    place: Where
    arguments: list[Argument]
    most_threads: int | None


@dataclass(frozen=True)
class Plan:
    """All that a session needs to launch: the kernels, the shape and the limits."""

    calls: list[KernelCall]
    """The sampling kernel, and then the set-up kernel if there is one."""
    shape: LaunchShape
    geometry: Geometry
    seed: int
    timeout: float
    continuous: bool


class Drawn(NamedTuple):
    """The outputs of some launches, and what the machine noticed meanwhile."""

    actions: Array
    """[launches, envs, agents], and then K if they are continuous."""
    log_probs: Array | None
    outcome: Outcome


class Session:
    """A kernel's arrays on one machine at one shape, which are kept from launch to launch.

    The first warning of each kind is added to `warnings`.
    """

    def __init__(self, machine: Machine, plan: Plan, warnings: dict[str, Finding]) -> None:
        self.machine, self.plan = machine, plan
        self.reporters = [
            RoleReporter(
                machine, call.kernel, plan.geometry, call.place, call.arguments, plan.shape
            )
            for call in plan.calls
        ]
        self.seen: list[dict[str, Event]] = [{} for _ in plan.calls]
        """For each kernel, the first event of each kind."""
        self.last_events: dict[str, Event] = {}
        self._warnings = warnings
        self.ended = False
        self._arrays: dict[str, tuple[int, int]] = {}
        self._outputs: list[tuple[str, CType, tuple[int, ...]]] = []
        self._inputs: dict[str, Array] = {}
        self._step = self._careful = self._set_ups = 0
        self._needs_set_up = len(plan.calls) > 1
        self._words = [self._bind(*pair) for pair in zip(plan.calls, ("args", "init_args"))]  # noqa: B905

    def load(self, inputs: Mapping[str, Array]) -> None:
        for argument in self.plan.calls[0].arguments:
            if ARRAYS.get(argument.role) == "input":
                values = argument.type.encode(inputs[argument.role])
                self._inputs[argument.role] = argument.type.decode(values)
                self.machine.upload(self._arrays[argument.key][0], values)
        self._careful = _CAREFUL_LAUNCHES
        # A set-up kernel that reads the inputs builds a table from them, which is now stale.
        roles = [argument.role for call in self.plan.calls[1:] for argument in call.arguments]
        self._needs_set_up |= any(ARRAYS.get(role) == "input" for role in roles)

    def draw(self, launches: int, chosen: Sequence[tuple[int, int]] = ()) -> Drawn:
        """Launches the kernel. `chosen` gives, for each launch, a random number to replace."""
        if self._needs_set_up:
            self._set_up()
        words = self._rows(0, launches, {"step": 1, "offset": self._offset_stride}, self._step)
        words[: len(chosen), :2] = np.array(chosen, np.uint64).reshape(-1, 2)
        careful, self._careful = self._careful, max(0, self._careful - launches)
        self._step += launches
        outcome = self._launch(0, words, careful)
        outputs = self._split(outcome)
        self._require_order(0, outcome)
        if careful:
            self._require_unchanged(outcome)
        return Drawn(outputs["actions"], outputs.get("log_probs"), outcome)

    def bare_launch(self) -> Callable[[], object]:
        """Returns a launch without copies or checks, to be timed. Only a GPU's means anything."""
        assert isinstance(self.machine, PlainGpu)
        return self.machine.bind_launch(0, self.plan.geometry, self._words[0])

    def close(self) -> None:
        self.ended = True
        self.machine.close()

    def _set_up(self) -> None:
        words = self._rows(1, 1, {"seed": 1}, self._set_ups)
        self._needs_set_up, self._set_ups = False, self._set_ups + 1
        self._require_order(1, self._launch(1, words, careful=1))

    @property
    def _offset_stride(self) -> int:
        """A block of Philox's words for each action of each row that a thread may handle."""
        shape = self.plan.shape
        return 4 * shape.k * -(-shape.threads // self.plan.geometry.threads)

    def _rows(
        self, entry: int, launches: int, strides: Mapping[str, int], start: int
    ) -> NDArray[np.uint64]:
        words = np.tile(np.array([NOT_CHOSEN, 0, *self._words[entry]], np.uint64), (launches, 1))
        for column, argument in enumerate(self.plan.calls[entry].arguments, 2):
            if stride := strides.get(argument.role):
                words[:, column] += stride * np.arange(start, start + launches, dtype=np.uint64)
        return words

    def _launch(self, entry: int, words: NDArray[np.uint64], careful: int) -> Outcome:
        plan, reporter = self.plan, self.reporters[entry]
        outcome = self.machine.launch(Launches(entry, plan.geometry, words, plan.timeout, careful))
        self.last_events = outcome.events
        for kind, event in outcome.events.items():
            self.seen[entry].setdefault(kind, event)
            if kind not in self._warnings and (warning := reporter.warning(event)):
                self._warnings[kind] = warning
        if outcome.outputs is None:
            self.close()
            raise self._blamed(reporter.fault(list(outcome.events.values())[-1], plan.timeout))
        return outcome

    def _blamed(self, error: KernelFaultError) -> KernelFaultError:
        """A failed allocation, even an earlier one, explains a null pointer or a missing result."""
        for reporter, seen in zip(self.reporters, self.seen, strict=True):
            if "heap-full" in seen and error.kind in ("null", "unwritten", "nothing-written"):
                self._warnings.pop("heap-full", None)
                return reporter.heap_exhausted(seen["heap-full"], error)
        return error

    def _split(self, outcome: Outcome) -> dict[str, Array]:
        assert outcome.outputs is not None
        outputs, start = {}, 0
        for role, type, shape in self._outputs:
            dtype = type.dtype
            end = start + math.prod(shape) * dtype.itemsize
            values = np.ascontiguousarray(outcome.outputs[:, start:end]).view(dtype)
            blank = int.from_bytes(bytes([UNWRITTEN]) * dtype.itemsize, "little")
            unwritten = values.view(f"u{dtype.itemsize}") == blank
            # As a float16 the blank is -0.022, which a kernel may well have written.
            is_plausible = dtype == np.float16 and (role == "log_probs" or self.plan.continuous)
            if not is_plausible and unwritten.any():
                given = self._inputs.get("probs", self._inputs.get("logits"))
                raise self._blamed(self.reporters[0].unwritten(role, unwritten, given))
            outputs[role], start = type.decode(values).reshape(-1, *shape), end
        return outputs

    def _require_order(self, entry: int, outcome: Outcome) -> None:
        if race := outcome.events.get("race"):
            raise self.reporters[entry].race(race)

    def _require_unchanged(self, outcome: Outcome) -> None:
        """Compares up to rounding: rescaling a row that already sums to 1 is harmless."""
        types = {argument.role: argument.type for argument in self.plan.calls[0].arguments}
        for role, given in self._inputs.items():
            content, type = self.machine.download(self._arrays[role][0]), types[role]
            now = type.decode(np.frombuffer(content, type.dtype)).reshape(given.shape)
            if now.tobytes() == given.tobytes():
                continue
            rounding = 2e-2 if type.dtype_name == "bfloat16" else 2e-3
            if not np.allclose(now, given, rounding, 0, equal_nan=True):
                raise self.reporters[0].changed_input(role, outcome.events.get("writes-input", {}))

    def _bind(self, call: KernelCall, setting: str) -> list[int]:
        plan = self.plan
        return [
            self._array(argument, setting)
            if argument.role in ARRAYS
            else argument.word(plan.shape, plan.seed, setting)
            for argument in call.arguments
        ]

    def _array(self, argument: Argument, setting: str) -> int:
        role, key, type = argument.role, argument.key, argument.type
        element = type.pointee_bytes if role == "state" else type.number_bytes
        if role == "actions" and element == 1 and self.plan.shape.k > _MOST_BYTE_ACTIONS:
            problem = f"a {type} is audited for at most {_MOST_BYTE_ACTIONS} actions."
            raise SettingError(setting, problem)
        if key not in self._arrays:
            shape = self._shape_of(role)
            size = math.prod(shape) * element
            if size > MAX_ARRAY_BYTES:
                limit = f"the limit is {MAX_ARRAY_BYTES:,}"
                problem = f"'{argument.name}' would take {size:,} bytes; {limit}."
                raise SettingError(setting, problem)
            address = self.machine.allocate(key, ARRAYS[role], size, element)
            self._arrays[key] = address, element
            if ARRAYS[role] == "output":
                self._outputs.append((role, type, shape))
            if role == "state" and type.kind in "iu" and len(self.plan.calls) == 1:
                # With no set-up kernel, the host would have seeded them.
                bits = np.random.default_rng([self.plan.seed, len(self._arrays)]).bytes(size)
                self.machine.upload(address, np.frombuffer(bits, np.uint8))
        address, allocated = self._arrays[key]
        if allocated != element:
            raise SettingError(
                setting,
                f"the kernels disagree on the type of {role}: an element of '{argument.name}' has "
                f"{element} bytes, and one of the sampling kernel's has {allocated}.",
            )
        return address

    def _shape_of(self, role: str) -> tuple[int, ...]:
        plan = self.plan
        if role == "state":
            # A set-up kernel that is told no size can only seed every thread that is launched.
            roles = {argument.role for argument in plan.calls[-1].arguments}
            blind = len(plan.calls) > 1 and not roles & {"threads", "envs", "agents"}
            if blind or not plan.geometry.working_threads:
                return (max(plan.geometry.threads, plan.shape.threads),)
        one_each = role in ("state", "log_probs") or (role == "actions" and not plan.continuous)
        return tuple(plan.shape[:2] if one_each else plan.shape)
