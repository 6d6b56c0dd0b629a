"""Follows a value through the script's statements, where no hook can: from a clock's reading to
the subtraction that uses it, or to a wait that only a GPU would run. Nothing of the script is run.
"""

import ast
import dis
import inspect
import linecache
from functools import lru_cache
from types import CodeType, FrameType, FunctionType
from typing import Any

_WAIT = "synchronize"
"""What torch calls its waits: that of a device, a stream or an event."""


@lru_cache(maxsize=64)
def _nodes(file: str) -> list[Any]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # The file may have changed since it was loaded.
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.expr | ast.stmt)]


def _covers(node: Any, line: int) -> bool:
    return bool(node.lineno <= line <= node.end_lineno)


@lru_cache(maxsize=1024)
def holders(file: str, line: int) -> frozenset[str]:
    """The variables, attributes and items that keep the result of a call on this line."""
    kinds = ast.Assign | ast.AnnAssign | ast.NamedExpr
    assignments = (n for n in _nodes(file) if isinstance(n, kinds) and _covers(n, line))
    return frozenset(target for node in assignments for target in _targets(node))


def _targets(assignment: Any) -> list[str]:
    targets = getattr(assignment, "targets", None) or [assignment.target]
    return [ast.unparse(each) for target in targets for each in getattr(target, "elts", [target])]


@lru_cache(maxsize=1024)
def subtracted(file: str, line: int) -> list[ast.expr]:
    """What the file subtracts from the result of a call on this line, at once or later."""
    kept = holders(file, line)
    return [
        node.right
        for node in _nodes(file)
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub)
        if (isinstance(node.left, ast.Call) and _covers(node.left, line))
        or (kept and ast.unparse(node.left) in kept)
    ]


@lru_cache(maxsize=1024)
def is_subtracted(file: str, line: int) -> bool:
    """Whether the file subtracts the result of a call on this line from anything."""
    operands = (n.right for n in _nodes(file) if isinstance(n, ast.BinOp) and type(n.op) is ast.Sub)
    return not holders(file, line).isdisjoint(map(ast.unparse, operands))


@lru_cache(maxsize=1024)
def filled_at(file: str, holder: str, line: int) -> int | None:
    """The nearest line, above this one if any is, that keeps a call's result in the holder.

    None if it is also given another variable's value, as a lap timer's start is.
    """
    lines = []
    for node in _nodes(file):
        if isinstance(node, ast.Assign) and holder in _targets(node):
            if any(isinstance(part, ast.Call) for part in ast.walk(node.value)):
                lines.append(node.lineno)
            elif not isinstance(node.value, ast.Constant):
                return None
    return min(lines, key=lambda each: (each >= line, abs(each - line)), default=None)


def value_of(node: ast.AST, frame: FrameType) -> Any:
    """Looks up a variable, an attribute or an item. None for anything that would run code."""
    match node:
        case ast.Constant(value=value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(number))):
            return -number
        case ast.Name(id=name):
            return frame.f_locals.get(name, frame.f_globals.get(name))
        case ast.Attribute(value=owner, attr=name):
            found = inspect.getattr_static(holder := value_of(owner, frame), name, None)
            is_set = inspect.ismemberdescriptor(found) and not isinstance(holder, type)
            return getattr(holder, name, None) if is_set else found
        case ast.Subscript(value=owner, slice=key):
            return _item(value_of(owner, frame), value_of(key, frame))
        case ast.Call(func=ast.Attribute(value=owner, attr="pop" | "get"), args=keys):
            return _item(value_of(owner, frame), value_of(keys[0], frame) if keys else -1)
    return None


def _item(container: Any, key: Any) -> Any:
    if isinstance(container, dict) and isinstance(key, str | int):
        return dict.get(container, key)
    if type(container) in (list, tuple) and type(key) is int:
        return container[key] if -len(container) <= key < len(container) else None
    return None


def has_wait(frame: FrameType, first: int, last: int) -> bool:
    """Whether these lines of the frame's function have a wait, or call a function that has one."""
    file = frame.f_code.co_filename
    called = (value_of(each, frame) for each in _called(file, first, last))
    return _names_wait(file, first, last) or any(_is_wait(each, depth=2) for each in called)


@lru_cache(maxsize=1024)
def _called(file: str, first: int, last: int) -> list[ast.expr]:
    return [n.func for n in _nodes(file) if isinstance(n, ast.Call) and first <= n.lineno <= last]


@lru_cache(maxsize=1024)
def _names_wait(file: str, first: int, last: int) -> bool:
    nodes = (n for n in _nodes(file) if isinstance(n, ast.Attribute) and n.attr == _WAIT)
    return any(first <= node.lineno <= last for node in nodes)


def _is_wait(function: Any, depth: int) -> bool:
    function = function.__func__ if isinstance(function, staticmethod) else function
    if not isinstance(function, FunctionType):
        return False
    code = function.__code__
    if _WAIT in (code.co_name, *code.co_names) or _stands_in_for_wait(code):
        return True
    return depth > 1 and any(_is_wait(function.__globals__.get(n), 1) for n in code.co_names)


def _stands_in_for_wait(code: CodeType) -> bool:
    """Whether the function does nothing, and was chosen in the place of a wait."""
    return not code.co_names and any(
        _names_wait(code.co_filename, node.lineno, node.end_lineno or node.lineno)
        for node in _nodes(code.co_filename)
        if isinstance(node, ast.If | ast.IfExp) and _covers(node, code.co_firstlineno)
    )


@lru_cache(maxsize=1024)
def last_line_of_with(file: str, line: int) -> int:
    """Python leaves a `with` block at its first line, though all its lines have run."""
    blocks = (n for n in _nodes(file) if isinstance(n, ast.With) and n.lineno == line)
    return next((block.end_lineno or line for block in blocks), line)


def spells_cpu(frame: FrameType) -> bool:
    """Whether the running line has "cpu" written out, so that it is no variable for any device."""
    return "cpu" in frame.f_code.co_consts and frame.f_lineno in _lines_with_cpu(frame.f_code)


@lru_cache(maxsize=256)
def _lines_with_cpu(code: CodeType) -> set[int | None]:
    loads = [each.offset for each in dis.get_instructions(code) if _loads_cpu(each)]
    return {line for start, end, line in code.co_lines() if any(start <= at < end for at in loads)}


def _loads_cpu(instruction: dis.Instruction) -> bool:
    return instruction.opcode in dis.hasconst and instruction.argval == "cpu"
