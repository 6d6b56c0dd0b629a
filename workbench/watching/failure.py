"""Reads an exception's traceback: the lines that it shows, and the values that it was about."""

import ast
import inspect
import linecache
import traceback
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Any

from workbench.core.credentials import mask
from workbench.core.frames import AUTHORS, Author
from workbench.watching.arrays import is_array, leaves
from workbench.watching.sites import Line, Site, here, remember_credentials_in

_MISSING = object()


class Failure:
    def __init__(self, error: BaseException) -> None:
        self.error = error
        self.steps = list(_steps(error.__traceback__))
        """Outermost first, without the watcher's frames."""
        for file in {step.tb_frame.f_code.co_filename for step in self.steps}:
            remember_credentials_in(file)

    @property
    def summary(self) -> str:
        words = " ".join(mask(str(self.error)).split())
        words = words if len(words) <= 240 else words[:240] + "…"
        return f"{type(self.error).__name__}: {words}".removesuffix(": ").removesuffix(".")

    @property
    def frames(self) -> list[FrameType]:
        """The user's and the libraries', innermost first."""
        frames = [step.tb_frame for step in reversed(self.steps)]
        return [f for f in frames if AUTHORS[f.f_code.co_filename] in (Author.USER, Author.LIBRARY)]

    @property
    def site(self) -> Site:
        if isinstance(self.error, SyntaxError) and self.error.filename:
            return Site(Line(self.error.filename, self.error.lineno or 1))
        library = None
        for step in reversed(self.steps):
            place = Line(step.tb_frame.f_code.co_filename, step.tb_lineno)
            if AUTHORS[place.file] is Author.USER:
                return Site(place, library)
            if AUTHORS[place.file] is Author.LIBRARY:
                library = library or place
        return Site(None, library) if self.steps else here()

    def as_python_shows_it(self) -> BaseException:
        trace = None
        for step in reversed(self.steps):
            trace = TracebackType(trace, step.tb_frame, step.tb_lasti, step.tb_lineno)
        return self.error.with_traceback(trace)

    @property
    def text(self) -> str:
        return mask("".join(traceback.format_exception(self.as_python_shows_it())))[-20_000:]

    def operands(self) -> Iterator[list[tuple[str, Any]]]:
        """For each frame from the innermost out, the arrays that its failing expression names."""
        for step in reversed(self.steps):
            found: dict[int, tuple[str, Any]] = {}
            for node in _named(step):
                for name, leaf in leaves(_look_up(node, step.tb_frame), ast.unparse(node), 1):
                    if is_array(leaf) or isinstance(leaf, float):
                        found.setdefault(id(leaf), (name, leaf))
            yield list(found.values())
            if AUTHORS[step.tb_frame.f_code.co_filename] is Author.USER:
                return


def _steps(trace: TracebackType | None) -> Iterator[TracebackType]:
    dispatching = False
    while trace is not None:
        code = trace.tb_frame.f_code
        ours = "watching" in code.co_filename and AUTHORS[code.co_filename] is Author.PLUMBING
        dispatching |= ours and code.co_name == "__torch_dispatch__"
        if not (ours or dispatching):
            yield trace
        trace = trace.tb_next


def _named(step: TracebackType) -> list[ast.expr]:
    """Names and attributes in the failing expression; for a `raise`, in its condition too."""
    code = step.tb_frame.f_code
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
        first, last, start, end = list(code.co_positions())[step.tb_lasti // 2]
    except (SyntaxError, ValueError, IndexError):
        return []
    span = (first or step.tb_lineno, start or 0), (last or step.tb_lineno, end or 10**6)

    def within(node: Any) -> bool:
        return bool(
            span[0] <= (node.lineno, node.col_offset)
            and (node.end_lineno, node.end_col_offset) <= span[1]
        )

    roots: list[ast.AST] = [n for n in ast.walk(tree) if isinstance(n, ast.expr) and within(n)]
    for node in ast.walk(tree):
        if isinstance(node, ast.If) and any(
            isinstance(s, ast.Raise) and within(s) for s in node.body
        ):
            roots += ast.walk(node.test)
    named = [node for node in roots if isinstance(node, ast.Name | ast.Attribute)]
    return sorted(named, key=lambda node: (node.lineno, node.col_offset))


def _look_up(node: ast.expr, frame: FrameType) -> Any:
    """Runs none of the script's code: no properties, no calls."""
    if isinstance(node, ast.Name):
        return frame.f_locals.get(node.id, frame.f_globals.get(node.id, _MISSING))
    if not isinstance(node, ast.Attribute):
        return _MISSING
    owner = _look_up(node.value, frame)
    if isinstance(owner, tuple) and node.attr in getattr(owner, "_fields", ()):
        return getattr(owner, node.attr)
    for table in ("_parameters", "_buffers"):
        held = inspect.getattr_static(owner, table, None)
        if isinstance(held, dict) and node.attr in held:
            return held[node.attr]
    return inspect.getattr_static(owner, node.attr, _MISSING)
