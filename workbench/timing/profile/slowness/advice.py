"""The names of some reads and uploads, and what a user can do about each finding."""

from typing import Any

from workbench.timing.profile.slowness.counts import STEP

CONDITION = "a tensor used as a condition"
INTEGER = "a tensor used as an integer"
MASK = "indexing by a boolean mask"
INDICES = "indices from the host"
NUMBER = "a number that is assigned by index"

WAITS_GAIN_LITTLE = (
    "Part of a wait is work that the GPU has to do anyway, so removing one often gains little."
)
GRAPHS_GAIN_WHEN_IDLE = "A graph saves that time only where the GPU is idle meanwhile."
MAY_BE_ON_HOST = "A CPU run does not show where this tensor lives: if on the host, all is well."
FOR_TIMER = (
    "Call `torch.cuda.synchronize()` before both readings, where there is a GPU. "
    "Or time it with two `torch.cuda.Event(enable_timing=True)`, which do not hold up the loop."
)

_IN_LIBRARY = "It is the library's own code, so only a setting of the library can change it."
_KEEP_SHAPES = (
    "Keep the shapes fixed: compute all rows, and choose with `torch.where` or a product."
)
_READ_LATER = (
    "Keep the values in tensors on the device, and read them together once for each update or log."
)
_FOR_READ = {
    CONDITION: "Use `torch.where` in place of the branch, or test once for each update.",
    INTEGER: "Keep the number in Python, or index with a tensor of one dimension.",
    "a distribution's validation": (
        "Once the script works, call `torch.distributions.Distribution."
        "set_default_validate_args(False)`."
    ),
    "torch.normal, which checks its std": (
        "Draw with `rsample()` under `no_grad`, or as `mean + std * torch.randn_like(mean)`."
    ),
    "one_hot without num_classes": "Give `num_classes`.",
    "repeat_interleave without output_size": "Give `output_size`.",
    "multinomial, which checks its input": "Newer releases of torch do not wait here.",
    "synchronize()": "Remove it unless you are timing: a read waits by itself.",
    **dict.fromkeys([MASK, "nonzero", "argwhere", "masked_select"], _KEEP_SHAPES),
    "torch.where with one argument": _KEEP_SHAPES,
    **dict.fromkeys(
        ["unique", "unique_consecutive", "bincount"],
        "Count into a tensor of fixed size with `index_add_`, or do it once for each update.",
    ),
}


def for_reads(rows: list[dict[str, Any]], has_host_environment: bool) -> str:
    fixes = []
    for row in rows:
        if row["cause"] != "validation" and (row.get("library") or row["in_library"]):
            fixes.append(_IN_LIBRARY)
        elif row["needed"]:
            fixes.append("The environment needs one read for its actions. Read them all at once.")
        elif row["what"] in _FOR_READ:
            fixes.append(_FOR_READ[row["what"]])
        elif row["cause"]:
            fixes.append("Torch makes this read itself. Call it less often, if you can.")
        elif has_host_environment and row["every"] == STEP:
            fixes.append(f"{_READ_LATER} If the step needs them, join them to the action's read.")
        else:
            fixes.append(_READ_LATER)
    return " ".join(dict.fromkeys(fixes))


def for_uploads(
    rows: list[dict[str, Any]], is_constant: bool, is_loop: bool, has_host_environment: bool
) -> str:
    first = rows[0]
    if first.get("library") or first["in_library"]:
        return _IN_LIBRARY
    if first["cause"] == "distribution":
        return "Give the distribution tensors that are on the device, and no Python numbers."
    if first["what"] == NUMBER:
        return "Use `index_fill_` or `fill_`, or assign a tensor that is on the device."
    if is_constant:
        return "Its numbers were the same each time. Make the tensor once, before the loop."
    if first["what"] == INDICES:
        return "Make the indices on the device, or upload them once and use that tensor."
    if is_loop:
        return "Stack the pieces on the host, and upload them in one call."
    if has_host_environment:
        return (
            "The observation has to be uploaded. Other data can be gathered on the host and "
            "uploaded once for each update, or joined to the observation."
        )
    return (
        "Make it on the device, as `torch.randn(…, device=device)` does, or once before the loop."
    )


def for_operations(
    every: str, is_loop: bool, is_own: bool, has_waits: bool, has_host_environment: bool
) -> str:
    if not is_own:
        return "They are a library's. See whether it has a setting to compile its networks."
    part = "the policy's part of a step" if has_host_environment else "the step"
    fix = f"give {part if every == STEP else 'the update'} to `torch.compile`, or to a CUDA graph."
    fix = f"If this line is in a loop, do all its rows in one call. Else {fix}" if is_loop else fix
    waits = " A graph cannot hold a read or an upload, so remove those first." * has_waits
    return f"{fix[0].upper()}{fix[1:]}{waits}"


def for_recompile(reason: str, is_repeated: bool) -> str:
    if not is_repeated:
        return "A few forms of one function cost only their compilation."
    if "size mismatch" in reason or "size()" in reason:
        return "Pad the input to one shape, or compile with `dynamic=True`."
    return "Keep what changes in a tensor, or outside the compiled function."
