"""shape.mismatch: the script failed because an operation's shapes do not fit."""

import re
from pathlib import Path
from typing import Any

from workbench.core.findings import Finding
from workbench.watching.arrays import is_array, shape_text
from workbench.watching.failure import Failure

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


def is_about_shapes(failure: Failure) -> bool:
    words = str(failure.error)
    if not isinstance(failure.error, RuntimeError | ValueError | IndexError):
        return False
    return bool(_ABOUT_SHAPES.search(words)) and not _OUT_OF_RANGE.search(words)


def named_operands(failure: Failure) -> list[tuple[str, Any]]:
    """From the innermost frame that names two arrays, or else one."""
    frames = [[pair for pair in found if is_array(pair[1])] for found in failure.operands()]
    return next((found for found in frames if len(found) >= 2), None) or next(
        filter(None, frames), []
    )


def mismatch(
    failure: Failure, op: str | None, operands: list[dict[str, Any]], step: int
) -> Finding:
    operands = operands[:4]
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
    return Finding(
        "shape.mismatch", "error", message, fix, site.where(step), evidence | site.describe()
    )


def with_origin(operand: dict[str, Any]) -> str:
    words = f"{operand.get('name') or ''} {shape_text(operand['shape'])}".strip()
    if operand.get("file"):
        words += f" (from {Path(operand['file']).name}:{operand['line']})"
    return words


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
