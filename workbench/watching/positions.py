"""Finds where in its source a traceback's failing expression stands."""

import ast
import dis
import re
import sys
from collections.abc import Iterator
from types import TracebackType
from typing import Any

Span = tuple[tuple[int, int], tuple[int, int]]
"""The line and column of a start, and those of an end."""

_LAST_COLUMN = 10**6
_COMPILED_FROM = {
    r"CALL_(FUNCTION|METHOD)": ast.Call,
    r"(BINARY|STORE)_SUBSCR": ast.Subscript,
    r"BINARY_(?!SUBSCR)": ast.BinOp,
    r"INPLACE_": ast.AugAssign,
    r"COMPARE_OP": ast.Compare,
    r"RAISE_VARARGS": ast.Raise,
}
"""The kind of node behind each family of Python 3.10's instructions."""


def span_of(step: TracebackType, tree: ast.AST) -> Span:
    """Gives the span of the expression that failed, in the `tree` of the step's file."""
    if sys.version_info >= (3, 11):
        first, last, start, end = list(step.tb_frame.f_code.co_positions())[step.tb_lasti // 2]
        return (first or step.tb_lineno, start or 0), (last or step.tb_lineno, end or _LAST_COLUMN)
    if node := _counted_node(step, tree):
        return (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
    return (step.tb_lineno, 0), (step.tb_lineno, _LAST_COLUMN)


def _counted_node(step: TracebackType, tree: ast.AST) -> Any:
    """Python 3.10 keeps only lines, but a line's third call is the third that it compiles to."""
    code, line = step.tb_frame.f_code, step.tb_lineno
    ranges = [range(start, end) for start, end, number in code.co_lines() if number == line]
    names = {
        each.offset: each.opname
        for each in dis.get_instructions(code)
        if any(each.offset in offsets for offsets in ranges)
    }
    for family, kind in _COMPILED_FROM.items():
        offsets = [offset for offset, name in names.items() if re.match(family, name)]
        if step.tb_lasti in offsets:
            nodes = [node for node in _in_order_of_running(tree) if isinstance(node, kind)]
            nodes = [node for node in nodes if _line_of(node) == line]
            return nodes[offsets.index(step.tb_lasti)] if len(nodes) == len(offsets) else None
    return None


def _line_of(node: Any) -> Any:
    """A method's call without keywords counts as being on the line of the method's name."""
    is_method = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
    return node.func.end_lineno if is_method and not node.keywords else node.lineno


def _in_order_of_running(node: ast.AST) -> Iterator[ast.AST]:
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Assign | ast.AnnAssign):
        children.sort(key=lambda child: child is not node.value)
    for child in children:
        yield from _in_order_of_running(child)
    yield node
