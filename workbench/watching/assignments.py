"""Finds the line of an assignment or a call that has passed no hook.

It only places a finding that values have already shown, and gives None unless one line fits.
"""

import ast
import linecache
import sys
import traceback
from collections.abc import Iterator

from workbench.core.frames import FRAME_KINDS, FrameKind
from workbench.watching.sites import Site, site_at


def where_key_is_set(key: str, owner: str | None) -> Site | None:
    """The line that assigns to `…[key]`; among several, the one about the variable `owner`."""
    found: dict[Site, set[str]] = {}
    for file, node in _statements():
        for inner in [node, *(node.body if isinstance(node, ast.For) else ())]:
            if any(_is_item(target, key) for target in _targets(inner)):
                about = node.iter if isinstance(node, ast.For) else node
                found.setdefault(site_at(file, inner.lineno), set()).update(_names(about))
    name = (owner or "").rpartition(".")[2]
    return _only([site for site, names in found.items() if name in names] or list(found))


def where_alias_is_made(names: set[str]) -> Site | None:
    """The line that gives one of these names, which all hold one thing, the value of another."""
    found = []
    for file, node in _statements():
        if isinstance(node, ast.Assign):
            given = {name for target in node.targets for name in _last_names(target)} & names
            if len(given) > 1 or (given and _last_names(node.value) & names - given):
                found.append(site_at(file, node.lineno))
    return _only(found)


def where_views_are_made(views: set[str], names: set[str]) -> Site | None:
    """The line that makes one of the collections of `views` from another of those names."""
    found = [
        site_at(file, node.lineno)
        for file, node in _statements()
        if isinstance(node, ast.Assign)
        if (given := {name for target in node.targets for name in _last_names(target)} & views)
        if _names(node.value) & names - given
    ]
    return _only(found)


def where_called_with(inside: Site, names: set[str]) -> Site | None:
    """The line that calls the function around this one, and passes it one of these names."""
    statements, place = list(_statements()), inside.where()
    functions = {
        node.name
        for file, node in statements
        if isinstance(node, ast.FunctionDef) and file == place.file
        if node.lineno <= (place.line or 0) <= (node.end_lineno or 0)
    }
    found = [
        site_at(file, node.lineno)
        for file, node in statements
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
        if _last_names(node.value.func) & functions and _names(node) & names
    ]
    return _only(found)


def _only(sites: list[Site]) -> Site | None:
    return sites[0] if len(sites) == 1 else None


def _statements() -> Iterator[tuple[str, ast.stmt]]:
    """Those of the user's files that are running."""
    files = {frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())}
    for file in sorted(file for file in files if FRAME_KINDS[file] is FrameKind.USER):
        try:
            tree = ast.parse("".join(linecache.getlines(file)))
        except (SyntaxError, ValueError):  # It has changed since it was loaded.
            continue
        yield from ((file, node) for node in ast.walk(tree) if isinstance(node, ast.stmt))


def _targets(node: ast.stmt) -> list[ast.expr]:
    if isinstance(node, ast.AugAssign):
        return [node.target]
    return node.targets if isinstance(node, ast.Assign) else []


def _is_item(node: ast.expr, key: str) -> bool:
    return isinstance(node, ast.Subscript) and getattr(node.slice, "value", None) == key


def _names(node: ast.AST) -> set[str]:
    return {getattr(part, "id", None) or getattr(part, "attr", "") for part in ast.walk(node)} - {
        ""
    }


def _last_names(node: ast.expr) -> set[str]:
    """`q` for `self.q`, for `q.eval()`, and for the shallow `copy.copy(q)`."""
    if isinstance(node, ast.Tuple | ast.List):
        return set().union(*map(_last_names, node.elts))
    if isinstance(node, ast.Call) and _last_names(node.func) == {"copy"} and node.args:
        return _last_names(node.args[0])
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return _last_names(node.func.value)
    return {getattr(node, "id", None) or getattr(node, "attr", "")} - {""}
