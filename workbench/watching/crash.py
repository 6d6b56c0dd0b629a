"""Reads the exception that ended a script, and finds its cause: shapes, a NaN, or neither."""

import ast
import inspect
import linecache
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any

from workbench.core.common_checks import MISMATCH
from workbench.core.credentials import mask
from workbench.core.findings import Finding
from workbench.core.frames import FRAME_KINDS, FrameKind, is_instrument
from workbench.watching.arrays import (
    is_array,
    is_tensor,
    leaves,
    nonfinite,
    offending,
    shape_text,
    with_origin,
)
from workbench.watching.backends.numpy_warnings import NumpyWarnings
from workbench.watching.context import Context
from workbench.watching.findings import exit_finding
from workbench.watching.incidents import Incidents, Sink
from workbench.watching.origins import Explanation, Kind, Origin, Taint
from workbench.watching.positions import span_of
from workbench.watching.sites import Line, Site, here, remember_credentials_in

if TYPE_CHECKING:
    from workbench.watching.backends.torch.tracing import Tracing

_MISSING = object()


class Failure:
    """An exception of the script's: the lines that it shows, and the values that it was about."""

    def __init__(self, error: BaseException) -> None:
        self.error = error
        self.steps = list(_steps(error.__traceback__))
        """Outermost first, without the watcher's frames."""
        compiled = vars(error).get("real_stack")
        self._compiled = [Line(f.filename, f.lineno) for f in compiled or ()]
        """If torch.compile raised it: the lines that it was reading, which have no frames."""
        for file in {step.tb_frame.f_code.co_filename for step in self.steps}:
            remember_credentials_in(file)

    @property
    def summary(self) -> str:
        text = str(self.error)
        if self._compiled:  # Its own account of the call comes first, and the cause last.
            text = text.partition("from user code:")[0].rpartition(": got ")[2]
        words = " ".join(mask(text).split())
        words = words if len(words) <= 240 else words[:240] + "…"
        return f"{type(self.error).__name__}: {words}".removesuffix(": ").removesuffix(".")

    @property
    def frames(self) -> list[FrameType]:
        """The user's and the libraries', innermost first."""
        frames = [step.tb_frame for step in reversed(self.steps)]
        return [
            f
            for f in frames
            if FRAME_KINDS[f.f_code.co_filename] in (FrameKind.USER, FrameKind.LIBRARY)
        ]

    @property
    def site(self) -> Site:
        if isinstance(self.error, SyntaxError) and self.error.filename:
            return Site(Line(self.error.filename, self.error.lineno or 1))
        library = None
        places = [Line(step.tb_frame.f_code.co_filename, step.tb_lineno) for step in self.steps]
        for place in reversed(places + self._compiled):
            if FRAME_KINDS[place.file] is FrameKind.USER:
                return Site(place, library)
            if FRAME_KINDS[place.file] is FrameKind.LIBRARY:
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

    def ending(self, status: int) -> dict[str, Any]:
        """The evidence of how the script ended, for whichever finding explains it."""
        return {"exit_status": status, "traceback": self.text, "error": self.summary}

    def finding(self, status: int, step: int | None = None) -> Finding:
        """The failure as it is, without a search for its cause."""
        words = f"The script failed with {self.summary}."
        if isinstance(self.error, SystemExit) and isinstance(self.error.code, int):
            words = f"The script exited with status {status}."
        evidence, where = self.ending(status) | self.site.describe(), self.site.where(step)
        return replace(exit_finding(status, words), where=where, evidence=evidence)

    def operands(self) -> Iterator[list[tuple[str, Any]]]:
        """For each frame from the innermost out, the arrays that its failing expression names."""
        for step in reversed(self.steps if not self._compiled else ()):
            found: dict[int, tuple[str, Any]] = {}
            for node in _named(step):
                for name, leaf in leaves(_look_up(node, step.tb_frame), ast.unparse(node), 1):
                    if is_array(leaf) or isinstance(leaf, float):
                        found.setdefault(id(leaf), (name, leaf))
            yield list(found.values())
            if FRAME_KINDS[step.tb_frame.f_code.co_filename] is FrameKind.USER:
                return


def _steps(trace: TracebackType | None) -> Iterator[TracebackType]:
    dispatching = False
    while trace is not None:
        code = trace.tb_frame.f_code
        ours = is_instrument(code.co_filename)
        dispatching |= ours and code.co_name == "__torch_dispatch__"
        if not (ours or dispatching):
            yield trace
        trace = trace.tb_next


def _named(step: TracebackType) -> list[ast.expr]:
    """Names and attributes in the failing expression; for a `raise`, in its condition too."""
    code = step.tb_frame.f_code
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
        span = span_of(step, tree)
    except (SyntaxError, ValueError, IndexError):
        return []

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
    if isinstance(owner, getattr(sys.modules.get("torch.nn"), "Module", ())):
        with suppress(AttributeError):  # Torch's own, which looks among weights and buffers.
            return sys.modules["torch.nn"].Module.__getattr__(owner, node.attr)
    return inspect.getattr_static(owner, node.attr, _MISSING)


_ABOUT_VALUES = re.compile(
    r"\bnans?\b|\binf\b|infinit|finite|std >= 0|satisfy the constraint|between 0 and 1",
    re.IGNORECASE,
)
_FROM_VALUES = (ValueError, RuntimeError, AssertionError, ArithmeticError)


def explain_crash(
    failure: Failure,
    status: int,
    context: Context,
    incidents: Incidents,
    warnings: NumpyWarnings,
    tracing: "Tracing | None",
) -> None:
    """Makes the failure a finding, or the consequence of a non-finite value's."""
    error, findings, clock = failure.error, context.findings, context.clock
    ending = failure.ending(status)
    with findings.guard("explaining the script's failure"):
        if _is_about_shapes(failure) and (finding := _mismatch(failure, tracing, clock.step)):
            findings.checked.add(MISMATCH.code)
            findings.put(None, replace(finding, evidence=finding.evidence | ending))
            return
        worded = bool(_ABOUT_VALUES.search(str(error)))
        follows = bool(incidents) and (worded or incidents.weights_ruined)
        follows &= isinstance(error, _FROM_VALUES)
        spoiled = None if follows else _spoiled_operand(failure, tracing, worded)
        if spoiled and not incidents:
            kind, name, value = spoiled
            taint = tracing.taint_of(value, kind) if tracing else None
            taint = taint or Taint(
                incidents.outside_torch
                or warnings.recent(kind)
                or _first_seen(failure, name, value, kind, clock.step)
            )
            incidents.reached(Sink.CRASH, failure.site, kind, taint, what="a check that failed")
        if follows or spoiled:
            incidents.crashed(failure.summary, failure.site, ending)
            return
    finding = failure.finding(status, clock.step)
    with findings.guard("explaining the script's failure"):
        if advice := _rounded_simplex(failure):
            finding = replace(finding, message=advice[0], fix=advice[1])
    findings.put(None, finding)


def _rounded_simplex(failure: Failure) -> tuple[str, str] | None:
    """A message and a fix, if torch refused probabilities that are off only by rounding."""
    if not isinstance(failure.error, ValueError) or "Simplex()" not in str(failure.error):
        return None
    named = (value for _, value in next(failure.operands(), []) if is_tensor(value))
    probs = next((value for value in named if value.is_floating_point() and value.dim()), None)
    if probs is None:
        return None
    count, off = probs.shape[-1], float((probs.detach().sum(-1).double() - 1).abs().max())
    step = sys.modules["torch"].finfo(probs.dtype).eps
    if not (bool((probs >= 0).all()) and off <= min(max(count, 16) * step, 0.05)):
        return None
    message = (
        f"The script failed because torch refused probabilities that are off only by rounding: "
        f"{count:,} of them in {probs.dtype} add up to within {off:.2g} of 1, and it allows 1e-06. "
        "The policy is sound."
    )
    fix = (
        "Build the distribution from logits, or pass validate_args=False. If it is initialised "
        "twice, first delete its cached `probs`, which torch would validate too."
    )
    return message, fix


def _failed_entry(failure: Failure, tracing: "Tracing | None") -> Any:
    """The traced operation that raised, if one did."""
    failed = tracing.tracer.failure if tracing else None
    return failed[1] if failed and str(failed[0]) == str(failure.error) else None


def _spoiled_operand(
    failure: Failure, tracing: "Tracing | None", worded: bool
) -> tuple[Kind, str, Any] | None:
    """A non-finite value in the failing expression. `worded` is whether the error speaks of one."""
    if not isinstance(failure.error, (*_FROM_VALUES, SystemExit)):
        return None
    entry = _failed_entry(failure, tracing)
    suspects = [("an input", value) for value in entry.inputs] if entry else []
    frames = list(failure.operands())
    suspects += [pair for found in (frames if worded else frames[:1]) for pair in found]
    spoiled = [(kind, name, value) for name, value in suspects if (kind := nonfinite(value))]
    # An infinity is often a mask, so it is suspected only if the error speaks of such things.
    spoiled = [found for found in spoiled if found[0] == "nan" or worded]
    return min(spoiled, key=lambda found: found[0] != "nan", default=None)


def _first_seen(failure: Failure, name: str, value: Any, kind: Kind, step: int) -> Origin:
    why = f"It was first seen in {name}, outside a traced window."
    explanation = Explanation(why, "", offending(value, kind))
    return Origin("forward", kind, step, failure.site, None, lambda: explanation, located=False)


# How torch and NumPy word such errors.
_ABOUT_SHAPES = re.compile(
    r"shape|broadcast|sizes? (of|mismatch|does not)|size\(-?\d+\)|(batch_|target |expanded )size"
    r"|dimensions?\b|\bdims?\b|must be a matrix|inconsistent tensor size|to have \d+ channels"
    r"|(expected|got) \dD|tensor to be equal size|matrices expected|expected hidden",
    re.IGNORECASE,
)
_PRODUCT = re.compile(r"multiplied|matmul|not aligned|\bmat2?\b|batch2|size mismatch, got")
_POINTWISE = re.compile(r"broadcast|must match|to be equal size|must be the same as")
_OUT_OF_RANGE = re.compile(r"index -?\d+ is out of|satisfy the constraint|within the support")

Shape = list[int]


def _is_about_shapes(failure: Failure) -> bool:
    words = str(failure.error)
    if not isinstance(failure.error, RuntimeError | ValueError | IndexError):
        return False
    return bool(_ABOUT_SHAPES.search(words)) and not _OUT_OF_RANGE.search(words)


def _named_operands(failure: Failure) -> list[tuple[str, Any]]:
    """From the innermost frame that names two arrays, or else one."""
    frames = [[pair for pair in found if is_array(pair[1])] for found in failure.operands()]
    return next((found for found in frames if len(found) >= 2), None) or next(
        filter(None, frames), []
    )


def _mismatch(failure: Failure, tracing: "Tracing | None", step: int) -> Finding | None:
    entry, named = _failed_entry(failure, tracing), _named_operands(failure)
    names = {id(value): name for name, value in named}
    values, op = [value for _, value in named], entry and entry.op.name
    if entry:
        values = entry.inputs[-2:] if op in ("addmm", "baddbmm") else entry.inputs
    if not values and not re.search("torch|numpy", failure.text):
        return None
    operands: list[dict[str, Any]] = [
        tracing.describe_operand(value, names.get(id(value)))
        if tracing and is_tensor(value)
        else {"shape": list(value.shape), "name": names.get(id(value))}
        for value in values[:4]
    ]
    listed = " and ".join(map(with_origin, operands))
    message = f"{listed} do{'es' * (len(operands) == 1)} not fit{f' in {op}' if op else ''}. "
    message = (message if operands else "") + f"{failure.summary}."
    product, pointwise = (bool(kind.search(str(failure.error))) for kind in (_PRODUCT, _POINTWISE))
    transposed = _transpose_that_fits(operands, product) if product or pointwise else None
    if transposed is None:
        fix = "No transpose makes them fit: follow each shape back to the line that made it."
        fix = fix if len(operands) > 1 else "Follow the shape back to the line that made it."
    else:
        chosen = operands[transposed]
        message += f" It would fit with {shape_text(chosen['shape'])} transposed."
        name, shape = chosen.get("name") or "that one", shape_text(_swapped(chosen["shape"]))
        fix = f"Transpose {name} to {shape} with .mT; a reshape would scramble it."
    evidence: dict[str, Any] = {
        "op": op,
        "operands": operands,
        "shapes": [item["shape"] for item in operands],
    }
    evidence |= {"transpose_fits": transposed is not None, "transposed": transposed}
    site = failure.site
    return MISMATCH.error(message, fix, site.where(step), evidence | site.describe())


def _transpose_that_fits(operands: list[dict[str, Any]], product: bool) -> int | None:
    if len(operands) < 2:
        return None
    shapes = [operand["shape"] for operand in operands[:2]]
    if operands[1].get("stored_transposed"):
        shapes[1] = _swapped(shapes[1])
    for which in (1, 0):
        if len(shapes[which]) >= 2 and not operands[which].get("weight"):
            one, other = (_swapped(s) if i == which else s for i, s in enumerate(shapes))
            if not _fit(shapes[0], shapes[1], product) and _fit(one, other, product):
                return which
    return None


def _swapped(shape: Shape) -> Shape:
    return [*shape[:-2], *shape[:-3:-1]]


def _fit(one: Shape, other: Shape, product: bool) -> bool:
    if product:
        return bool(one and other) and one[-1] == other[-2 if len(other) > 1 else 0]
    return all(n == m or 1 in (n, m) for n, m in zip(one[::-1], other[::-1], strict=False))
