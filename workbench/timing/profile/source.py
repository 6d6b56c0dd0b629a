"""Reads a function's source as statements, with the variables that each reads and changes."""

import ast
import linecache
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import groupby

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)


@dataclass(eq=False)
class Statement:
    """A statement with those inside it, or a whole function or module.

    A variable is a name with its attributes, such as `self.buffer.rewards`.
    """

    node: ast.AST
    lines: range
    parent: "Statement | None"
    own_name: str = ""
    """What a method calls its object. That holds everything, so by itself it is no variable."""
    blocks: list[list["Statement"]] = field(default_factory=list)

    @property
    def is_loop(self) -> bool:
        return isinstance(self.node, _LOOPS)

    @property
    def children(self) -> list["Statement"]:
        return [child for block in self.blocks for child in block]

    def walk(self) -> Iterator["Statement"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def around(self) -> Iterator["Statement"]:
        """Yields itself, and then all that it lies in."""
        yield self
        if self.parent:
            yield from self.parent.around()

    @property
    def loop(self) -> "Statement | None":
        """The innermost loop that it lies in."""
        return next((each for each in self.around() if each.is_loop and each is not self), None)

    def at(self, line: int) -> "Statement":
        """Finds the innermost statement that has this line."""
        return next((child.at(line) for child in self.children if line in child.lines), self)

    @property
    def block(self) -> list["Statement"]:
        blocks = self.parent.blocks if self.parent else []
        return next((block for block in blocks if self in block), [self])

    def earlier(self, within: "Statement | None" = None) -> Iterator["Statement"]:
        """Yields those that run before it, the nearest first, up to the start of `within`."""
        for each in self.around():
            if each is within:
                return
            yield from reversed(each.block[: each.block.index(each)])

    @cached_property
    def reads(self) -> set[str]:
        return self._variables(_loaded(self.node))

    @cached_property
    def arguments(self) -> set[str]:
        """What its own calls are given. Of a loop or a branch, only the first line counts."""
        parts = ast.iter_child_nodes(self.node)
        heads = [n for n in parts if not (self.blocks and isinstance(n, ast.stmt))]
        calls = [n for head in heads for n in ast.walk(head) if isinstance(n, ast.Call)]
        given = [each for call in calls for each in (*call.args, *call.keywords)]
        return self._variables(node for each in given for node in _loaded(each))

    @cached_property
    def binds(self) -> set[str]:
        """The variables that it assigns to."""
        return self._variables(n for n in _stored(self.node) if not isinstance(n, ast.Subscript))

    @cached_property
    def fills(self) -> set[str]:
        """Those into which it stores by an index."""
        return self._variables(n for n in _stored(self.node) if isinstance(n, ast.Subscript))

    @cached_property
    def hands_over(self) -> set[str]:
        """Those that a call may change: its result is unused, and they come first in it."""
        unused = (node.value for node in ast.walk(self.node) if isinstance(node, ast.Expr))
        calls = [node for node in unused if isinstance(node, ast.Call)]
        methods = [call.func.value for call in calls if isinstance(call.func, ast.Attribute)]
        firsts = [call.args[0] for call in calls if isinstance(call.func, ast.Name) and call.args]
        return self._variables(methods + firsts)

    @property
    def changes(self) -> set[str]:
        return self.binds | self.fills | self.hands_over

    @cached_property
    def fields_read(self) -> set[str]:
        nodes = (node for node in ast.walk(self.node) if isinstance(node, ast.Attribute))
        return {node.attr for node in nodes if isinstance(node.ctx, ast.Load)}

    @cached_property
    def fields_set(self) -> set[str]:
        """The attributes that it sets or fills, of any object. A counter's `+=` does not count."""
        plain = (node for node in ast.walk(self.node) if isinstance(node, ast.Assign))
        changed = self._variables(target for node in plain for target in _stored(node))
        return {name.rpartition(".")[2] for name in changed if "." in name}

    def _variables(self, nodes: Iterable[ast.AST]) -> set[str]:
        return set(map(_variable, nodes)) - {"", self.own_name}


def _variable(node: ast.AST) -> str:
    if isinstance(node, ast.Subscript | ast.Starred):
        return _variable(node.value)
    if isinstance(node, ast.Attribute):
        return (owner := _variable(node.value)) and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _stored(node: ast.AST) -> Iterator[ast.AST]:
    return (n for n in ast.walk(node) if isinstance(getattr(n, "ctx", None), ast.Store))


def _loaded(node: ast.AST) -> Iterator[ast.AST]:
    """Yields the whole of each variable that is read. A method's call reads its object."""
    if isinstance(node, ast.AugAssign):
        yield node.target
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        parts: Iterable[ast.AST] = [node.func.value, *node.args, *node.keywords]
    elif isinstance(node, ast.Name | ast.Attribute) and _variable(node):
        parts = ()
        if isinstance(node.ctx, ast.Load):
            yield node
    else:
        parts = ast.iter_child_nodes(node)
    for part in parts:
        yield from _loaded(part)


def overlap(some: Iterable[str], others: Iterable[str]) -> bool:
    """Whether a variable of the one is, holds or lies inside a variable of the other."""
    ends = [f"{name}." for name in others]
    return any(f"{a}.".startswith(b) or b.startswith(f"{a}.") for a in some for b in ends)


@cache
def function_at(file: str, line: int) -> Statement:
    """Finds the innermost function that has this line, or else the module.

    Without a source that can be read, all of a file is one function with no statements.
    """
    return next(function for function in reversed(_functions(file)) if line in function.lines)


@cache
def _functions(file: str) -> list[Statement]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError, RecursionError):
        module = ast.parse("")
    classes = (node for node in ast.walk(module) if isinstance(node, ast.ClassDef))
    methods = {node for owner in classes for node in owner.body}
    found = [_with_blocks(Statement(module, range(2**31), None))]
    for node in ast.walk(module):
        if isinstance(node, _FUNCTIONS):
            first = min(each.lineno for each in (node, *node.decorator_list))
            own = node.args.args[0].arg if node in methods and node.args.args else ""
            lines = range(first, (node.end_lineno or first) + 1)
            found.append(_with_blocks(Statement(node, lines, None, own)))
    return found


def _line(nodes: list[ast.stmt], parent: Statement) -> Statement:
    """A sample knows only its line, so statements that share one are taken together."""
    lines = range(nodes[0].lineno, (nodes[-1].end_lineno or 0) + 1)
    if len(nodes) > 1:
        return Statement(ast.Module(nodes, []), lines, parent, parent.own_name)
    return _with_blocks(Statement(nodes[0], lines, parent, parent.own_name))


def _with_blocks(statement: Statement) -> Statement:
    node = statement.node
    branches = [node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())]
    for branch in branches:
        for part in ("body", "orelse", "finalbody"):
            nodes = getattr(branch, part, ())
            runs = (n for n in nodes if not isinstance(n, (*_FUNCTIONS, ast.ClassDef)))
            block = [_line([*same], statement) for _, same in groupby(runs, lambda n: n.lineno)]
            statement.blocks += [block] * bool(block)
    return statement
