"""Fingerprints of one rank's weights and gradients, and its draws from torch's generators."""

import math
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed

from workbench.runs.lines import LineWriter
from workbench.watching.backends.torch.models import Models
from workbench.watching.backends.torch.optimisers import OptimiserRecord, gradient_of
from workbench.watching.backends.torch.tape import memory_of
from workbench.watching.backends.torch.tensors import (
    capturing,
    dense,
    fetch,
    measurable,
    sizes,
    stacked_norms,
    unobserved,
)
from workbench.watching.context import Context
from workbench.watching.events import (
    AfterStep,
    BeforeStep,
    Finish,
    Operations,
    RandomOperation,
    RestingStep,
    on,
)
from workbench.watching.ranks.draws import Draws

DENSE_STEPS = 64
"""An optimiser's first steps are all fingerprinted; later ones an eighth of the run apart."""
MAX_OPTIMISERS, MAX_PARAMETERS = 16, 512
_SAMPLED = 4096
_EXCHANGES = ("broadcast", "reduce", "gather", "scatter", "alltoall", "to_all", "send", "recv")
_ORDERS = ("randperm", "_scaled_dot_product")
_DROPOUT = ("native_dropout", "bernoulli")
_SLICES = ("slice", "select", "split", "split_with_sizes", "unbind", "narrow", "chunk")


@dataclass
class _Followed:
    number: int
    known: OptimiserRecord
    weights: list[torch.Tensor]
    due: int = 0
    norms: torch.Tensor | None = None
    """As its latest step left them."""
    rewritten: dict[int, int] = field(default_factory=dict)
    """For each weight, the latest step before which something else had changed it."""


class Replicas:
    """Writes this rank's fingerprints for `diverged`, and tells `Draws` of torch's draws."""

    def __init__(self, context: Context, models: Models, path: Path, draws: Draws) -> None:
        self._clock, self._models, self._draws = context.clock, models, draws
        patches, self._deferred = context.patches, context.deferred
        context.events.subscribe(self)
        self._file = LineWriter(path)
        self._followed: dict[OptimiserRecord, _Followed] = {}
        self._drawn: dict[int, tuple[torch.Tensor, dict[str, Any]]] = {}
        self._grouped = self._exchanged = False
        patches.later(self._file.close)
        if torch.distributed.is_available():
            group = torch.distributed.ProcessGroup
            for name, method in list(vars(group).items()):
                if callable(method) and any(word in name for word in _EXCHANGES):
                    patches.wrap(group, name, partial(self._exchange, name))

    def _exchange(self, name: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._exchanged = True
        self._draws.gathers |= "gather" in name
        return original(*args, **kwargs)

    @on(RandomOperation)
    def _see_draw(self, event: RandomOperation) -> None:
        entry = event.entry
        name, through = entry.op.name, entry.site.through
        caller = through.co_filename if through else ""
        if name.startswith(_ORDERS) or Path(caller).parent.name == "data" or not entry.outputs:
            return  # A sampler of a data set shares one order among the ranks on purpose.
        if capturing():  # A generator's seed cannot be read then.
            return
        drawn = entry.outputs[0]
        generator = entry.kwargs.get("generator")
        if generator is None and drawn.is_cuda:
            generator = torch.cuda.default_generators[drawn.device.index]
        source = "a torch.Generator" if entry.kwargs.get("generator") else "torch's generator"
        acts = name == "multinomial" or Path(caller).parent.name == "distributions"
        kind = "action" if acts else "dropout" if through and name in _DROPOUT else "other"
        seed = (generator or torch.default_generator).initial_seed()
        record = self._draws.see_draw(source, seed, kind, entry.site)
        if record and kind == "other" and self._clock.step < DENSE_STEPS:
            self._drawn[id(record)] = drawn, record

    @on(Operations)
    def _see_operations(self, event: Operations) -> None:
        """A common draw is meant if each rank takes its own part, or it goes into the replicas."""
        drawn = {memory_of(tensor): record for tensor, record in self._drawn.values()}
        followed = self._followed.values() if drawn else ()
        weights = {memory_of(weight) for each in followed for weight in each.weights}
        carried = dict(drawn)
        for entry in event.entries if drawn else ():
            if entry.op.pointwise or entry.op.writes:
                source = next(filter(None, (carried.get(memory_of(t)) for t in entry.inputs)), None)
                for memory in map(memory_of, entry.outputs if source else ()):
                    if source and memory in weights:
                        source["part"] = "any"
                    elif source:
                        carried[memory] = source
            record = drawn.get(memory_of(entry.args[0])) if entry.op.name in _SLICES else None
            if record is not None and "part" not in record:
                offsets = [part.storage_offset() for part in entry.outputs]
                record["part"] = offsets[0] if len(offsets) == 1 else "any"
        self._drawn = {}

    @on(BeforeStep)
    def _before_step(self, event: BeforeStep) -> None:
        optimiser, known = event.optimiser, event.record
        self._grouped |= torch.distributed.is_available() and torch.distributed.is_initialized()
        followed = self._followed.get(known) or self._follow(known)
        if followed is None:
            return
        self._see_rewriting(followed)
        if known.steps >= followed.due:
            self._deferred.flush()
            followed.due = known.steps + max(1, (known.steps >= DENSE_STEPS) * followed.due // 8)
            gradients = [gradient_of(weight) for weight in followed.weights]
            settings = [
                {name: value for name, value in group.items() if type(value) is float}
                for group in optimiser.param_groups
            ]
            self._record(followed, gradients=_fingerprints(gradients), settings=settings)

    @on(AfterStep)
    def _after_step(self, event: AfterStep) -> None:
        if followed := self._followed.get(event.record):
            followed.norms = stacked_norms(followed.weights)
            event.record.look_at = min(event.record.look_at, followed.due)

    @on(RestingStep)
    def _see_resting_step(self, event: RestingStep) -> None:
        """Averaging the replicas may come at any step, and makes their differences healthy."""
        if followed := self._followed.get(event.record):
            with unobserved():
                if event.is_done:
                    followed.norms = stacked_norms(followed.weights)
                else:
                    self._see_rewriting(followed)

    def _see_rewriting(self, followed: _Followed) -> None:
        def note(steps: int, changed: Any) -> None:
            followed.rewritten |= dict.fromkeys(changed.nonzero()[0].tolist(), steps)

        if followed.norms is not None:
            changed = stacked_norms(followed.weights) != followed.norms
            self._deferred.read(changed, partial(note, followed.known.steps))

    @on(Finish)
    def _finish(self, event: Finish) -> None:
        for followed in self._followed.values():
            followed.weights = [weight for weight in followed.weights if dense(weight)]
            if followed.norms is not None and len(followed.weights) == len(followed.norms):
                changed = stacked_norms(followed.weights) != followed.norms.to(
                    followed.weights[0].device
                )
                self._record(followed, afterwards=changed.nonzero()[:, 0].tolist())

    def _follow(self, known: OptimiserRecord) -> _Followed | None:
        if len(self._followed) >= MAX_OPTIMISERS:
            return None
        # Not DTensors: their shards are meant to differ.
        weights = list(filter(measurable, known.weights))[:MAX_PARAMETERS]
        if not weights:
            return None
        followed = self._followed[known] = _Followed(len(self._followed), known, weights)
        parameters = [
            {
                "name": self._models.name(w),
                "shape": list(w.shape),
                "constant": bool(w.min() == w.max()),
            }
            for w in weights
        ]
        self._file.append(
            {"optimiser": followed.number, "parameters": parameters, **known.site.describe()}
        )
        return followed

    def _record(self, followed: _Followed, **more: Any) -> None:
        record = {"optimiser": followed.number, "own_step": followed.known.steps}
        record |= {
            "step": self._clock.step,
            "grouped": self._grouped,
            "exchanged": self._exchanged,
        }
        weights = _fingerprints(list(followed.weights))
        self._file.append(
            {**record, "weights": weights, "rewritten": list(followed.rewritten.items()), **more}
        )


def _fingerprints(tensors: list[torch.Tensor | None]) -> list[list[float] | None]:
    """The norm, and a sum under a fixed wave, which tells signs and places apart."""
    present = [tensor for tensor in tensors if tensor is not None]
    if not present:
        return [None] * len(tensors)
    wave = torch.arange(2 * _SAMPLED, device=present[0].device).float().cos()
    samples = [t.detach().flatten()[:: max(1, t.numel() // _SAMPLED)].to(wave) for t in present]
    sums = fetch(torch.stack([sample @ wave[: len(sample)] for sample in samples]))
    found = zip(sizes(present), sums, strict=True)
    pairs = [None if tensor is None else list(next(found)) for tensor in tensors]
    return [pair if pair and math.isfinite(sum(pair)) else None for pair in pairs]
