"""Follows a call's result to the assignment that makes it an argument of the next call."""

import ast
from collections.abc import Iterator

from workbench.watching.learning.trail import nodes_in
from workbench.watching.sites import Line, Site


def handover_line(call: Site) -> Site:
    """The line of `state = new` beside `out, new = net(x, state)`; or else the call's own.

    Such an assignment runs no operation, so it is not on the tape.
    """
    if call.own is None or call.library:
        return call
    file, line = call.own
    around = [
        node
        for node in nodes_in(file)
        if isinstance(node, ast.Module)
        or (isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0))
    ]
    if not around or not isinstance(statement := around[-1], ast.Assign):
        return call
    results = [ast.unparse(part) for part in _leaves(statement.targets[0])]
    given = {ast.unparse(node) for node in ast.walk(statement.value)}
    scope = [node for node in around if isinstance(node, ast.Module | ast.FunctionDef)][-1]
    lines = {
        node.lineno
        for node in ast.walk(scope)
        if isinstance(node, ast.Assign)
        for target, source in _copies(node.targets[0], node.value)
        if target in given and source in results
    }
    if len(lines) != 1 or not given.isdisjoint(results):
        return call
    return call._replace(own=Line(file, lines.pop()))


def _leaves(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.Tuple | ast.List):
        return [leaf for part in node.elts for leaf in _leaves(part)]
    return [node]


def _copies(target: ast.expr, value: ast.expr) -> Iterator[tuple[str, str]]:
    """Each place that is assigned to, with what it gets, less methods such as `detach()`."""
    targets, values = _leaves(target), _leaves(value)
    places = targets * len(values) if len(targets) == 1 else targets
    for place, source in zip(places, values, strict=False):
        while isinstance(source, ast.Call) and isinstance(source.func, ast.Attribute):
            if source.args:
                break
            source = source.func.value
        yield ast.unparse(place), ast.unparse(source)
