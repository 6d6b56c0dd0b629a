"""Finds the reset, step and observe functions in a source, and generates the kernels around them.

The CPU runs a whole step in one launch. A GPU gives each agent a thread, so there each function
over agents is a launch of its own, and sees all that the earlier ones wrote.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from workbench.core.errors import InputError, suggest
from workbench.cuda.signature import C_TYPES, Array, Kernel, Scalar
from workbench.formats.text import read_text

STAGES = ("reset", "step", "observe")
MAX_SOURCE_BYTES = 1_000_000

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_FUNCTION = re.compile(rf"\bvoid\s+(({'|'.join(STAGES)})(?:_\w+)?)\s*\(([^(){{}};]*)\)\s*\{{")
# What these declare is there already, and the GPU's or the CPU's compiler cannot find them.
_NEEDLESS = re.compile(r'#[ \t]*include[ \t]*[<"](math\.h|cuda\.h|cuda_runtime\.h)[>"]')
_PARAMETER = re.compile(r"(.*?)\b(\w+)\s*(\[\w*\])?", re.DOTALL)
ARRAY_PREFIX = "its_"  # so that no array hides a function
NUM_ENVS, CHOICE = "wb_num_envs", "wb_choice"
_MOST_UNROLLED, _SMALL_ENV = 8, 300  # calls and numbers; beyond, unrolling only slows the build
_TILE_WORK = 10_000
_DECLARED = C_TYPES | {torch.bool: "bool", torch.int64: "long long"}
_SPELLINGS = {"i64": "long long"}


class Parameter(NamedTuple):
    name: str
    type: str
    """Without qualifiers, stars or a namespace."""
    is_pointer: bool


class Function(NamedTuple):
    name: str
    stage: str
    parameters: tuple[Parameter, ...]
    path: Path
    line: int

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.line}"


class Source(NamedTuple):
    path: Path
    text: str
    functions: tuple[Function, ...]


def read_source(path: Path) -> Source:
    if "{" in str(path) and "void" in str(path):
        raise InputError('`source` names a file, as in source = "my_env.cu". Put the code there.')
    text = read_text(path, MAX_SOURCE_BYTES)
    code = _COMMENT.sub(lambda comment: re.sub(r"[^\n]", " ", comment[0]), text)
    functions = []
    for found in _FUNCTION.finditer(code):
        line = code.count("\n", 0, found.start(1)) + 1
        place = f"{path}, line {line}"
        if "__global__" in re.split(r"[;{}]", code[: found.start()])[-1]:
            raise InputError(
                f"{place}: write `__device__ void {found[1]}`, not __global__. The workbench "
                "makes the kernel, and calls the function for each environment."
            )
        listed = [part.strip() for part in found[3].split(",") if part.strip() not in ("", "void")]
        parameters = tuple(_parameter(part, place) for part in listed)
        functions.append(Function(found[1], found[2], parameters, path, line))
    for stage in STAGES:
        if all(function.stage != stage for function in functions):
            raise InputError(
                f"{path} has no function `__device__ void {stage}(...)`, nor one whose name "
                f"starts with {stage}_. An environment needs {', '.join(STAGES)}."
            )
    for include in _NEEDLESS.finditer(code):
        text = text[: include.start()] + re.sub(r"[^\n]", " ", include[0]) + text[include.end() :]
    return Source(path, text, tuple(functions))


def _parameter(text: str, place: str) -> Parameter:
    found = _PARAMETER.fullmatch(text)
    if not found or not found[1].strip():
        raise InputError(f"{place}: the parameter `{text}` needs a type and a name.")
    bare = re.sub(r"\b(const|__restrict__|__restrict)\b|wb::|[*&]", " ", found[1])
    kind, is_pointer = " ".join(bare.split()), "*" in found[1] or bool(found[3])
    if kind == "Random" and (is_pointer or "&" not in found[1] or "const" in found[1]):
        raise InputError(f"{place}: `{text}` must be declared as `wb::Random& {found[2]}`.")
    return Parameter(found[2], kind, is_pointer)


class Layout(NamedTuple):
    """The type and shape of one environment's part of an array, or of a table that all share."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    shared: bool = False


class Phase(NamedTuple):
    """A piece of a step or a reset, which sees all that the earlier pieces wrote."""

    calls: int
    """For each environment."""
    code: str
    when_ended: bool = False
    function: Function | None = None


@dataclass(frozen=True)
class Program:
    """An environment's source and arrays, from which its kernels are generated."""

    source: Source
    constants: Mapping[str, bool | int | float]
    arrays: Mapping[str, Layout]
    """The user's, the results, and `time`, `wb_tick` and `wb_seed`."""
    agents: Mapping[str, int]
    """How many calls each index parameter stands for."""
    max_steps: int | None

    def kernels(self, stepping: bool, spread: bool) -> list[tuple[Kernel, int]]:
        """Returns each kernel with its items per environment. With `spread`, agents are items."""
        phases = self.phases(stepping)
        if not spread:
            return [(self._kernel(phases, 1, by_phase=stepping), 1)]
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
                stream = f"{2 * number + final}, wb_env * {calls} + wb_call"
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
        offset = "" if layout.shared else f" + wb_env * {math.prod(layout.shape)}"
        return f"{ARRAY_PREFIX}{name}{offset}"

    def _kernel(self, phases: list[Phase], items: int, by_phase: bool = False) -> Kernel:
        own = sum(math.prod(layout.shape) for layout in self.arrays.values() if not layout.shared)
        lines, small = [], own <= _SMALL_ENV
        for phase in phases:
            guard = f"if ({_own('wb_ended')}) " * phase.when_ended
            each = f"for (int wb_call = 0; wb_call < {phase.calls}; ++wb_call) " * (items == 1)
            # Four or eight calls may fill one vector, unless they are unrolled first.
            how = "WB_UNROLL " if phase.calls % 4 else "WB_VECTOR "
            unroll = how * (items == 1 < phase.calls <= _MOST_UNROLLED and small)
            lines.append(f"    {guard}{{ {unroll}{each}{{ {phase.code} }} }}")
        body = "\n".join(lines)
        if "wb_call" in body and items > 1:
            body = f"    const int wb_call = int(wb_item % {items});\n{body}"
        arrays = [
            Array(
                ARRAY_PREFIX + name,
                layout.dtype,
                layout.shape if layout.shared else (NUM_ENVS, *layout.shape),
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
    const wb::Index wb_env = wb_item / {items};
{body}
}}
{_phase_by_phase(phases, lines, declared) if small and by_phase else ""}"""
        arguments: tuple[Scalar | Array, ...] = (Scalar(NUM_ENVS, torch.int64), *arrays)
        work = own // items + 1
        tile = (("WB_TILE_ITEMS", min(128, _TILE_WORK // work + 1)),)
        return Kernel(
            self.source.path, "wb_environment", arguments, tile, text=text, work_per_item=work
        )


def _phase_by_phase(phases: list[Phase], lines: list[str], declared: str) -> str:
    """A CPU's way through a tile of small environments: a loop for each phase, as a GPU's launches.

    Each loop then has few enough pointers to keep in registers, and some vectorise.
    """
    loops: list[str] = []
    for number, line in enumerate(lines):
        if number and phases[number].when_ended and phases[number - 1].when_ended:
            loops[-1] += f"\n{line}"
        else:
            loops.append(line)
    each = "for (wb::Index wb_env = wb_first; wb_env < wb_first + wb_size; ++wb_env)"
    body = "".join(f"    {each} {{\n{loop}\n    }}\n" for loop in loops)
    return f"""#define WB_SHORTCUT wb_phase_by_phase
WB_TILE bool wb_phase_by_phase(wb::Index wb_first, int wb_size, wb::Generator, wb::Index,
        {declared.replace("* ", "* __restrict__ ")}) {{
{body}    return true;
}}
"""


def _own(name: str) -> str:
    return f"{ARRAY_PREFIX}{name}[wb_env]"


def _constant(name: str, value: bool | int | float) -> str:
    if isinstance(value, float):
        return f"[[maybe_unused]] constexpr float {name} = {value.hex()}f;\n"
    kind = "bool" if isinstance(value, bool) else "int" if abs(value) < 2**31 else "long long"
    return f"[[maybe_unused]] constexpr {kind} {name} = {int(value)};\n"
