"""Repeats compiled code eagerly under the tracer, so that the rules see it as if it were eager.

The compiled code still makes every value and gradient that the script gets.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from workbench.watching.backends.torch import private
from workbench.watching.backends.torch.apart import Effects, Generators, Settings, apart, rehearse
from workbench.watching.backends.torch.links import Link, seal
from workbench.watching.backends.torch.module_hooks import ModuleHooks
from workbench.watching.backends.torch.program import Program, Step, UnrepeatableError, slots_in
from workbench.watching.backends.torch.tape import memory_of, tensors_in
from workbench.watching.backends.torch.tensors import dense, unobserved
from workbench.watching.backends.torch.tracer import Tracer
from workbench.watching.sites import Site

# So much of what a program writes into is copied in all. After that it has no more shadows.
COPIED_BYTES = 4_000_000_000
# An action follows from its noise in at most so many steps.
_STEPS_TO_ACTION = 8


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
        pinned, made_up = self._draws(real)

        def perform(slot: int, step: Step, args: Any, kwargs: Any) -> Any:
            key, module = step.modules[-1] if step.modules else ("", None)
            tracer.module = module_of(module)
            if key not in given:
                data = (t for t in tensors_in(args) if not isinstance(t, nn.Parameter))
                given[key] = next(data, None)
            result = step.run(*args, **kwargs)
            if tracer.tape.entries:
                sites[slot] = tracer.tape.entries[-1].site
            if slot in pinned:
                with unobserved():
                    result.data.copy_(pinned[slot])
                tracer.tape.made_up.discard(result.untyped_storage())
            elif slot in made_up:
                tracer.tape.made_up.update(t.untyped_storage() for t in tensors_in([result]))
            for ended, module in self._ends.get(slot, ()):
                data = given.pop(ended, None)
                for hook in hooks if module_of(module) is not None else ():
                    hook(module_of(module), () if data is None else (data,), result)
            return result

        with apart(self.settings, generators), tracer.in_one_batch():
            return self.program.run(inputs, perform), sites

    def _draws(self, real: Sequence[Any]) -> tuple[dict[int, Any], set[int]]:
        """Where it draws other numbers than the real code: the steps that give an action, with
        the real action to go on from, and the steps whose results are made up.
        """
        if self.draws_alike or not self.effects or not self.effects.draws:
            return {}, set()
        outputs: dict[int, Any] = {}
        for output, value in zip(self.program.outputs, real, strict=False):
            outputs |= dict.fromkeys(slots_in(output), value)
        pinned: dict[int, Any] = {}
        distances: dict[int, float] = {}
        for slot, step in self.program.steps.items():
            after = [distances[read] + 1 for read in step.reads if read in distances]
            if after or slot in self.effects.draws:
                is_layer = slot in self._ends and bool(after)
                distances[slot] = max(after, default=0) + (_STEPS_TO_ACTION if is_layer else 0)
                if distances[slot] <= _STEPS_TO_ACTION and dense(outputs.get(slot)):
                    pinned[slot] = outputs[slot]
                    del distances[slot]
        return pinned, set(distances)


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
        with apart(shadow.settings, None):
            self._copies = self._effects.on_copies(inputs)

    def follow(self, real: Sequence[Any], module_of: Callable[[Any], Any]) -> Any:
        """Runs the shadow, and gives the script's outputs: the real values, linked to it."""
        shadow, tracer, effects = self._shadow, self._tracer, self._effects
        if shadow.draws_alike is None and effects.drawn and real:
            shadow.draws_alike = effects.drawn.equals(Generators())
        hooks = self._hooks.calls("after")
        results, sites = shadow.trace(
            tracer, self._copies, self._generators, module_of, hooks, real
        )
        for slot in effects.written:
            if writers := tracer.tape.writers(copy := self._copies[slot]):
                written = self._inputs[slot]
                tracer.note(
                    torch.ops.aten.copy_.default, (written, copy), written, writers[-1].site
                )
        given = {memory_of(tensor): tensor.untyped_storage() for tensor in self._tensors}
        pairs = [
            (value, result, sites[slot])
            for value, result, output in zip(real, results, shadow.program.outputs, strict=True)
            for slot in slots_in(output)
            if slot in sites and dense(value) and dense(result) and not value.is_complex()
            if not any(value is tensor for tensor in self._tensors)
            if value.grad_fn or not value.requires_grad
        ]
        if any((value.shape, value.dtype) != (r.shape, r.dtype) for value, r, _ in pairs):
            raise UnrepeatableError("its results have other shapes or types when it runs eagerly")
        seal([result for _, result, _ in pairs], self._first_node, self._tensors)
        linked: dict[int, Any] = {}
        for value, result, site in pairs:
            if id(value) not in linked:
                linked[id(value)] = self._link(value, result, site, given)
        return type(real)(linked.get(id(value), value) for value in real)  # type: ignore[call-arg]

    def _link(
        self, real: torch.Tensor, result: torch.Tensor, site: Site, memories: dict[int, Any]
    ) -> torch.Tensor:
        """The tape will hold the output, so it is a copy, unless it is a view of an input: the
        next call of a CUDA graph reuses the memory of the real one.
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
        if real.requires_grad or result.untyped_storage() not in self._tracer.tape.made_up:
            self._tracer.note(torch.ops.aten.clone.default, (result,), output, site)
        return output
