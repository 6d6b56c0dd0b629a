"""Why an operation gave a non-finite result, told from the values that went in."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from workbench.watching.arrays import offending, shape_text
from workbench.watching.origins import WORDS, Explanation, Kind, Origin

_LOGS = {"log", "log2", "log10", "log1p", "xlogy", "logit", "lgamma", "digamma"}
_SPREADS = {"std", "var", "std_mean", "var_mean"}
_ROOTS = {"sqrt", "rsqrt", "pow"}
_NORMS = {"linalg_vector_norm", "norm", "hypot", "_cdist_forward", "_euclidean_dist"}
_INVERSES = {"atanh", "acos", "asin", "acosh", "erfinv"}
_SOFTMAXES = {"_softmax", "_log_softmax", "softmax", "log_softmax", "logsumexp"}
_GROWING = {"exp", "expm1", "exp2", "cosh", "sinh", "pow", "softplus"}

_MASK_FIX = (
    "Mask with a large finite number such as torch.finfo(dtype).min, or replace the masked "
    "entries before they are multiplied."
)
_BRANCH_FIX = (
    "Make the input safe before the operation, not the result after it: "
    "f(torch.where(valid, x, safe_value)), or select the valid rows first."
)


def explain_forward(
    op: str,
    inputs: Sequence[torch.Tensor],
    numbers: Sequence[float],
    output: torch.Tensor | None,
    kind: Kind,
    constant: Kind | None,
    cause: Origin | None,
) -> Explanation:
    evidence = _evidence(inputs, output, kind)
    at = [item["value"] for item in evidence["inputs"] if "value" in item]
    if constant:
        why = f"This line writes {WORDS[constant]} as a constant."
        fix = "Keep those entries out of what follows, or write a finite number."
    elif cause:
        why, fix = _from_mask(op, cause)
    else:
        why, fix = _forward_reason(op, inputs, [*at, *numbers], output)
    return Explanation(f"{why} {_extent(evidence)}".strip(), fix, evidence)


def explain_backward(
    op: str,
    inputs: Sequence[torch.Tensor],
    incoming: torch.Tensor | None,
    gradient: torch.Tensor,
    kind: Kind,
) -> Explanation:
    evidence = _evidence(inputs, gradient, kind)
    unused = False
    if incoming is not None and not incoming.is_meta:
        if incoming.shape == gradient.shape and evidence.get("indices"):
            evidence["incoming_gradient"] = float(incoming[tuple(evidence["indices"][0])])
            unused = evidence["incoming_gradient"] == 0
        else:
            unused = bool((incoming == 0).any())
    stained = any(item.get("nonfinite") for item in evidence["inputs"])
    if unused and (stained or kind == "nan") and op not in _SPREADS | _NORMS:
        why = (
            "The result here is masked out later (the unselected branch of a `where`, or padding), "
            "but its derivative is not finite, and 0 times that is NaN."
        )
        fix = _BRANCH_FIX
    elif op in _SPREADS:
        why = "The deviation is 0 or undefined, and its derivative divides by it."
        fix = "Use (x.var() + 1e-8).sqrt(), and skip batches of one element."
    elif op in _ROOTS | _NORMS:
        why = "The result is finite, but a root's derivative is infinite at 0."
        fix = "Add a small number under the root, as in (x + 1e-8).sqrt(), or use the square."
    elif op in _INVERSES:
        why = f"The derivative of {op} is infinite at ±1."
        fix = "Clamp the input strictly inside its range first, as to ±(1 − 1e-6)."
    elif stained:
        why, fix = "An input is not finite, and enters the derivative.", _BRANCH_FIX
    else:
        why = f"The loss is finite, but the derivative of {op} is not at these inputs."
        fix = "Keep the inputs away from where the derivative is undefined or overflows."
    return Explanation(f"{why} {_extent(evidence)}".strip(), fix, evidence)


def _from_mask(op: str, cause: Origin) -> tuple[str, str]:
    origin = f"the infinity from {cause.site.label}"
    if op == "mul":
        return f"0 × ∞ is NaN: {origin} is multiplied by 0.", _MASK_FIX
    if op in _SOFTMAXES or op == "sub":
        why = f"∞ − ∞ is NaN, with {origin}: a row may have every entry masked."
        return why, f"Leave at least one entry of each row unmasked. {_MASK_FIX}"
    return f"{op} turns {origin} into NaN.", _MASK_FIX


def _forward_reason(
    op: str, inputs: Sequence[torch.Tensor], at: list[float], output: torch.Tensor | None
) -> tuple[str, str]:
    first = f"{at[0]:.6g}" if at else "its input"
    dtype = str(output.dtype).removeprefix("torch.") if output is not None else "its type"
    if op.startswith("lift_fresh"):
        why = "The NumPy or Python data that becomes a tensor here is not finite already."
        return why, "Check the code that computes it, which is outside torch and so not traced."
    if inputs and inputs[0].numel() == 0:
        return f"{op} of no elements is undefined.", "Skip this when nothing is selected."
    if op in _SPREADS and output is not None and inputs[0].numel() <= output.numel():
        why = "The deviation of one element is undefined: it divides by n − 1."
        return why, "Skip normalising a batch of one, or drop the last short minibatch."
    if op in _LOGS:
        why = f"It takes the logarithm of {first}."
        fix = "Clamp the argument above 0, add an epsilon, or use log_softmax or softplus."
        if op == "log" and at and at[0] == 0:
            fix += (
                " For a masked action log_softmax gives −∞ too: take the entropy from "
                "Categorical.entropy(), or mask with torch.finfo(dtype).min as well."
            )
        return why, fix
    if op in _INVERSES:
        why = f"{op} is infinite at ±1 and undefined beyond; the input is {first}."
        return why, "Keep the value from before tanh, or clamp to ±(1 − 1e-6) first."
    if op in ("div", "reciprocal", "rsqrt", "remainder", "fmod") and 0 in at[-2:]:
        why = "It divides 0 by 0." if at[:2] == [0, 0] else "It divides by 0."
        return why, "Add a small number to the divisor, or clamp it away from 0."
    if op in _ROOTS and at and at[0] < 0 and (op != "pow" or at[-1] % 1):
        return f"It takes a root of {first}.", "Clamp the argument to 0 or more."
    if op == "pow" and at and at[0] == 0:
        return "It raises 0 to a negative power.", "Add a small number to the base."
    if op in ("_to_copy", "to", "copy"):
        return f"{first} does not fit in {dtype}.", "Scale the values, or keep a wider type."
    if op in _GROWING:
        why = f"{op} of {first} overflows {dtype}."
        return why, "Clamp the argument, subtract the maximum first, or stay with logarithms."
    why = f"{op} overflows {dtype}, or is undefined, at these finite inputs."
    return why, "Find out why the inputs grew so large: the learning rate, or unscaled data."


def _evidence(
    inputs: Sequence[torch.Tensor], output: torch.Tensor | None, kind: Kind
) -> dict[str, Any]:
    evidence = {} if output is None or output.is_meta else offending(output, kind)
    index = next(iter(evidence.get("indices", [])), None)
    return evidence | {"inputs": [_described(value, output, index) for value in inputs]}


def _described(value: torch.Tensor, output: Any, index: list[int] | None) -> dict[str, Any]:
    described: dict[str, Any] = {
        "shape": list(value.shape),
        "dtype": str(value.dtype).removeprefix("torch."),
    }
    if value.is_meta or value.numel() == 0:
        return described
    finite = value[value.isfinite()]
    described["nonfinite"] = value.numel() - finite.numel()
    if finite.numel():
        described |= {"min": float(finite.min()), "max": float(finite.max())}
    pairs = zip(
        reversed(value.shape), reversed(output.shape) if index is not None else (), strict=False
    )
    if value.numel() == 1:
        described["value"] = float(value)
    elif index and value.dim() <= output.dim() and all(n in (1, m) for n, m in pairs):
        described["value"] = float(value.broadcast_to(output.shape)[tuple(index)])
    return described


def _extent(evidence: dict[str, Any]) -> str:
    shape = evidence.get("shape")
    if not shape or not evidence["indices"]:
        return ""
    count, first = evidence["count"], shape_text(evidence["indices"][0])
    return f"{count:,} of {math.prod(shape):,} values in {shape_text(shape)}, the first at {first}."
