"""Looks at one optimiser's gradients and weights, and can take its latest step back."""

import math
import operator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from workbench.watching.arrays import offending
from workbench.watching.backends.torch import private
from workbench.watching.backends.torch.tensors import (
    dense,
    fetch,
    joined,
    measurable,
    sizes,
    values_of,
)
from workbench.watching.origins import Explanation, Kind
from workbench.watching.sites import Site

MAX_BACKUP_BYTES = 512_000_000
# An update whose terms all stay below this share of the largest number cannot have overflowed.
_FAR_FROM_OVERFLOW = 0.01


class Change(NamedTuple):
    """A weight that holds a NaN, or a new infinity, after a step."""

    weight: torch.Tensor
    values: torch.Tensor
    before: torch.Tensor | None
    """Its values before the step, unless they were too many to keep."""
    by_step: bool


@dataclass(eq=False)
class OptimiserRecord:
    """What the watcher knows of one optimiser: its weights, their gradients and their backup."""

    site: Site
    """Its first call of `step`."""
    steps: int = 0
    weights: list[torch.Tensor] = field(default_factory=list)
    """Those that can be read."""
    gradient_norm: float = 0.0
    has_gradients: bool = False
    unreadable: torch.Tensor | None = None
    """A weight that learns, or a gradient, whose values cannot be read."""
    all_learn: int | None = None
    """How many weights it had, once each that requires a gradient has had one."""
    look_at: int = 0
    """The next of its steps that must be looked at closely. A listener may bring it forward."""
    is_plain: bool = True
    """Whether its weights are ordinary tensors, and so are their own `values`."""
    finaliser: Any = None
    """Runs when the script drops the optimiser."""
    _listed: list[torch.Tensor] = field(default_factory=list)
    _others: list[torch.Tensor] = field(default_factory=list)
    _backup: list[torch.Tensor] | torch.Tensor | None = None
    """The weights before the step under way, or as last seen; flat, if they are small."""
    _finite: torch.Tensor | None = None
    """A flat copy from after the latest step that left them all finite, if they are small."""
    _sizes: list[float] = field(default_factory=list)
    """Their norms before the step, in place of a backup that would be too large."""
    _state: dict[Any, Any] | None = None

    @property
    def values(self) -> list[Any]:
        """The weights as ordinary tensors. Not kept, since FSDP may replace a shard."""
        return self.weights if self.is_plain else list(map(values_of, self.weights))

    def look_at_gradients(self, optimiser: torch.optim.Optimizer) -> None:
        listed = weights_of(optimiser)
        if len(listed) != len(self._listed) or any(map(operator.is_not, listed, self._listed)):
            self.weights = [weight for weight in listed if measurable(values_of(weight))]
            self._others = [weight for weight in listed if values_of(weight) is None]
            self.is_plain = all(map(measurable, self.weights))
            self._listed, self._backup, self._finite = listed, None, None
        gradients = [gradient for weight in self.weights if (gradient := weight.grad) is not None]
        self.has_gradients = bool(gradients)
        usual = self.is_plain and set(map(type, gradients)) == {torch.Tensor}
        flat = joined(gradients) if usual else None
        self.gradient_norm = math.inf if flat is None else fetch(torch.linalg.vector_norm(flat))
        if self.gradient_norm == math.inf:
            present = [size for size in self.gradient_sizes() if size]
            self.gradient_norm = math.nan if any(map(math.isnan, present)) else math.hypot(*present)
        if (scale := getattr(optimiser, "grad_scale", None)) is not None:
            self.gradient_norm /= float(scale) or 1.0  # A fused step unscales by itself.
        hidden = [weight for weight in self._others if weight.grad is not None]
        if flat is None:
            hidden += [gradient for gradient in gradients if _gradient_values(gradient) is None]
        self.unreadable = hidden[0] if hidden else None

    def gradient_sizes(self) -> list[float | None]:
        """For each weight; None without a gradient."""
        gradients = [gradient_of(weight) for weight in self.weights]
        found = iter(sizes([gradient for gradient in gradients if gradient is not None]))
        return [None if gradient is None else next(found) for gradient in gradients]

    def back_up(self, optimiser: torch.optim.Optimizer, in_danger: bool) -> None:
        """Copies the weights just before a step, since the script may have changed them.

        A step `in_danger` has a non-finite gradient. That is rare, so all is copied, to the CPU.
        """
        values = self.values
        if (flat := joined(values)) is not None:
            self._backup = flat
        elif sum(value.nbytes for value in values) > MAX_BACKUP_BYTES:
            self._backup = list(map(_copied, values)) if in_danger else None
            self._sizes = [] if in_danger else sizes(values)
        elif isinstance(self._backup, list) and _shapes(self._backup) == _shapes(values) != []:
            private.copy_each(self._backup, values)
        else:
            self._backup = [value.detach().clone() for value in values]
        self._state = None
        if in_danger:
            self._state = {
                key: {name: (held, _copied(values_of(held))) for name, held in state.items()}
                for key, state in optimiser.state.items()
                if isinstance(state, dict)
            }

    def changes(self) -> list[Change]:
        """Looks at the weights after a step. An infinity that was there before is a mask."""
        values = self.values
        flat = joined(values)
        if flat is not None and math.isfinite(fetch(flat.sum())):
            self._backup = self._finite = flat
            return []
        found, backup = [], None
        for i, size in enumerate(sizes(values)):
            if math.isfinite(size):
                continue
            backup = backup or self.backed_up()
            now, old = values[i], backup.get(id(self.weights[i]))
            if old is None:
                earlier = self._sizes[i] if i < len(self._sizes) else 0.0
                by_step = math.isfinite(earlier) or math.isnan(size) != math.isnan(earlier)
            else:
                by_step = bool((now.isnan() & ~old.isnan() | now.isinf() & old.isfinite()).any())
            if by_step or math.isnan(size):
                found.append(Change(self.weights[i], now, old, by_step))
        return found

    def has_moved(self) -> bool:
        """Whether the step under way changed a weight. Ask it before `changes`."""
        before = self.backed_up()
        pairs = zip(self.weights, self.values, strict=True)
        return not before or not all(torch.equal(now, before[id(w)]) for w, now in pairs)

    def spoiled_state(self, optimiser: torch.optim.Optimizer) -> list[str]:
        """Names the parts of the optimiser's state that the step made non-finite."""
        names = set()
        for key, state in optimiser.state.items():
            for name, held in state.items() if isinstance(state, dict) else ():
                old = (self._state or {}).get(key, {}).get(name, (None, None))[1]
                if not _is_finite(held) and _is_finite(old):
                    names.add(str(name))
        return sorted(names)

    def backed_up(self) -> dict[int, torch.Tensor]:
        """By the id of each weight."""
        return self._by_weight(self._backup)

    def last_finite(self) -> dict[int, torch.Tensor]:
        """As `backed_up`, but older where the script itself wrote NaN before the step."""
        latest = self.backed_up()
        sound = {key: kept for key, kept in latest.items() if not kept.isnan().any()}
        return latest | self._by_weight(self._finite) | sound

    def _by_weight(self, kept: Any) -> dict[int, torch.Tensor]:
        values = self.values
        if isinstance(kept, torch.Tensor):
            kept = kept.split([value.numel() for value in values])
        rows = zip(self.weights, values, kept or [], strict=False)
        return {id(weight): copy.view(now.shape).to(now) for weight, now, copy in rows}

    def take_back(self, optimiser: torch.optim.Optimizer) -> bool:
        """Undoes the step, and returns whether there was a backup to do it with."""
        before = self.backed_up()
        for weight, now in zip(self.weights, self.values, strict=True) if before else ():
            now.copy_(before[id(weight)])
        for key in list(optimiser.state) if self._state is not None else ():
            if self._state and key in self._state:
                for name, (held, copy) in self._state[key].items():
                    if copy is not None and (now := values_of(held)) is not None:
                        now.copy_(copy)
                    optimiser.state[key][name] = held
            elif isinstance(optimiser.state[key], dict):
                del optimiser.state[key]
        return bool(before)

    def end_step(self) -> None:
        self._state = None


def weights_of(optimiser: Any) -> list[torch.Tensor]:
    return [weight for group in optimiser.param_groups for weight in group["params"]]


def gradient_of(weight: torch.Tensor) -> torch.Tensor | None:
    gradient = None if weight.grad is None else _gradient_values(weight.grad)
    return gradient if measurable(gradient) else None


def kind_of_tensor(tensor: torch.Tensor) -> str:
    """Names what is unusual about a tensor that cannot be read."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return type(tensor).__name__
    if tensor.is_meta or tensor.is_nested:
        return "meta" if tensor.is_meta else "nested"
    return str(tensor.dtype if dense(tensor) else tensor.layout)


def _gradient_values(gradient: torch.Tensor) -> torch.Tensor | None:
    plain = type(gradient) is torch.Tensor
    return values_of(private.sparse_values(gradient) if plain and gradient.is_sparse else gradient)


def _copied(values: torch.Tensor | None) -> Any:
    return None if values is None else values.detach().to("cpu", copy=True)


def _shapes(tensors: list[torch.Tensor]) -> list[Any]:
    return [(tensor.shape, tensor.dtype) for tensor in tensors]


def _is_finite(held: Any) -> bool:
    values = values_of(held)
    return not measurable(values) or bool(values.isfinite().all())


def explain_step(
    optimiser: Any, change: Change, name: str | None, kind: Kind
) -> Explanation | None:
    """Explains a step that made non-finite weights out of finite gradients.

    Gives None if a hook or a subclass evidently wrote −∞ on purpose, to rule an action out.
    """
    weight, values = change.weight, change.values
    group = next(g for g in optimiser.param_groups if any(w is weight for w in g["params"]))
    settings = {k: float(v) for k, v in group.items() if k != "params" and hasattr(v, "__float__")}
    gradient = gradient_of(weight)
    largest = 0.0 if gradient is None else float(gradient.abs().max())
    state = optimiser.state.get(weight, {})
    spoiled = [key for key, held in state.items() if not _is_finite(held)]
    dtype = str(values.dtype).removeprefix("torch.")
    if wrong := [key for key, value in settings.items() if not math.isfinite(value)]:
        why, fix = f"its {wrong[0]} is {settings[wrong[0]]}", f"Mend what sets {wrong[0]}."
    elif change.before is not None and (change.before.isinf() & values.isnan()).any():
        why = "the weight held an infinity, which the update turned into NaN"
        fix = "Turn weight decay off for it, or mask with a large finite number."
    elif "eps" in settings and not values.new_tensor(settings["eps"]):
        why = f"its eps of {settings['eps']:g} is 0 in {dtype}, so it divides by 0"
        fix = "Raise eps, or keep the weights in float32 and use autocast."
    elif spoiled:
        why = f"its state ({', '.join(spoiled)}) is not finite in {dtype}"
        fix = "Clip the gradients, and see that any loaded optimiser state is sound."
    elif _is_mask(change, settings, [gradient, *map(values_of, state.values())]):
        return None
    else:
        why = f"the update overflows {dtype}, with a learning rate of {settings.get('lr', 0):g}"
        fix = "Lower the learning rate, or clip the gradients."
    evidence = {"parameter": name, "settings": settings, "largest_gradient": largest}
    why = f"The gradient of {name} was finite (at most {largest:.3g}), but {why}."
    return Explanation(why, fix, evidence | offending(values))


def _is_mask(change: Change, settings: dict[str, float], terms: list[Any]) -> bool:
    """Whether only a part of it became −∞, in a step that was far too small to overflow."""
    values, before = change.values, change.before
    if before is None or not (values < math.inf).all() or not values.isfinite().any():
        return False
    weight = float(before.nan_to_num(0, 0, 0).abs().max())
    term = max([weight, *(float(each.abs().max()) for each in terms if measurable(each))])
    rate = max(1.0, abs(settings.get("lr", 1.0))) * max(1.0, settings.get("weight_decay", 0.0))
    return rate * term < _FAR_FROM_OVERFLOW * torch.finfo(values.dtype).max
