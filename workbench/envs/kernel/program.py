"""Generates the kernels that call an environment's functions, with resets and clocks around them.

The CPU runs a whole step of a copy in one call. A GPU gives each agent a thread, so there each
function over agents is a launch of its own, and sees all that the earlier ones wrote.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from workbench.core.errors import InputError, suggest
from workbench.cuda.signature import C_TYPES, Array, Kernel, Scalar
from workbench.envs.kernel.source import Function, Parameter, Source

ARRAY_PREFIX = "its_"  # so that no array hides a function
COPIES, CHOICE = "wb_copies", "wb_choice"
_MOST_UNROLLED, _SMALL_COPY = 8, 300  # calls and numbers; beyond, unrolling only slows the build
_TILE_WORK = 10_000
_DECLARED = C_TYPES | {torch.bool: "bool", torch.int64: "long long"}
_SPELLINGS = {"i64": "long long"}


class Layout(NamedTuple):
    """Of one copy's part of an array, or of a whole table that all copies share."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    shared: bool = False


class Phase(NamedTuple):
    calls: int
    """For each copy."""
    code: str
    when_ended: bool = False
    function: Function | None = None


@dataclass(frozen=True)
class Program:
    source: Source
    constants: Mapping[str, bool | int | float]
    arrays: Mapping[str, Layout]
    """The user's, the results, and `time`, `wb_tick` and `wb_seed`."""
    agents: Mapping[str, int]
    """How many calls each index parameter stands for."""
    max_steps: int | None

    def kernels(self, stepping: bool, spread: bool) -> list[tuple[Kernel, int]]:
        """Each with its items per copy. With `spread`, agents are items too."""
        phases = self.phases(stepping)
        if not spread:
            return [(self._kernel(phases, 1), 1)]
        groups: list[list[Phase]] = []
        for phase in phases:
            if not (groups and phase.calls == groups[-1][0].calls == 1):
                groups.append([])
            groups[-1].append(phase)
        return [(self._kernel(group, group[0].calls), group[0].calls) for group in groups]

    def phases(self, stepping: bool) -> list[Phase]:
        return self._step() if stepping else self._reset()

    def choosing(self, phases: list[Phase]) -> Kernel:
        """Runs only phase `CHOICE[0]`, and of it the calls with `call & CHOICE[1] == CHOICE[2]`."""
        choice = ARRAY_PREFIX + CHOICE
        chosen = f"(wb_call & {choice}[1]) == {choice}[2]"
        guarded = [
            phase._replace(code=f"if ({choice}[0] == {number} && {chosen}) {{ {phase.code} }}")
            for number, phase in enumerate(phases)
        ]
        arrays = {**self.arrays, CHOICE: Layout(torch.int32, (3,), shared=True)}
        return replace(self, arrays=arrays)._kernel(guarded, 1)

    def _reset(self) -> list[Phase]:
        begin = Phase(1, f"{_own('time')} = 0; ++{_own('wb_tick')};")
        return [begin, *self._stage("reset"), *self._stage("observe")]

    def _step(self) -> list[Phase]:
        time, ended = _own("time"), _own("wb_ended")
        begin = f"++{time}; ++{_own('wb_tick')}; {_own('terminated')} = 0;"
        for name, layout in self.arrays.items():
            if name.rpartition("_")[2] == "reward" and self._is_result(name):
                size = math.prod(layout.shape)
                begin += f" for (int k = 0; k < {size}; ++k) ({self._pointer(name)})[k] = 0.f;"
        timed_out = f"{time} >= {self.max_steps}" if self.max_steps else "0"
        end = f"{ended} = {_own('terminated')} | ({_own('wb_truncated')} = {timed_out});"
        restart = [*self._stage("observe", final=True), Phase(1, f"{time} = 0;")]
        return [
            Phase(1, begin),
            *self._stage("step"),
            Phase(1, end),
            *(phase._replace(when_ended=True) for phase in (*restart, *self._stage("reset"))),
            *self._stage("observe"),
        ]

    def _is_result(self, name: str) -> bool:
        return f"wb_final_{name.removesuffix('reward')}obs" in self.arrays

    def _stage(self, stage: str, final: bool = False) -> list[Phase]:
        phases = []
        for number, function in enumerate(self.source.functions):
            if function.stage != stage:
                continue
            indices = [p.name for p in function.parameters if self._is_index(p)]
            if len(indices) > 1:
                raise InputError(f"{function.place}: {function.name} may take only one index.")
            calls = self.agents[indices[0]] if indices else 1
            arguments = ", ".join(self._argument(function, p, final) for p in function.parameters)
            code = f"{function.name}({arguments});"
            if any(parameter.type == "Random" for parameter in function.parameters):
                stream = f"{2 * number + final}, wb_copy * {calls} + wb_call"
                keys = f"*{ARRAY_PREFIX}wb_seed, {_own('wb_tick')}"
                code = f"wb::Random wb_random({keys}, {stream}); {code}"
            phases.append(Phase(calls, code, function=function))
        return phases

    def _is_index(self, parameter: Parameter) -> bool:
        return parameter.name in self.agents and not parameter.is_pointer

    def _argument(self, function: Function, parameter: Parameter, final: bool) -> str:
        name = parameter.name
        if parameter.type == "Random":
            return "wb_random"
        if self._is_index(parameter):
            return "wb_call"
        if name == "time" and not parameter.is_pointer:
            return _own("time")
        known = [key for key in self.arrays if not key.startswith("wb_") and key != "time"]
        problem = f"{function.place}: the parameter `{name}` of {function.name}"
        if name in self.constants:
            raise InputError(f"{problem} is a constant. Use it without listing it.")
        if name not in known:
            hint = suggest(
                name, [*known, *(a for a in self.agents if not a.endswith("_index")), "time"]
            )
            raise InputError(f"{problem} is not in the state, the constants or the results. {hint}")
        wanted = _DECLARED[self.arrays[name].dtype]
        if not parameter.is_pointer or _SPELLINGS.get(parameter.type, parameter.type) != wanted:
            raise InputError(f"{problem} must be declared as `{wanted}* {name}`.")
        stored = f"wb_final_{name}" if final and f"wb_final_{name}" in self.arrays else name
        cast = f"({'const ' * self.arrays[name].shared}bool*)" * (wanted == "bool")
        return f"{cast}({self._pointer(stored)})"

    def _pointer(self, name: str) -> str:
        layout = self.arrays[name]
        offset = "" if layout.shared else f" + wb_copy * {math.prod(layout.shape)}"
        return f"{ARRAY_PREFIX}{name}{offset}"

    def _kernel(self, phases: list[Phase], items: int) -> Kernel:
        own = sum(math.prod(layout.shape) for layout in self.arrays.values() if not layout.shared)
        lines, small = [], own <= _SMALL_COPY
        for phase in phases:
            guard = f"if ({_own('wb_ended')}) " * phase.when_ended
            each = f"for (int wb_call = 0; wb_call < {phase.calls}; ++wb_call) " * (items == 1)
            unroll = "WB_UNROLL " * (items == 1 < phase.calls <= _MOST_UNROLLED and small)
            lines.append(f"    {guard}{{ {unroll}{each}{{ {phase.code} }} }}")
        body = "\n".join(lines)
        if "wb_call" in body and items > 1:
            body = f"    const int wb_call = int(wb_item % {items});\n{body}"
        arrays = [
            Array(
                ARRAY_PREFIX + name,
                layout.dtype,
                layout.shape if layout.shared else (COPIES, *layout.shape),
                writes=not layout.shared,
            )
            for name, layout in self.arrays.items()
        ]
        declared = ", ".join(
            f"{'const ' * (not a.writes)}{C_TYPES[a.dtype]}* {a.name}" for a in arrays
        )
        constants = "".join(_constant(*pair) for pair in self.constants.items())
        file_name = self.source.path.name.replace("\\", "").replace('"', "")
        text = f"""#include "environment.cuh"
{constants}#line 1 "{file_name}"
{self.source.text}
#line 1 "generated step"
WB_INLINE void wb_environment(wb::Index wb_item, wb::Index, {declared}) {{
    const wb::Index wb_copy = wb_item / {items};
{body}
}}
"""
        arguments: tuple[Scalar | Array, ...] = (Scalar(COPIES, torch.int64), *arrays)
        work = own // items + 1
        tile = (("WB_TILE_ITEMS", min(128, _TILE_WORK // work + 1)),)
        return Kernel(
            self.source.path, "wb_environment", arguments, tile, text=text, work_per_item=work
        )


def _own(name: str) -> str:
    return f"{ARRAY_PREFIX}{name}[wb_copy]"


def _constant(name: str, value: bool | int | float) -> str:
    if isinstance(value, float):
        return f"[[maybe_unused]] constexpr float {name} = {value.hex()}f;\n"
    kind = "bool" if isinstance(value, bool) else "int" if abs(value) < 2**31 else "long long"
    return f"[[maybe_unused]] constexpr {kind} {name} = {int(value)};\n"
