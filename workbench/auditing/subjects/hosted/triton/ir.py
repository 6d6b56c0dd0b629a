"""Reads the text of TTIR, Triton's intermediate representation, which has an operation a line."""

import graphlib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from workbench.core.findings import Where

_STRING = r'"(?:[^"\\]|\\.)*"'
_VALUE = r"%[\w.$-]+(?:#\d+)?"
_LOCATION = re.compile(r" loc\((?:[^()]|\([^()]*\))*\)")
_ATTRIBUTES = re.compile(r"\{[^{}]*\}")
_TYPE = re.compile(r"(?:tensor<((?:\d+x)*))?(!tt\.ptr<)?(i\d+|bf16|f\d+\w*)")
_START = re.compile(r'\s*(?:(%.*?) = )?"?([\w.]+)"?(.*)')
_HAVE_EFFECTS = ("scf.", "tt.call", "tt.atomic", "tt.elementwise_inline_asm")


class UnsupportedError(Exception):
    """The kernel needs something that is not emulated. The message is its name."""


class Type(NamedTuple):
    """The type of a block, or of a scalar, whose shape is empty."""

    shape: tuple[int, ...]
    element: str
    """Such as `f32` or `i1`; for pointers, what they point to."""
    is_pointer: bool


@dataclass(eq=False)
class Operation:
    """One line of the IR, with the regions that it opens."""

    name: str
    results: list[str]
    operands: list[str]
    text: str
    """All that follows the name."""
    types: list[Type]
    """As printed. The first is mostly an operand's, and the last the result's."""
    where: Where = field(default_factory=Where)
    regions: list["Region"] = field(default_factory=list)
    last_uses: list[str] = field(default_factory=list)
    """The values that nothing after it needs."""

    @cached_property
    def keyword(self) -> str:
        """The first word after the name: a predicate, an axis, or a constant's value."""
        return re.split("[ ,]", self.text.strip())[0]

    @cached_property
    def symbol(self) -> str:
        """The function that it calls or defines."""
        return str(re.findall(rf"@({_STRING}|[\w.$-]+)", self.text)[0].strip('"'))

    @cached_property
    def string(self) -> str:
        """Its last string, such as an assertion's message."""
        return _unescape(re.findall(_STRING, self.text)[-1])

    @cached_property
    def numbers(self) -> dict[str, list[int]]:
        """The attributes that are a whole number, or a list of them."""
        found = re.findall(r"(\w+) = (?:array<i\d+: ([\d, ]+)>|(-?\d+) :)", self.text)
        return {name: [int(n) for n in (many or one).split(",")] for name, many, one in found}

    @cached_property
    def targets(self) -> list[tuple[str, list[str]]]:
        """The blocks that it may branch to, each with the values that it passes."""
        found = re.findall(r"(\^\w+)(\([^)]*\))?", self.text) if self.name[:3] == "cf." else []
        return [(label, re.findall(_VALUE, values)) for label, values in found]

    def walk(self) -> Iterator["Operation"]:
        yield self
        for region in self.regions:
            for block in region.values():
                for operation in block.operations:
                    yield from operation.walk()


@dataclass
class Block:
    """Operations that run in order. The last returns, yields or branches."""

    parameters: list[str]
    operations: list[Operation] = field(default_factory=list)


Region = dict[str, Block]
"""Blocks by their labels. The entry is first, and each comes after all that lead to it."""


@dataclass
class Function:
    """A kernel or a helper, for one set of types and constants."""

    name: str
    """As in the source."""
    definition: Operation

    @property
    def where(self) -> Where:
        return self.definition.where

    @cached_property
    def is_generator(self) -> bool:
        """Whether it is one of Triton's own functions for random numbers."""
        return (self.where.file or "").endswith("triton/language/random.py")


@dataclass
class Module:
    """A kernel and all the functions that it calls, by their symbols."""

    functions: dict[str, Function]

    @cached_property
    def kernel(self) -> Function:
        return next(f for f in self.functions.values() if f.definition.keyword == "public")

    @cached_property
    def widest(self) -> int:
        """The number of elements in the largest block."""
        return max((math.prod(t.shape) for op in self._all() for t in op.types), default=1)

    @cached_property
    def signals(self) -> bool:
        """Whether programs could put their work in order, by reading what others set."""
        used = {name for op in self._all() for name in op.operands}
        return any(_signals(op) and op.results[0] in used for op in self._all())

    @cached_property
    def waits(self) -> bool:
        """Whether a program could loop until another has acted."""
        loops = [op for op in self._all() if op.name == "scf.while"]
        return self.signals and any(_signals(op) for loop in loops for op in self._reached(loop))

    def _all(self) -> Iterator[Operation]:
        return (op for function in self.functions.values() for op in function.definition.walk())

    def _reached(self, start: Operation) -> Iterator[Operation]:
        for operation in start.walk():
            yield operation
            if operation.name == "tt.call":
                yield from self._reached(self.functions[operation.symbol].definition)


def read_module(text: str) -> Module:
    places = _read_places(text)
    top: list[Operation] = []
    opened: list[Operation] = []
    for line in text.splitlines():
        bare = _LOCATION.sub("", re.sub(_STRING, '""', line)).partition("//")[0].strip()
        if not bare or bare.startswith(("#", "module")) or (bare == "}" and not opened):
            continue
        if bare.startswith("^"):
            label, region = re.split("[(:]", bare)[0], opened[-1].regions[-1]
            region[label] = Block(re.findall(_VALUE, bare))
            if label == "^bb0":
                del region["entry"]
            continue
        if bare.startswith("}"):
            operation = opened[-1] if bare.endswith("{") else opened.pop()
            operation.types += _read_types(bare)
        else:
            operation = _read_operation(line, bare)
            blocks = [*opened[-1].regions[-1].values()] if opened else [Block([], top)]
            blocks[-1].operations.append(operation)
            opened += [operation] * bare.endswith("{")
        if bare.endswith("{"):
            operation.regions.append({"entry": Block(_take_parameters(operation, bare))})
        elif place := re.search(r"loc\((#loc\d*)\)$", line):
            operation.where = places.get(place[1], Where())
    for definition in top:
        _prune(definition.regions[0])
    return Module({op.symbol: Function(_source_name(op), op) for op in top})


def _read_operation(line: str, bare: str) -> Operation:
    results, name, text = _START.findall(line)[0]
    names = []
    for value, count in re.findall(rf"({_VALUE})(?::(\d+))?", results):
        names += [f"{value}#{n}" for n in range(int(count))] if count else [value]
    rest = bare.removeprefix(f"{results} = ")
    types = _read_types(rest.replace(":", " : ", 1) if name == "tt.func" else rest)
    return Operation(name, names, re.findall(_VALUE, rest), text, types)


def _read_types(bare: str) -> list[Type]:
    printed = re.sub(_VALUE, "", _ATTRIBUTES.sub("", bare).partition(" : ")[2])
    return [
        Type(tuple(int(n) for n in sizes.split("x")[:-1]), element, bool(pointer))
        for sizes, pointer, element in _TYPE.findall(printed)
    ]


def _take_parameters(operation: Operation, bare: str) -> list[str]:
    """Moves the names that a function's or a loop's own line declares out of its operands."""
    if operation.regions:
        return []
    declared = re.findall(rf"({_VALUE})(?: =|:)", bare)
    parameters = [name for name in operation.operands if name in declared]
    operation.operands = [name for name in operation.operands if name not in declared]
    return parameters


def _prune(region: Region) -> set[str]:
    """Orders the blocks, and drops what has no effect. Returns the values used from outside."""
    sources: dict[str, set[str]] = {next(iter(region)): set()}
    for label in (reached := list(sources)):
        for last in region[label].operations[-1:]:
            for target, _ in last.targets:
                reached += [target] * (target not in sources)
                sources.setdefault(target, set()).add(label)
    ordered = {label: region[label] for label in graphlib.TopologicalSorter(sources).static_order()}
    region.clear()
    region.update(ordered)
    own = {name for block in region.values() for op in block.operations for name in op.results}
    needed: set[str] = set()
    for block in reversed(region.values()):
        kept = []
        for op in reversed(block.operations):
            has_effect = not op.results or op.name.startswith(_HAVE_EFFECTS)
            if not has_effect and needed.isdisjoint(op.results):
                continue
            uses = set(op.operands).union(*map(_prune, op.regions))
            op.last_uses = [name for name in uses - needed if name in own]
            needed |= uses
            kept.append(op)
        block.operations = kept[::-1]
    return needed - own - {name for block in region.values() for name in block.parameters}


def _read_places(text: str) -> dict[str, Where]:
    """Reads the table of locations, in which one may only give a name to an earlier one."""
    table = dict(re.findall(r"(?m)^(#loc\d*) = loc\((.*)\)$", text))

    def place(entry: str) -> Where:
        if found := re.fullmatch(rf"({_STRING}):(\d+):.*", entry):
            return Where(_unescape(found[1]), int(found[2]))
        other = re.search(r"\((#loc\d*)", entry)
        return place(table[other[1]]) if other else Where()

    return {name: place(entry) for name, entry in table.items()}


def _unescape(quoted: str) -> str:
    def byte(found: re.Match[bytes]) -> bytes:
        return bytes.fromhex(found[1].decode()) if found[1] else found[2]

    return re.sub(rb"\\(?:([0-9A-F]{2})|(.))", byte, quoted[1:-1].encode()).decode(errors="replace")


def _source_name(definition: Operation) -> str:
    is_kernel = definition.keyword == "public"
    return definition.symbol if is_kernel else definition.symbol.split("__")[0].split(".")[-1]


def _signals(operation: Operation) -> bool:
    return operation.name.startswith("tt.atomic") or "isVolatile = true" in operation.text
