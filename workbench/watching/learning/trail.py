"""Follows the user's own statements, and keeps the numbers that each one read and wrote.

The tape has only torch's latest operations, and a value may go wrong long before, or in NumPy. So
once a fault has been found, the script is stepped through until it makes that fault again.
Variables' names only tell where to look for values; nothing is concluded from them.
"""

import ast
import linecache
import sys
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import groupby
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch

from workbench.core.frames import FRAME_KINDS, FrameKind
from workbench.watching.backends.environments import hooks
from workbench.watching.backends.torch import private
from workbench.watching.backends.torch.tape import Entry
from workbench.watching.backends.torch.tensors import capturing, dense, unobserved
from workbench.watching.findings import Findings
from workbench.watching.instances import attributes_of
from workbench.watching.sites import Line, Site, stands_for

MOST_STATEMENTS = 400_000
KEPT_STATEMENTS, KEPT_BYTES = 100_000, 128_000_000
_COPIED_WHEN_READ, _COPIED_WHEN_WRITTEN = 2048, 1_000_000
_LONGEST_TUPLE = 8
_SEQUENCES = (list, tuple, deque)
_NUMBERS = (bool, int, float, np.generic)


@dataclass(slots=True)
class Statement:
    """One execution of a statement. Arrays go by their identity, and numbers by their variable."""

    site: Site
    reads: dict[Any, Any] = field(default_factory=dict)
    writes: dict[Any, Any] = field(default_factory=dict)
    stores: bool = False
    """Whether it may put values away: as to an element, in a dictionary, or by a bare call."""
    hands_over: bool = False
    """Whether it is such a call or dictionary, which may take a whole transition."""
    slot: Any = None
    """The first index of the element that it assigns to, if that is a whole number."""
    loops: bool = False
    """Whether it is the head of a `for` loop."""
    depth: int = 0
    """How many of the user's frames are above it."""
    size: int = 0


class _Source(NamedTuple):
    line: int
    loads: Sequence[ast.expr]
    targets: Sequence[ast.expr]
    receiver: ast.expr | None
    """Whose method a bare call calls, as the list in `returns.append(total)`."""
    at_front: bool
    """Whether that method puts its argument first."""
    stores: bool
    hands_over: bool
    loops: bool


class Trail:
    """A Python tracer. It gives way to a debugger or to coverage, since a thread has only one."""

    def __init__(self, findings: Findings) -> None:
        self.guard = findings.guard("following the script's statements")
        self.statements: deque[Statement] = deque()
        self.marks: deque[tuple[int, Any]] = deque(maxlen=1024)
        """The latest environment steps, each with the count of statements before it."""
        self.count = self._bytes = 0
        self.is_on = False

    def start(self) -> None:
        if self.is_on or sys.gettrace() is not None or self.count >= MOST_STATEMENTS:
            return
        self.is_on = True
        _sources.cache_clear()  # A file may have changed since an earlier watch in this process.
        frame: FrameType | None = sys._getframe(1)
        own = []
        while frame is not None:
            if FRAME_KINDS[frame.f_code.co_filename] is FrameKind.USER:
                own.append(frame)
            frame = frame.f_back
        for depth, each in enumerate(reversed(own)):
            each.f_trace = _Follower(self, depth)
        sys.settrace(self._call)

    def stop(self) -> None:
        if sys.gettrace() == self._call:
            sys.settrace(None)
        self.is_on, self._bytes = False, 0
        self.statements.clear()
        self.marks.clear()

    def _call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not self.is_on or FRAME_KINDS[frame.f_code.co_filename] is not FrameKind.USER:
            return None
        if id(frame.f_code) in stands_for:
            return None
        caller = frame.f_back
        while caller is not None and not isinstance(caller.f_trace, _Follower):
            if FRAME_KINDS[caller.f_code.co_filename] is FrameKind.USER or _is_hook(caller):
                return None  # inside an environment
            caller = caller.f_back
        # A comprehension is part of its statement.
        if caller is None or frame.f_code.co_name.startswith("<"):
            return None
        return _Follower(self, caller.f_trace.depth + 1)  # type: ignore[union-attr]

    def add_operations(self, entries: list[Entry]) -> None:
        """Adds a statement for each run of operations on one line."""
        lines_that_read = defaultdict(set)
        for entry in entries:
            for read in entry.inputs:
                lines_that_read[id(read)].add(entry.site.key)
        for line, group in groupby(entries, lambda entry: entry.site.key):
            run, statement = list(group), Statement(Site(*line), depth=1)
            made = {id(output): output for entry in run for output in entry.outputs}
            changed = {id(t) for entry in run if entry.op.writes for t in entry.outputs}
            for entry in run:
                statement.stores |= entry.op.moves
                for read in (t for t in entry.inputs if id(t) not in made):
                    _keep(statement, statement.reads, id(read), read, _COPIED_WHEN_READ)
            for identity, output in made.items():
                # A variable would not hold what only its own line uses.
                if identity in changed or lines_that_read[identity] != {line}:
                    _keep(statement, statement.writes, identity, output, _COPIED_WHEN_WRITTEN)
            if self.is_on:
                self.add(statement)

    def take_back(self) -> None:
        self._bytes -= self.statements.pop().size
        self.count -= 1

    def add(self, statement: Statement) -> None:
        self.statements.append(statement)
        self.count += 1
        self._bytes += statement.size
        while len(self.statements) > KEPT_STATEMENTS or self._bytes > KEPT_BYTES:
            self._bytes -= self.statements.popleft().size
        if self.count >= MOST_STATEMENTS:
            self.stop()


def _is_hook(frame: FrameType) -> bool:
    return frame.f_globals is vars(hooks)


class _Follower:
    """Follows one frame. A statement's reads are noted as it starts, and its writes as it ends, in
    a record of their own: what it calls comes between the two.
    """

    def __init__(self, trail: Trail, depth: int) -> None:
        self._trail, self.depth = trail, depth
        self._source: _Source | None = None
        self._statement, self._count, self._line = Statement(Site()), 0, 0

    def __call__(self, frame: FrameType, event: str, result: Any) -> Any:
        trail = self._trail
        if not trail.is_on:
            frame.f_trace = None
            return None
        with trail.guard:
            source = _sources(frame.f_code.co_filename).get(frame.f_lineno)
            is_same = source is self._source and event == "line" and frame.f_lineno != self._line
            self._line = frame.f_lineno
            if not (is_same or event == "exception" or capturing() or private.in_functorch()):
                with unobserved():
                    self._end(frame, result if event == "return" else None)
                    self._begin(frame, source if event == "line" else None)
        return self

    def _begin(self, frame: FrameType, source: _Source | None) -> None:
        self._source = source
        if source is not None:
            site = Site(Line(frame.f_code.co_filename, source.line))
            statement = Statement(site, stores=source.stores, loops=source.loops, depth=self.depth)
            statement.hands_over = source.hands_over
            scope = frame.f_locals, frame.f_globals
            for node in source.loads:
                _note(statement, statement.reads, node, scope, _COPIED_WHEN_READ)
            self._trail.add(statement)
            self._statement, self._count = statement, self._trail.count

    def _end(self, frame: FrameType, result: Any) -> None:
        source, statement = self._source, self._statement
        if source is None or not (source.targets or source.receiver or result is not None):
            return
        marks = self._trail.marks
        if self._trail.count != self._count or (marks and marks[-1][0] == self._count):
            statement = replace(statement, writes={}, hands_over=False, size=0)
            statement.stores &= bool(source.targets)
        elif self._trail.statements:
            self._trail.take_back()
        scope = frame.f_locals, frame.f_globals
        for node in source.targets:
            _note(statement, statement.writes, node, scope, _COPIED_WHEN_WRITTEN)
            if isinstance(node, ast.Subscript):
                index = node.slice.elts[0] if isinstance(node.slice, ast.Tuple) else node.slice
                slot = _value_of(index, scope)
                statement.slot = slot if isinstance(slot, int | np.integer) else None
        held = source.receiver and _value_of(source.receiver, scope)
        if isinstance(held, list | deque) and held:
            added = held[0] if source.at_front else held[-1]
            _keep(statement, statement.writes, id(held), added, _COPIED_WHEN_WRITTEN)
        if result is not None:
            _keep(statement, statement.writes, id(result), result, _COPIED_WHEN_WRITTEN)
        self._trail.add(statement)


def _note(statement: Statement, kept: dict[Any, Any], node: Any, scope: Any, most: int) -> None:
    value = _value_of(node, scope)
    if isinstance(node, ast.Subscript):
        identity: Any = id(_value_of(node.value, scope))
    else:
        identity = _text_of(node) if isinstance(value, _NUMBERS) else id(value)
    _keep(statement, kept, identity, value, most)


def _keep(statement: Statement, kept: dict[Any, Any], identity: Any, value: Any, most: int) -> None:
    """What is too large to copy is a buffer that lasts, so it is referred to."""
    if isinstance(value, _NUMBERS):
        kept[identity] = value
    elif dense(value) or type(value) is np.ndarray:
        is_tensor = isinstance(value, torch.Tensor)
        if (value.numel() if is_tensor else value.size) > most:
            kept[identity] = value.detach() if is_tensor else value
        else:
            kept[identity] = value.detach().clone() if is_tensor else value.copy()
            statement.size += value.nbytes
    elif isinstance(value, tuple | dict) and len(value) <= _LONGEST_TUPLE:
        for part in value.values() if isinstance(value, dict) else value:
            if not isinstance(part, dict):
                own = (identity, len(kept)) if isinstance(part, _NUMBERS) else id(part)
                _keep(statement, kept, own, part, most)
    elif isinstance(value, _SEQUENCES):
        kept[identity] = value if len(value) > most else list(value)
        if len(value) <= _LONGEST_TUPLE:  # Its tensors may be buffers that a CUDA graph refills.
            kept[identity] = [_copied(part, statement) for part in value]
        statement.size += 8 * min(len(value), most)


def _copied(value: Any, statement: Statement) -> Any:
    if not dense(value) or value.numel() > _COPIED_WHEN_WRITTEN:
        return value
    statement.size += value.nbytes
    return value.detach().clone()


def _value_of(node: Any, scope: Any) -> Any:
    """Evaluates a variable, an attribute or an element without running any of the script's code."""
    match node:
        case ast.Name(id=name):
            return scope[0][name] if name in scope[0] else scope[1].get(name)
        case ast.Constant(value=value):
            return value
        case ast.Attribute(value=owner, attr=name):
            held = _value_of(owner, scope)
            if isinstance(held, tuple):
                return getattr(held, name) if name in getattr(held, "_fields", ()) else None
            return attributes_of(held).get(name)
        case ast.Tuple(elts=parts):
            return tuple(_value_of(part, scope) for part in parts)
        case ast.Slice(lower=lower, upper=upper, step=step):
            return slice(*(part and _value_of(part, scope) for part in (lower, upper, step)))
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(number))):
            return -number
        case ast.BinOp(left=left, op=ast.Add() | ast.Sub() as op, right=right):
            one, other = _value_of(left, scope), _value_of(right, scope)
            if isinstance(one, int | np.integer) and isinstance(other, int | np.integer):
                return one + other if isinstance(op, ast.Add) else one - other
        case ast.Subscript(value=owner, slice=index):
            held, at = _value_of(owner, scope), _value_of(index, scope)
            if at is not None and (dense(held) or type(held) in (np.ndarray, list, tuple, dict)):
                with suppress(LookupError, TypeError, ValueError, RuntimeError):
                    return held[at]
    return None


def loop_around(site: Site) -> Site:
    """The head of the innermost `for` loop that the line is in, or else the line itself."""
    if site.own is None or site.library:
        return site
    file, line = site.own
    loops = (node for node in nodes_in(file) if isinstance(node, ast.For))
    heads = [loop.lineno for loop in loops if loop.lineno <= line <= (loop.end_lineno or 0)]
    return Site(Line(file, max(heads, default=line)))


def nodes_in(file: str) -> Iterator[ast.AST]:
    """Outer ones first; none if the file cannot be parsed."""
    with suppress(SyntaxError, ValueError):
        yield from ast.walk(ast.parse("".join(linecache.getlines(file))))


_text_of = lru_cache(maxsize=4096)(ast.unparse)


@lru_cache(maxsize=64)
def _sources(file: str) -> dict[int, _Source]:
    """For each line of a file, what its statement reads and assigns."""
    found: dict[int, _Source] = {}
    for node in nodes_in(file):
        parts: list[ast.AST]
        if isinstance(node, ast.For):
            parts = [node.target, node.iter]
        elif isinstance(node, ast.If | ast.While):
            parts = [node.test]
        elif isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Expr | ast.Return):
            parts = [node]
        else:
            continue
        places = [place for part in parts for place in _places(part)]
        targets = [place for place in places if isinstance(place.ctx, ast.Store)]
        loads = [place for place in places if isinstance(place.ctx, ast.Load)]
        call = node.value if isinstance(node, ast.Expr) else None
        receiver, at_front = None, False
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute):
            receiver, at_front = call.func.value, call.func.attr in ("insert", "appendleft")
        packs = isinstance(node, ast.Assign) and isinstance(node.value, ast.Dict | ast.Tuple)
        to_element = any(isinstance(target, ast.Subscript) for target in targets)
        hands_over = isinstance(call, ast.Call) or (packs and len(targets) == 1)
        kind = hands_over or to_element, hands_over, isinstance(node, ast.For)
        source = _Source(node.lineno, loads, targets, receiver, at_front, *kind)
        last = getattr(parts[-1], "end_lineno", None) or node.lineno
        found |= dict.fromkeys(range(node.lineno, last + 1), source)
    return found


def _places(node: ast.AST) -> Iterator[ast.Name | ast.Attribute | ast.Subscript]:
    """The variables and attributes in a piece of code, and the elements that it assigns to."""
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
        yield node
        yield from _places(node.slice)
        return
    if isinstance(node, ast.Name | ast.Attribute):
        yield node
    elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        yield node  # an entry of a dictionary
    for child in ast.iter_child_nodes(node):
        yield from _places(child)
