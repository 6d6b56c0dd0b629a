"""The sentinel at each optimiser step: gradients before it, and weights after it."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch

from workbench.watching.arrays import offending
from workbench.watching.births import Account, Kind
from workbench.watching.sites import Site
from workbench.watching.tracing.measure import measurable, sizes

MAX_BACKUP_BYTES = 512_000_000


@dataclass(eq=False)
class Optimised:
    """What is known of one optimiser."""

    site: Site
    """Its first call of `step`."""
    steps: int = 0
    weights: list[torch.Tensor] = field(default_factory=list)
    gradient_sizes: list[float | None] = field(default_factory=list)
    """For each weight, at the latest step; None without a gradient."""
    _backup: list[torch.Tensor] = field(default_factory=list)

    def look_at_gradients(self, optimiser: torch.optim.Optimizer) -> None:
        weights = [w for group in optimiser.param_groups for w in group["params"]]
        if len(weights) != len(self.weights) or any(map(_differ, weights, self.weights)):
            self.weights, self._backup = [w for w in weights if measurable(w)], []
        gradients = [gradient_of(weight) for weight in self.weights]
        found = iter(sizes([gradient for gradient in gradients if gradient is not None]))
        self.gradient_sizes = [None if g is None else next(found) for g in gradients]

    @property
    def gradient_norm(self) -> float:
        present = [size for size in self.gradient_sizes if size]
        return math.nan if any(map(math.isnan, present)) else math.hypot(*present)

    def back_up(self) -> None:
        """So that a step which spoils the weights by itself can be taken back."""
        if self._backup and _alike(self._backup[0], self.weights[0]):
            torch._foreach_copy_(self._backup, self.weights)
        elif sum(weight.nbytes for weight in self.weights) <= MAX_BACKUP_BYTES:
            self._backup = [weight.detach().clone() for weight in self.weights]

    def backed_up(self) -> dict[int, torch.Tensor]:
        return {id(w): kept for w, kept in zip(self.weights, self._backup, strict=False)}

    def take_back(self) -> bool:
        if self._backup:
            torch._foreach_copy_(self.weights, self._backup)
        return bool(self._backup)


def _differ(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one is not other


def _alike(one: torch.Tensor, other: torch.Tensor) -> bool:
    return (one.shape, one.dtype, one.device) == (other.shape, other.dtype, other.device)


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
