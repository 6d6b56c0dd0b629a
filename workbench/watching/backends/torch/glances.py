"""What the resting hooks do at an update: they read the loss and the gradient's norm, and no more.

That is enough, because a step of one of torch's plain optimisers with a finite gradient and
ordinary settings cannot spoil the weights. Whatever is unlike the earlier updates is handed back
to the close hooks in `losses.py` and `steps.py`, before it happens.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from typing import Any

import torch

from workbench.watching.arrays import on_gpu
from workbench.watching.attention import STRIDE
from workbench.watching.backends.torch import private
from workbench.watching.backends.torch.optimisers import OptimiserRecord, gradient_of
from workbench.watching.backends.torch.recorder import Recorder
from workbench.watching.backends.torch.tensors import capturing, joined, stacked_norms, unobserved
from workbench.watching.backends.torch.tracing import Tracing
from workbench.watching.context import Context
from workbench.watching.curves import DENSE_POINTS
from workbench.watching.events import Measurement, PassesCounted, RestingStep
from workbench.watching.instances import address
from workbench.watching.sites import Site, here

_FIRST_STEPS = 64
"""So many of an optimiser's first steps are all looked at closely."""
_POINTS_APART, _PASSES_AT_ONCE = 15, 64
_MOST_LINES, _MOST_UNREAD_LOSSES = 1000, 64
_PLAIN = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.RMSprop)
_WIDE = (torch.float32, torch.float64, torch.bfloat16)
_HIGHEST_RATE = 1.0
# Below a millionth of the rate at the last close look, a rate may count as 0.
_LOWEST_SHARE = 1e-6


@dataclass(slots=True)
class _Level:
    """How large a loss or a gradient has been. One that doubles is looked at closely."""

    series: str
    site: Site
    limit: float = 2.0
    until_point: int = 0
    """How many more values pass before one is plotted."""
    passes: int = 0

    def raise_to(self, size: float) -> None:
        if self.limit < size < math.inf:
            self.limit = 2 * size


@dataclass(slots=True)
class Habit:
    """An optimiser as it was at its last close look."""

    record: OptimiserRecord
    level: _Level
    groups: list[dict[str, Any]]
    """Copies of its groups, with their lists of weights."""
    state: int = 0
    """The address of its state, which loading a checkpoint replaces; 0 if it may not rest."""
    lowest_rates: list[float] = field(default_factory=list)
    gradients: int | None = None
    """How many weights had a gradient, if some have yet to get their first."""
    is_small: bool = False
    needs_deferred: bool = False
    """Whether it is on a GPU, or its rates or its gradients' scale may be tensors."""
    is_safe: bool = False
    """Whether a finite gradient is sure to leave its weights finite."""


class Glances:
    """Each `at_` method returns whether all is as usual; if not, the caller must look closely."""

    def __init__(self, context: Context, tracing: Tracing, recorder: Recorder) -> None:
        self._clock, self._emit = context.clock, context.events.emit
        self._deferred, self._wanted = context.deferred, context.events.wanted
        self._tells_of_steps = False
        """Whether anything listens to `RestingStep`."""
        self._schedule, self._learning = tracing.schedule, tracing.models.learning
        self._recent = recorder.recent
        self._losses: dict[Any, _Level] = {}
        self._by_size: dict[int, _Level | None] = {}
        """Looking a line up is slow. So a loss goes by its graph's size, if that is its own."""
        self._habits: dict[int, Habit] = {}
        self._unread = 0
        self.loss, self.loss_site = 0.0, Site()
        """The latest that has been read."""
        self.on_late_loss: Callable[[float, Site, bool], None]
        """Told of an unusual loss that was on a GPU, and so was read only at the step."""
        context.patches.later(self._habits.clear)

    def learn_loss(self, value: float, site: Site, accumulates: bool) -> None:
        """Call it for each loss that is looked at closely."""
        self.loss, self.loss_site = value, site
        if site.key not in self._losses and len(self._losses) < _MOST_LINES:
            self._losses[site.key] = _Level(f"loss@{site.label}", site)
        if level := self._losses.get(site.key):
            level.raise_to(abs(value))
            if accumulates:
                self._count(level)
            size, known = self._schedule.size, self._by_size
            if len(known) < _MOST_LINES and known.setdefault(size, level) is not level:
                known[size] = None

    def at_loss(self, loss: Any, accumulates: bool) -> bool:
        # This and `at_step` call few functions: in a training loop's cold caches, each costs 2 µs.
        if type(loss) is not torch.Tensor or loss.numel() != 1:
            return False
        if private.count_modes() or private.in_functorch() or private.graph_task() != -1:
            return False
        level = self._by_size.get(self._schedule.size) or self._losses.get(here().key)
        if level is None:
            return False
        if loss.is_cuda or loss.is_mps or loss.is_xpu:
            if self._unread >= _MOST_UNREAD_LOSSES or capturing():
                return False
            self._unread += 1
            self._deferred.read(loss.detach().clone(), partial(self._see_late, level, accumulates))
        elif not self._take(level, loss.item(), accumulates):
            return False
        self._schedule.on_update(False)
        return True

    def at_replayed_loss(self, loss: torch.Tensor, site: Site) -> None:
        """Takes a loss that a CUDA graph has just computed and differentiated."""
        if site.key not in self._losses:
            self._losses[site.key] = _Level(f"loss@{site.label}", site)
        self._deferred.read(loss.clone(), partial(self._see_late, self._losses[site.key], True))

    def _see_late(self, level: _Level, accumulates: bool, values: Any) -> None:
        value, self._unread = values.item(), 0
        if not self._take(level, value, accumulates):
            self.on_late_loss(value, level.site, accumulates)

    def _take(self, level: _Level, value: float, accumulates: bool) -> bool:
        """Takes a loss, unless it is unusual."""
        if not abs(value) <= level.limit:
            return False
        self.loss, self.loss_site = value, level.site
        if accumulates:
            self._count(level)
            level.until_point -= 1
            if level.until_point < 0:
                self._plot(level, value)
        return True

    def _count(self, level: _Level) -> None:
        level.passes += 1
        if not level.passes % _PASSES_AT_ONCE:
            with unobserved():
                self._emit(PassesCounted(level.site, _PASSES_AT_ONCE))

    def _plot(self, level: _Level, value: float) -> None:
        level.until_point = 0 if self._clock.step < DENSE_POINTS else _POINTS_APART - 1
        self._emit(Measurement(level.series, self._clock.step, value))

    def learn_step(self, optimiser: Any, record: OptimiserRecord) -> None:
        """Call it after a step that was looked at closely, and was sound."""
        known = self._habits.get(address(optimiser))
        level = known.level if known else _Level(f"grad_norm@{record.site.label}", record.site)
        level.raise_to(record.gradient_norm)
        record.look_at = record.steps + 2 * STRIDE
        groups = [group | {"params": list(group["params"])} for group in optimiser.param_groups]
        habit = Habit(record, level, groups)
        self._habits[address(optimiser)] = habit
        if record.steps < _FIRST_STEPS or record.unreadable is not None:
            return
        having = [weight for weight in record.weights if weight.grad is not None]
        gradients = [gradient for weight in having if (gradient := weight.grad) is not None]
        if record.all_learn != len(record.weights):
            if not all(weight in self._learning for weight in having):
                return  # Only a close look tells when a gradient of zeros comes alive.
            habit.gradients = len(having)
        rates = [group.get("lr", 1.0) for group in groups]
        numbers = [rate for rate in rates if not torch.is_tensor(rate)]
        if not all(isinstance(rate, Real) and 0 < float(rate) <= _HIGHEST_RATE for rate in numbers):
            return
        habit.lowest_rates = [0.0 if torch.is_tensor(r) else _LOWEST_SHARE * r for r in rates]
        is_fused = any(group.get("fused") for group in groups)
        habit.needs_deferred = (
            is_fused or len(numbers) < len(rates) or any(map(on_gpu, record.values))
        )
        self._tells_of_steps = self._wanted(RestingStep)
        habit.is_small = record.is_plain and joined(gradients) is not None
        habit.is_safe, habit.state = _cannot_spoil(optimiser, record), address(optimiser.state)

    def forget(self, record: OptimiserRecord) -> None:
        for key, habit in list(self._habits.items()):
            if habit.record is record:
                del self._habits[key]

    def at_step(self, optimiser: Any) -> Habit | None:
        """Unless the habit `is_safe`, the caller must also check the weights after the step."""
        habit, clock = self._habits.get(address(optimiser)), self._clock
        if habit is None or habit.state != address(optimiser.state) or private.count_modes():
            return None
        record, level, groups = habit.record, habit.level, optimiser.param_groups
        if clock.step % STRIDE == STRIDE - 1 or record.steps >= record.look_at:
            return None
        try:
            if groups != habit.groups and not _has_only_new_rates(groups, habit):
                return None
            if habit.is_small:
                gradients = [g for weight in record.weights if (g := weight.grad) is not None]
            else:
                gradients = [g for w in record.weights if (g := gradient_of(w)) is not None]
            if habit.gradients and habit.gradients != len(gradients):
                return None
            if self._tells_of_steps:
                self._emit(RestingStep(record, is_done=False))
            if habit.is_small and not habit.needs_deferred:
                flat = private.flatten(gradients)
                norm = math.sqrt(flat.dot(flat).item())
            else:
                norm = self._read(optimiser, gradients)
        except (RuntimeError, TypeError, ValueError, LookupError):
            return None  # Weights were replaced, a gradient is sparse, there is none, …
        if not norm <= level.limit:
            return None
        record.gradient_norm = norm
        level.until_point -= 1
        if level.until_point < 0:
            self._plot(level, norm)
        self._recent.append((clock.step, self.loss, norm, record.site, clock.env_steps))
        return habit

    def _read(self, optimiser: Any, gradients: list[torch.Tensor]) -> float:
        """The gradient's norm, or NaN if something else is amiss.

        This is an update's one wait for a GPU. It also brings the losses and the rollout.
        """
        if capturing():
            return math.nan
        norm = torch.linalg.vector_norm(stacked_norms(gradients))
        if (scale := getattr(optimiser, "grad_scale", None)) is not None:
            norm = norm / scale  # A fused step unscales by itself.
        found: list[float] = []
        rates = [r for group in optimiser.param_groups if torch.is_tensor(r := group.get("lr"))]
        self._deferred.read(norm, lambda value: found.insert(0, value.item()))
        for rate in rates:
            self._deferred.read(rate, lambda value: found.append(value.item()))
        self._deferred.flush()
        usual = all(0 < rate <= _HIGHEST_RATE for rate in found[1:])
        return found[0] if usual and math.isfinite(self.loss) else math.nan

    def after_step(self, record: OptimiserRecord) -> None:
        record.steps += 1
        self._clock.step += 1
        if self._tells_of_steps:
            self._emit(RestingStep(record, is_done=True))


def _has_only_new_rates(groups: list[dict[str, Any]], habit: Habit) -> bool:
    """Takes the new rates over, if they are ordinary ones."""
    for group, known, lowest in zip(groups, habit.groups, habit.lowest_rates, strict=True):
        if torch.is_tensor(rate := group["lr"]) or not lowest < rate <= _HIGHEST_RATE:
            return False
        known["lr"] = rate
    return groups == habit.groups


def _cannot_spoil(optimiser: Any, record: OptimiserRecord) -> bool:
    """Whether it is one of torch's plain optimisers, with no hooks and with ordinary settings."""

    def is_ordinary(group: dict[str, Any]) -> bool:
        shares = [group.get(name, 0) for name in ("momentum", "alpha", "weight_decay")]
        shares += group.get("betas", ())
        numbers = all(isinstance(share, int | float) and 0 <= share <= 1 for share in shares)
        return numbers and group.get("eps", 1) >= 1e-30 and not group.get("centered")

    return (
        type(optimiser) in _PLAIN
        and private.count_step_hooks(optimiser) == 2  # the watcher's own
        and all(values.dtype in _WIDE for values in record.values)
        and all(map(is_ordinary, optimiser.param_groups))
    )
