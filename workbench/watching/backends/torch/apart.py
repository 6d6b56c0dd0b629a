"""Runs a program so that the script cannot tell: its memory, generators and settings stay."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from workbench.watching.backends.torch import private
from workbench.watching.backends.torch.program import Program, Step, UnrepeatableError, require_pure
from workbench.watching.backends.torch.tape import memory_of, tensors_in
from workbench.watching.backends.torch.tensors import dense, unobserved

_AUTOCAST_DEVICES = ("cpu", "cuda")
_IGNORE_ALL = ("ignore", None, Warning, None, 0)
# Norm layers update these, though their operators do not declare it.
_STATISTICS = ("running_mean", "running_var")


class Settings(NamedTuple):
    """Whether torch records gradients in this thread, and what it casts to on each device."""

    gradients: bool
    casts: tuple[tuple[bool, torch.dtype], ...]
    caches_casts: bool

    @classmethod
    def now(cls) -> "Settings":
        casts = [
            (torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in _AUTOCAST_DEVICES
        ]
        return cls(torch.is_grad_enabled(), tuple(casts), torch.is_autocast_cache_enabled())

    def apply(self) -> None:
        private.set_grad_enabled(self.gradients)
        for device, (enabled, dtype) in zip(_AUTOCAST_DEVICES, self.casts, strict=True):
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)
        torch.set_autocast_cache_enabled(self.caches_casts)


class Generators:
    """The state of torch's generators at one moment. Reading it does not wait for a GPU."""

    def __init__(self) -> None:
        on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        with unobserved():
            self._states = [
                (each, each.get_state()) for each in (torch.default_generator, *on_gpus)
            ]

    def restore(self) -> None:
        with unobserved():
            for generator, state in self._states:
                generator.set_state(state)

    def equals(self, other: "Generators") -> bool:
        pairs = zip(self._states, other._states, strict=False)
        with unobserved():
            return all(torch.equal(one, two) for (_, one), (_, two) in pairs)


@contextmanager
def apart(settings: Settings, generators: Generators | None) -> Iterator[None]:
    """Runs its body with these settings and generators, and puts back the present ones."""
    present, drawn = Settings.now(), generators and Generators()
    # Not `catch_warnings`, after which the script's own warnings would be shown once more.
    filters: Any = warnings.filters
    filters.insert(0, _IGNORE_ALL)
    try:
        # With these hooks, the backward pass does not mind if the script changes what was saved.
        with private.own_dispatch(), torch.autograd.graph.saved_tensors_hooks(_alias, _same):
            settings.apply()
            if generators:
                generators.restore()
            yield
    finally:
        filters.remove(_IGNORE_ALL)
        present.apply()
        if drawn:
            drawn.restore()


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    with unobserved():
        return tensor.detach()


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


@contextmanager
def under(mode: Any) -> Iterator[None]:
    private.push_mode(mode)
    try:
        yield
    finally:
        private.pop_mode()


@dataclass
class Effects:
    """What a program does besides computing its outputs."""

    written: list[int] = field(default_factory=list)
    """The slots of the inputs that it writes into."""
    draws: list[int] = field(default_factory=list)
    """The slots of the steps that draw random numbers."""
    picks: list[int] = field(default_factory=list)
    """Those of them that draw whole numbers, which may choose a batch's rows."""
    drawn: Generators | None = None
    """The generators' state after its rehearsal."""

    def on_copies(self, inputs: dict[int, Any]) -> dict[int, Any]:
        """The inputs, with a copy for each that would be written into."""
        with torch.enable_grad():
            return inputs | {slot: inputs[slot].clone() for slot in self.written}


def rehearse(program: Program, inputs: dict[int, Any], settings: Settings) -> Effects:
    """Runs it once with its writes diverted, to learn where they go."""
    tensors = {slot: value for slot, value in inputs.items() if isinstance(value, torch.Tensor)}
    if odd := [type(tensor).__name__ for tensor in tensors.values() if not dense(tensor)]:
        raise UnrepeatableError(f"it is given a {odd[0]} that is no ordinary tensor")
    with unobserved():  # A write counts against a tensor's version, even if it is diverted.
        aliases = {slot: tensor.data for slot, tensor in tensors.items()}
    memories = {slot: memory_of(alias) for slot, alias in aliases.items()}
    effects, mode = Effects(), _Diversion(set(memories.values()))

    def perform(slot: int, step: Step, args: Any, kwargs: Any) -> Any:
        mode.drew = False
        result = step.run(*args, **kwargs)
        if mode.drew:
            effects.draws.append(slot)
            effects.picks += [slot] * any(not t.is_floating_point() for t in tensors_in([result]))
        return result

    with apart(settings, Generators()), under(mode):
        program.run(inputs | aliases, perform)
        effects.drawn = Generators()
    effects.written = [slot for slot, memory in memories.items() if memory in mode.written]
    return effects


class _Diversion(private.DispatchMode):
    """Lets each write into the guarded memories go to a copy, which is then dropped."""

    def __init__(self, guarded: set[int]) -> None:
        super().__init__()
        self._guarded = guarded
        self.written: set[int] = set()
        self.drew = False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if (schema := private.schema_of(func)) is None:
            self.drew = True  # What a higher-order operator does inside is not seen.
            return func(*args, **kwargs)
        require_pure(func)
        names = [argument.name for argument in schema.arguments]
        given = dict(zip(names, args, strict=False)) | kwargs
        if given.get("generator") is not None:
            raise UnrepeatableError("it draws from a generator of its own")
        self.drew |= torch.Tag.nondeterministic_seeded in func.tags
        for name in _written(schema, given):
            memories = self._guarded.intersection(map(memory_of, tensors_in([given[name]])))
            self.written |= memories
            if memories and torch.Tag.inplace_view not in func.tags:
                given[name] = _each(torch.clone, given[name])
        return func(*(given[name] for name in names[: len(args)]), **{k: given[k] for k in kwargs})


def _written(schema: Any, given: dict[str, Any]) -> Iterable[str]:
    trains = given.get("training", given.get("use_input_stats", True))
    return [
        each.name
        for each in schema.arguments
        if each.name in given
        if (each.alias_info and each.alias_info.is_write) or (trains and each.name in _STATISTICS)
    ]


def _each(change: Callable[[Any], Any], value: Any) -> Any:
    return list(map(change, value)) if isinstance(value, list | tuple) else change(value)
