"""Looks at one optimiser's gradients and weights, and keeps its last finite weights."""

import math
import operator
from dataclasses import dataclass, field
from typing import Any

import torch

from workbench.watching.arrays import nonfinite, offending
from workbench.watching.births import Account, Kind
from workbench.watching.sites import Site
from workbench.watching.tracing.measure import fetch, joined, measurable, sizes

MAX_BACKUP_BYTES = 512_000_000


@dataclass(eq=False)
class Optimised:
    """What is known of one optimiser."""

    site: Site
    """Its first call of `step`."""
    steps: int = 0
    weights: list[torch.Tensor] = field(default_factory=list)
    gradient_norm: float = 0.0
    farewell: Any = None
    """Runs when the script drops the optimiser."""
    _listed: list[torch.Tensor] = field(default_factory=list)
    _backup: list[torch.Tensor] | torch.Tensor | None = None
    """The weights after the latest step that left them finite; flat, if they are small."""

    def look_at_gradients(self, optimiser: torch.optim.Optimizer) -> None:
        listed = [weight for group in optimiser.param_groups for weight in group["params"]]
        if len(listed) != len(self._listed) or any(map(operator.is_not, listed, self._listed)):
            self.weights = list(filter(measurable, listed))
            self._listed, self._backup = listed, None
            self.look_at_weights()
        flat = joined(
            [gradient for weight in self.weights if (gradient := weight.grad) is not None]
        )
        self.gradient_norm = math.inf if flat is None else fetch(torch.linalg.vector_norm(flat))
        if self.gradient_norm == math.inf:
            present = [size for size in self.gradient_sizes() if size]
            self.gradient_norm = math.nan if any(map(math.isnan, present)) else math.hypot(*present)
        if (scale := getattr(optimiser, "grad_scale", None)) is not None:
            self.gradient_norm /= float(scale) or 1.0  # A fused step unscales by itself.

    def gradient_sizes(self) -> list[float | None]:
        """For each weight; None without a gradient."""
        gradients = [gradient_of(weight) for weight in self.weights]
        found = iter(sizes([gradient for gradient in gradients if gradient is not None]))
        return [None if gradient is None else next(found) for gradient in gradients]

    def look_at_weights(self) -> torch.Tensor | None:
        """Returns one that is newly non-finite, or else keeps a copy of them all."""
        flat = joined(self.weights)
        if flat is None or not math.isfinite(fetch(flat.sum())):
            before = self.backed_up()
            for weight, size in zip(self.weights, sizes(self.weights), strict=True):
                # An infinite weight that was so from the start is a mask, or a bound.
                masks = size == math.inf and (not self.steps or nonfinite(before.get(id(weight))))
                if not (math.isfinite(size) or masks):
                    return weight
        if flat is not None:
            self._backup = flat
        elif isinstance(self._backup, list) and self._backup:
            torch._foreach_copy_(self._backup, self.weights)
        elif sum(weight.nbytes for weight in self.weights) <= MAX_BACKUP_BYTES:
            self._backup = [weight.detach().clone() for weight in self.weights]
        return None

    def backed_up(self) -> dict[int, torch.Tensor]:
        """By the id of each weight."""
        kept: Any = self._backup
        if isinstance(kept, torch.Tensor):
            kept = kept.split([weight.numel() for weight in self.weights])
        pairs = zip(self.weights, kept or [], strict=False)
        return {id(weight): copy.view(weight.shape).to(weight) for weight, copy in pairs}

    def take_back(self) -> bool:
        """Undoes a step that spoiled the weights by itself."""
        before = self.backed_up()
        for weight in self.weights if before else ():
            weight.copy_(before[id(weight)])
        return bool(before)


def gradient_of(weight: torch.Tensor) -> torch.Tensor | None:
    gradient = weight.grad
    if gradient is not None and gradient.is_sparse:
        gradient = gradient._values()
    return gradient if measurable(gradient) else None


def step_account(optimiser: Any, weight: torch.Tensor, name: str | None, kind: Kind) -> Account:
    """For a step that made non-finite weights out of finite ones and finite gradients."""
    group = next(g for g in optimiser.param_groups if any(w is weight for w in g["params"]))
    settings = {k: float(v) for k, v in group.items() if k != "params" and hasattr(v, "__float__")}
    gradient = gradient_of(weight)
    largest = 0.0 if gradient is None else float(gradient.abs().max())
    state = optimiser.state.get(weight, {})
    spoiled = [key for key, held in state.items() if measurable(held) and not held.isfinite().all()]
    dtype = str(weight.dtype).removeprefix("torch.")
    if wrong := [key for key, value in settings.items() if not math.isfinite(value)]:
        why, fix = f"its {wrong[0]} is {settings[wrong[0]]}", f"Mend what sets {wrong[0]}."
    elif "eps" in settings and kind == "nan" and not weight.new_tensor(settings["eps"]):
        why = f"its eps of {settings['eps']:g} is 0 in {dtype}, so it divides by 0"
        fix = "Raise eps, or keep the weights in float32 and use autocast."
    elif spoiled:
        why = f"its state ({', '.join(spoiled)}) is not finite in {dtype}"
        fix = "Clip the gradients, and see that any loaded optimiser state is sound."
    else:
        why = f"the update overflows {dtype}, with a learning rate of {settings.get('lr', 0):g}"
        fix = "Lower the learning rate, or clip the gradients."
    evidence = {"parameter": name, "settings": settings, "largest_gradient": largest}
    why = f"The gradient of {name} was finite (at most {largest:.3g}), but {why}."
    return Account(why, fix, evidence | offending(weight))
