"""Repeats compiled code eagerly under the tracer, so that the rules see it as if it were eager.

The compiled code still makes every value and gradient that the script gets.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import nn

from workbench.watching.backends.torch import private
from workbench.watching.backends.torch.apart import Effects, Generators, Settings, apart, rehearse
from workbench.watching.backends.torch.links import Link, seal
from workbench.watching.backends.torch.module_hooks import ModuleHooks
from workbench.watching.backends.torch.program import Program, Step, UnrepeatableError, slots_in
from workbench.watching.backends.torch.schedule import BYTES_PER_OP
from workbench.watching.backends.torch.tape import memory_of, tensors_in
from workbench.watching.backends.torch.tensors import dense, unobserved
from workbench.watching.backends.torch.tracer import Tracer
from workbench.watching.sites import Site

# So much of what a program writes into is copied in all. After that it has no more shadows.
COPIED_BYTES = 4_000_000_000
# A shadow costs about so many traced operations more than it has, which shortens the opening.
_COST_IN_OPS = 24
# An action follows from its noise in at most so many steps.
_STEPS_TO_ACTION = 8


class _Guesses(NamedTuple):
    """What becomes of a shadow's own random numbers, if the real code draws others."""

    actions: dict[int, int]
    """The steps whose results are replaced by the real ones, each with its place in the outputs."""
    made_up: set[int]
    """The other steps that depend on them."""
    other_rows: set[int]
    """Those of them that depend on whole numbers."""


class Shadow:
    """The eager twin of one program."""

    def __init__(self, program: Program, settings: Settings) -> None:
        self.program, self.settings = program, settings
        self.effects: Effects | None = None
        """Known once it has been rehearsed."""
        self.draws_alike: bool | None = None
        """Whether the real code draws the same numbers. Inductor has a generator of its own."""
        self._copied = 0
        self._ends = _ends_of_modules(program)

    def rehearsed(self, inputs: dict[int, Any]) -> Effects:
        if self.effects is None:
            self.effects = rehearse(self.program, inputs, self.settings)
        return self.effects

    def can_afford(self, inputs: dict[int, Any]) -> bool:
        """Counts what must be copied for one more run."""
        size = sum(inputs[slot].nbytes for slot in self.rehearsed(inputs).written)
        if size > COPIED_BYTES // 4:
            raise UnrepeatableError(
                f"it writes into {size / 1e9:.1f} GB, which is too much to copy"
            )
        self._copied += size
        return self._copied <= COPIED_BYTES

    def trace(
        self,
        tracer: Tracer,
        inputs: dict[int, Any],
        generators: Generators | None,
        module_of: Callable[[Any], Any],
        hooks: Sequence[Callable[..., None]] = (),
        real: Sequence[Any] = (),
    ) -> tuple[Any, dict[int, Site]]:
        """Runs the program on the tape, and gives its outputs and each step's line.

        `inputs` must be `on_copies`. `module_of` finds a step's module, or the one around the
        program for None; `hooks` are called after each. `real` are the real code's outputs.
        """
        given: dict[str, Any] = {}
        sites: dict[int, Site] = {}
        guesses = self._guesses if self.draws_alike is not None else _Guesses({}, set(), set())
        pinned = {slot: real[i] for slot, i in guesses.actions.items() if real and dense(real[i])}

        def perform(slot: int, step: Step, args: Any, kwargs: Any) -> Any:
            key, module = step.modules[-1] if step.modules else ("", None)
            tracer.module = module_of(module)
            if given.get(key) is None:
                data = (t for t in tensors_in(args) if not isinstance(t, nn.Parameter))
                given[key] = next(data, None)
            result = step.run(*args, **kwargs)
            if tracer.tape.entries:
                sites[slot] = tracer.tape.entries[-1].site
            if slot in pinned:
                with unobserved():
                    result.data.copy_(pinned[slot])
                tracer.tape.made_up.discard(result.untyped_storage())
            elif slot in guesses.made_up or slot in guesses.actions:
                made = filter(dense, tensors_in([result]))
                tracer.tape.made_up.update(tensor.untyped_storage() for tensor in made)
            for ended, module in self._ends.get(slot, ()):
                data = given.pop(ended, None)
                for hook in hooks if module_of(module) is not None else ():
                    hook(module_of(module), () if data is None else (data,), result)
            return result

        with apart(self.settings, generators), tracer.repeating():
            return self.program.run(inputs, perform), sites

    @cached_property
    def _guesses(self) -> _Guesses:
        program, effects = self.program, self.effects
        if self.draws_alike or effects is None:
            return _Guesses({}, set(), set())
        outputs = {slot: i for i, out in enumerate(program.outputs) for slot in slots_in(out)}
        actions: dict[int, int] = {}
        distances: dict[int, int] = {}
        for slot, step in program.steps.items():
            after = [distances[read] + 1 for read in step.reads if read in distances]
            if after or slot in effects.draws:
                distance = max(after, default=0) + _STEPS_TO_ACTION * bool(
                    after and step.modules and slot in self._ends
                )
                # All that the noise leads to must go by way of the action, or the two would differ.
                is_only_way = all(program.last_reader.get(d, 0) <= slot for d in distances)
                if slot in outputs and distance <= _STEPS_TO_ACTION and is_only_way:
                    actions[slot] = outputs[slot]
                else:
                    distances[slot] = distance
        return _Guesses(actions, set(distances), program.following(effects.picks, but=actions))

    def has_other_rows(self, slot: int) -> bool:
        """Whether the real code may have computed this from other rows of the data."""
        return slot in self._guesses.other_rows


def _ends_of_modules(program: Program) -> dict[int, list[tuple[str, Any]]]:
    """By step: the calls of modules that end with it, innermost first."""
    steps = list(program.steps.items())
    following = [step.modules for _, step in steps[1:]]
    return {
        slot: ended
        for (slot, step), later in zip(steps, [*following, ()], strict=False)
        if (ended := [call for call in reversed(step.modules) if call not in later])
    }


@contextmanager
def untraced(tracer: Tracer, hooks: ModuleHooks) -> Iterator[None]:
    """Real code runs just as it would unwatched, and its buffers stay off the tape."""
    recording = tracer.recording
    hooks.hide(True)
    if recording:
        tracer.switch(False)
    try:
        yield
    finally:
        hooks.hide(False)
        if recording:
            tracer.switch(True)


class Pass:
    """One call of compiled code in a traced window. It is made just before the real code runs."""

    def __init__(
        self, shadow: Shadow, inputs: dict[int, Any], tracer: Tracer, hooks: ModuleHooks
    ) -> None:
        self._shadow, self._inputs, self._tracer, self._hooks = shadow, inputs, tracer, hooks
        self._effects = shadow.rehearsed(inputs)
        self._generators = Generators() if self._effects.draws else None
        self._tensors = tensors_in(inputs.values())
        self._first_node = private.next_node_number()
        self._copies = self._effects.on_copies(inputs)
        tracer.tape.traced_bytes += _COST_IN_OPS * BYTES_PER_OP

    def run(
        self, module_of: Callable[[Any], Any], real: Sequence[Any] = ()
    ) -> tuple[Any, dict[int, Site]]:
        """Runs the shadow, and gives its outputs and each step's line."""
        tracer, hooks = self._tracer, self._hooks.calls("after")
        found = self._shadow.trace(tracer, self._copies, self._generators, module_of, hooks, real)
        for slot in self._effects.written:
            if writers := tracer.tape.writers(copy := self._copies[slot]):
                self.note_copy(self._inputs[slot], copy, writers[-1].site)
        return found

    def note_copy(self, real: torch.Tensor, result: torch.Tensor, site: Site) -> None:
        """Tells the tape that the real code wrote into a tensor what the shadow has computed."""
        self._tracer.note(torch.ops.aten.copy_.default, (real, result), real, site)

    def seal(self, results: list[torch.Tensor]) -> None:
        seal(results, self._first_node, self._tensors)

    def follow(self, real: Sequence[Any], module_of: Callable[[Any], Any]) -> Any:
        """Runs the shadow, and gives the script's outputs: the real values, linked to it."""
        shadow, tracer, drawn = self._shadow, self._tracer, self._effects.drawn
        if shadow.draws_alike is None and drawn:
            shadow.draws_alike = not self._effects.draws or drawn.equals(Generators())
        results, sites = self.run(module_of, real)
        given = {memory_of(tensor): tensor.untyped_storage() for tensor in self._tensors}
        pairs = [
            (value, result, slot)
            for value, result, output in zip(real, results, shadow.program.outputs, strict=True)
            for slot in slots_in(output)
            if slot in sites and dense(value) and dense(result) and not value.is_complex()
            if not any(value is given or result is given for given in self._tensors)
            if value.grad_fn or not value.requires_grad
        ]
        if any((value.shape, value.dtype) != (r.shape, r.dtype) for value, r, _ in pairs):
            raise UnrepeatableError("its results have other shapes or types when it runs eagerly")
        if any(r.requires_grad and r.dim() and shadow.has_other_rows(s) for _, r, s in pairs):
            raise UnrepeatableError("it returns rows that it draws with a generator of its own")
        self.seal([result for _, result, _ in pairs])
        linked: dict[int, Any] = {}
        for value, result, slot in pairs:
            if id(value) not in linked:
                linked[id(value)] = output = _link(value, result, given)
                if value.requires_grad or not shadow.has_other_rows(slot):
                    tracer.note(torch.ops.aten.clone.default, (result,), output, sites[slot])
        return type(real)(linked.get(id(value), value) for value in real)  # type: ignore[call-arg]


def _link(real: torch.Tensor, result: torch.Tensor, memories: dict[int, Any]) -> torch.Tensor:
    """The tape will hold the output, so it is a copy, unless it is a view of an input: the next
    call of a CUDA graph reuses the memory of the real one.
    """
    with unobserved():
        if (memory := memory_of(real)) not in memories:
            memories[memory] = real.untyped_storage().clone()
        if private.storage_id(memories[memory]) == memory:
            output = real.detach()
        else:
            place = real.storage_offset(), real.shape, real.stride()
            output = real.new_empty(0).set_(memories[memory], *place)
        if real.requires_grad:
            private.set_grad_enabled(True)
            output = Link.apply(result, real, [output])  # type: ignore[no-untyped-call]
    vars(output).update(vars(real))  # The compiler marks the sizes that vary.
    return output
