"""Follows a draw of noise to where it is added to a network's output, and counts its rows."""

import math
from functools import partial

import numpy as np
import torch

from workbench.watching.backends.torch.tape import Entry, memory_of
from workbench.watching.backends.torch.tensors import measurable
from workbench.watching.backends.torch.update import is_weight
from workbench.watching.learning.blame import Blame, nearest
from workbench.watching.rules.distributions.checks import Fault, Verdicts
from workbench.watching.rules.distributions.flow import (
    GAUSSIAN_DRAWS,
    PRODUCTS,
    Flow,
    elementwise,
    reshapes,
)
from workbench.watching.sites import Site

DRAWS = {*GAUSSIAN_DRAWS, "rand", "rand_like", "uniform", "exponential"}
_COPIES = {"repeat", "copy"}
_NEAR_STEP = 30


def _distinct(tensor: torch.Tensor) -> int:
    """Its number of elements, without those that only repeat others through a stride of 0."""
    return math.prod(n for n, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)


def follow_noise(flow: Flow, draw: Entry) -> Verdicts:
    """Judges whether each row that the draw is added to gets noise of its own."""
    carried = {memory_of(draw.outputs[0]): (draw.outputs[0].numel(), draw)}
    """By memory: how many independent numbers it holds, and the operation that made them so few."""
    for entry in flow.after(draw):
        noise = next((tensor for tensor in entry.inputs if memory_of(tensor) in carried), None)
        if noise is None or entry.op.view:
            continue
        if any(map(is_weight, entry.inputs)):  # a weight's first values, or a noisy layer's noise
            return
        count, narrowest = carried[memory_of(noise)]
        if _distinct(noise) < count:
            count, narrowest = _distinct(noise), flow.source(noise, entry) or entry
        output = entry.outputs[0]
        others = [t for t in entry.inputs if t is not noise and t.numel() == output.numel()]
        is_batch = output.dim() > 1 and output.numel() > output.shape[-1]
        if is_batch and entry.op.name in ("add", "sub", "addcmul") and others:
            if _is_output(flow, flow.source(others[0], entry)) and not _is_hidden(flow, entry):
                if count == output.numel():
                    yield None
                elif count in (1, output.shape[-1]):
                    yield _shared(narrowest, entry, count)
            return
        if is_batch and others and count < output.numel():
            # A Gaussian may be scaled by each row's deviation. Anything else mixes or augments.
            scale = flow.read(others[0], entry)
            if draw.op.name not in GAUSSIAN_DRAWS or scale is None or not (scale > 0).all():
                continue
        if output.is_floating_point() and (elementwise(entry) or entry.op.name in _COPIES):
            carried[memory_of(output)] = count, narrowest


def _is_output(flow: Flow, entry: Entry | None) -> bool:
    """Whether it gives a layer's result, perhaps squashed and rescaled, but without noise."""
    while entry and elementwise(entry):
        whole = [t for t in entry.inputs if _distinct(t) >= entry.outputs[0].numel()]
        if len(whole) != 1 or flow.draw_of(whole[0]):
            return False
        entry = flow.source(whole[0], entry)
    # A noisy layer multiplies by a matrix that is computed, or has noise on its input.
    if entry is None or not any(weight.dim() > 1 for weight in flow.weights_of(entry)):
        return False
    return entry.op.name in PRODUCTS


def _is_hidden(flow: Flow, entry: Entry) -> bool:
    """Whether the sum goes straight into another layer, or has more noise added to it."""
    for reader in flow.descendants(entry, flow.after(entry), reshapes):
        if reader.op.name in (*PRODUCTS, "relu"):
            return True
        if reader.op.name == "add":
            parts = flow.behind([flow.source(t, reader) for t in reader.inputs], elementwise, 6)
            later = [t for part in (reader, *parts) if part is not entry for t in part.inputs]
            size = entry.outputs[0].numel()
            if any(t.numel() == size and _distinct(t) == size and flow.draw_of(t) for t in later):
                return True
    return False


def _shared(narrowest: Entry, entry: Entry, count: int) -> Fault:
    shape = list(entry.outputs[0].shape)
    rows = math.prod(shape[:-1])
    message = (
        f"Noise of only {count:,} random number{'s' * (count > 1)} is added at {entry.site.label} "
        f"to a network's output of shape {shape}. All {rows:,} rows get the same draw, so its "
        f"average over them is {math.sqrt(rows):.3g} times as large as that of independent noise."
    )
    fix = "Draw it with the shape of the whole batch, as torch.randn_like(output) does."
    evidence = {"numbers": count, "shape": shape, "added": entry.site.describe()}
    return Fault("shared", "warning", message, fix, narrowest.site, evidence)


class NoiseOutsideTorch:
    """Compares a batch of actions with the network's output, since NumPy's draws are not traced."""

    def __init__(self) -> None:
        self._offsets: dict[int, float] = {}
        """By dimension: what was last seen to be added to all rows. A fixed shift is no noise."""

    def judge(self, flow: Flow, actions: np.ndarray, step: Site) -> Verdicts:
        latest = (entry for entry in reversed(flow.tape.entries[-_NEAR_STEP:]) if entry.outputs)
        last = next((e for e in latest if e.outputs[0].shape == actions.shape), None)
        made = last and (flow.origin(last.args[0], last) if reshapes(last) else last)
        if not (last and made and _is_output(flow, made)) or made.op.writes:
            return
        if "out" in made.kwargs or not all(map(measurable, made.inputs)):
            return
        # NumPy may have added the noise in place, to the very memory of the result.
        outputs = made.op.run(*made.args, **made.kwargs).cpu().double().numpy()
        if outputs.shape != actions.shape:
            return
        added = actions - outputs
        same = (np.ptp(added, axis=0) < 1e-6) & (np.ptp(outputs, axis=0) > 1e-3)
        offsets = {int(axis): float(added[0, axis]) for axis in np.flatnonzero(same)}
        moved = [abs(size - self._offsets.get(axis, size)) for axis, size in offsets.items()]
        self._offsets |= {axis: size for axis, size in offsets.items() if abs(size) > 1e-4}
        if max(moved, default=0) > 1e-4 and any(abs(size) > 1e-4 for size in offsets.values()):
            message = (
                f"Between {last.site.label} and the step at {step.label}, the actions of all "
                f"{len(actions):,} environments get the same noise, here "
                f"{max(offsets.values(), key=abs):+.3g}. So they all explore in one direction."
            )
            fix = "Draw the noise with the shape of the whole batch of actions."
            evidence = {"shape": list(actions.shape), "added": step.describe()}
            axis = max(offsets, key=lambda each: abs(offsets[each]))
            locate = partial(_line_that_drew, offsets[axis], actions[:, axis].astype(float))
            yield Fault("shared", "warning", message, fix, last.site, evidence, locate=locate)


def _line_that_drew(noise: float, noisy: np.ndarray, blame: Blame) -> Site | None:
    """The first statement before this step to write that noise, or actions that have it."""
    since = blame.marks[-2][0] if len(blame.marks) > 1 else len(blame.statements)
    for statement in blame.statements[since:]:
        for values in blame.written(statement):
            has_actions = (nearest(np.sort(values), noisy, 1e-6) >= 0).all()
            if has_actions or (np.abs(values[:64] - noise) < 1e-6).any():
                return statement.site
    return None
