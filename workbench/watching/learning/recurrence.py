"""Follows the states that recurrent modules are given and return, beside the ends of episodes.

It keeps a few numbers of each state, on their device, and fetches them many steps at a time.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import nn

from workbench.envs.conventions import convention_of
from workbench.watching.backends.torch import private
from workbench.watching.backends.torch.tape import CONVERSIONS, Entry, memory_of, tensors_in
from workbench.watching.backends.torch.tensors import (
    capturing,
    in_backward,
    measurable,
    unobserved,
)
from workbench.watching.backends.torch.tracing import Tracing
from workbench.watching.context import Context
from workbench.watching.events import Backward, EnvStep, Finishing, Share, on
from workbench.watching.learning.calls import Stack, users_stack
from workbench.watching.learning.steps import copy_step, count_of
from workbench.watching.sites import Site, here

ROWS, COLUMNS = 256, 16
"""So many of a state's first rows are kept, and so many numbers of each."""
_LOOKS = 8
"""The hook comes off after so many steps and updates whose networks had no recurrence."""
_TURNS_AT_ONCE, _MOST_TURNS = 32, 10_000
_PATIENCE = 2000
"""It also comes off after so many steps and updates without a turn."""
_REPLAYS, _MOST_PASSES = 6, 512
_MOST_ENVS, _LONGEST_GAP, _ENTRIES_SEARCHED = 1024, 64, 2000
_CLEARS = {
    *("mul", "where", "lerp", "index_put", "_index_put_impl", "index_fill", "masked_fill"),
    *("zero", "fill", "zeros", "zeros_like", "new_zeros", "repeat"),
}
_PASSES_ON = {"cat", "stack", "index", "index_select", "copy", "add", *CONVERSIONS}


@dataclass(slots=True, eq=False)
class Pass:
    """One call of a recurrent module. Its tensors are NumPy arrays once the rules get it."""

    module: int
    rows: int
    inputs: Any
    """[time, rows, 4]: a random projection, by which a row is found again in spite of rounding."""
    given: Any
    """[rows, parts, COLUMNS]. There is a part for each layer, and in an LSTM for h and for c."""
    returned: Any
    has_graph: bool
    site: Site
    stack: Stack
    cleared_at: Site | None
    """What last masked or overwrote the given state, if that is on the tape."""


@dataclass(slots=True)
class Move:
    """An environment object's first step after the recurrent modules were called."""

    count: int
    serial: int
    """It goes up by 1 at each turn that the environment takes part in."""
    flags: list[Any]
    """Each step's since its last turn, and this one's: terminated, truncated and reward."""
    was_reset: bool
    """Whether the script has called `reset` since its last turn."""
    autoreset: str
    """The mode that it declares, if any."""


@dataclass(slots=True)
class Turn:
    """The last one-step call of each recurrent module, and the environments that stepped next."""

    passes: dict[int, Pass]
    stack: Stack
    update: int
    moves: dict[int, Move] = field(default_factory=dict)


@dataclass(slots=True)
class TurnsTaken:
    """Some turns have been fetched. A listener that has seen enough sets `is_enough`."""

    turns: list[Turn]
    replay: list[Pass]
    """If the first backward pass after these turns is starting: the calls that it goes through."""
    stack: Stack
    may_replay: bool
    """Whether later events may still bring a replay."""
    is_enough: bool = False


@dataclass(slots=True)
class _Env:
    returned: Any
    serial: int = 0
    flags: list[Any] = field(default_factory=list)
    was_reset: bool = False


class Recurrence:
    """Emits `TurnsTaken`. Without recurrence, its hook on all modules stays for only 8 steps."""

    def __init__(self, context: Context, tracing: Tracing) -> None:
        self._clock, self._emit, self._tracer = context.clock, context.events.emit, tracing.tracer
        self._guard = context.findings.guard("following a recurrent state")
        self._hooks = tracing.module_hooks
        self._hook: Any = None
        self._attention = context.attention
        self._looks, self._was_called = _LOOKS, False
        self._looks_again = False
        self._is_done = False
        self._turn_count = self._replays = self._waited = 0
        self._envs: dict[int, _Env] = {}
        self._latest: deque[Pass] = deque(maxlen=32)
        self._replay: list[Pass] = []
        self._turns: list[Turn] = []
        self._open: Turn | None = None
        self._called_at: dict[int, int] = {}
        """Where the tape stood after each module's latest call."""
        context.patches.later(self._stop)
        context.events.subscribe(self)

    def _unhook(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        self._hook, self._open, self._envs, self._turns, self._replay = None, None, {}, [], []
        self._latest.clear()
        self._attention.ask(self)

    def _stop(self) -> None:
        self._is_done = True
        self._unhook()

    def _look(self) -> None:
        """Takes the hook off if there is nothing more to see."""
        if self._called_at:
            self._attention.ask(self, updates=not self._is_done, environments=not self._is_done)
            self._waited += 1
            if self._waited > _PATIENCE or self._turn_count > _MOST_TURNS:
                self._tell([])
                self._stop()
        elif self._was_called:
            self._looks -= 1
            if self._looks <= 0:
                self._unhook()
        self._was_called = False

    @on(EnvStep)
    def _see_step(self, step: EnvStep) -> None:
        if self._is_done:
            return
        if self._clock.step and not self._looks_again:  # It may have acted at random until now.
            self._looks, self._looks_again = _LOOKS, True
        if self._hook is None:
            if self._looks > 0:
                self._hook = self._hooks.add(self._after_forward, "after eager")
            return
        with unobserved():
            if self._called_at and step.share is Share.WHOLE and not isinstance(step.reward, dict):
                self._note(step)
            self._look()

    def _note(self, step: EnvStep) -> None:
        if self._latest:
            if len(self._turns) >= _TURNS_AT_ONCE:
                self._tell([])
            self._open = Turn(self._last_passes(), users_stack(), self._clock.step)
            self._turns.append(self._open)
            self._turn_count, self._waited = self._turn_count + 1, 0
        self._replay = []
        if len(self._envs) > _MOST_ENVS:
            self._envs = {}
        key, copy = id(step.env), copy_step(step, [], (), 0)
        env = self._envs.setdefault(key, _Env(step.observation))
        env.was_reset |= step.observation is not None and step.observation is not env.returned
        env.returned = step.next_observation
        flags = copy.terminated, False if copy.truncated is None else copy.truncated, copy.reward
        env.flags.append(flags)
        if self._open is not None and key not in self._open.moves:
            env.serial += 1
            mode = convention_of(step.env).autoreset(step.env) or ""
            count = count_of(step.reward)
            self._open.moves[key] = Move(count, env.serial, env.flags, env.was_reset, mode)
            env.flags, env.was_reset = [flags], False
        else:
            self._open = None
            if len(env.flags) > _LONGEST_GAP:
                env.flags, env.serial = [], env.serial + 1

    def _last_passes(self) -> dict[int, Pass]:
        """Earlier ones were for bootstrap values, and may have come after the state was cleared."""
        last: dict[int, Pass] = {}
        for each in self._latest:
            if earlier := last.get(each.module):
                each.cleared_at = each.cleared_at or earlier.cleared_at
            last[each.module] = each
        self._latest.clear()
        return last

    @on(Backward)
    def _see_backward(self, backward: Backward) -> None:
        if self._hook is None:
            return
        self._latest.clear()
        replay, self._replay = self._replay, []
        with unobserved():
            if backward.rollout_steps and self._called_at and self._replays < _REPLAYS:
                self._replays += 1
                self._tell(replay)
            self._look()

    @on(Finishing)
    def _tell_the_rest(self, event: Finishing) -> None:
        if self._turns:
            with unobserved():
                self._tell([])

    def _tell(self, replay: list[Pass]) -> None:
        turns, self._turns, self._open = self._turns, [], None
        passes = [*(each for turn in turns for each in turn.passes.values()), *replay]
        for name in ("inputs", "given", "returned"):
            for each, array in zip(passes, _fetch([getattr(p, name) for p in passes]), strict=True):
                setattr(each, name, array)
        moves = [move for turn in turns for move in turn.moves.values()]
        flags = iter(_fetch([part for move in moves for step in move.flags for part in step]))
        for move in moves:
            move.flags[:] = [[next(flags).ravel() for _ in step] for step in move.flags]
        event = TurnsTaken(turns, replay, users_stack(), self._replays < _REPLAYS)
        self._emit(event)
        if event.is_enough:
            self._stop()

    def _after_forward(self, module: nn.Module, args: Any, output: Any) -> None:
        self._was_called, kwargs = True, private.keywords_of_call()
        is_torchs = isinstance(module, nn.RNNBase | nn.RNNCellBase)
        if is_torchs or len(args) + len(kwargs) > 1:
            with self._guard:
                if not (in_backward() or private.in_functorch() or capturing()):
                    has_graph = torch.is_grad_enabled()
                    read = _read_torchs if is_torchs else _read_own_cell
                    with unobserved():
                        if found := read(module, args, kwargs, output):
                            self._keep(id(module), *found, has_graph)

    def _keep(
        self,
        module: int,
        inputs: torch.Tensor,
        given: list[torch.Tensor],
        returned: list[torch.Tensor],
        has_graph: bool,
    ) -> None:
        """`inputs` is [time, rows, width]."""
        length, rows, width = inputs.shape
        replays = has_graph and self._replays < _REPLAYS and len(self._replay) < _MOST_PASSES
        replays = replays and self._clock.rollout_step == self._clock.step
        since, self._called_at[module] = self._called_at.get(module), self._tracer.count
        if length > 1 and not replays:
            return
        projected = inputs[:, :ROWS].float() @ _directions(width, inputs.device)
        after = _sample(returned, rows)
        before = _sample(given, rows) if given else torch.zeros_like(after)
        cleared_at = None if since is None else _clearing(self._tracer.tape.entries, given, since)
        place = here(), users_stack(), cleared_at
        kept = Pass(module, rows, projected, before, after, has_graph, *place)
        if length == 1:
            self._latest.append(kept)
        if replays:
            self._replay.append(kept)


_Read = tuple[torch.Tensor, list[torch.Tensor], list[torch.Tensor]] | None
"""The input as [time, rows, width], and the states that were given and returned."""


def _read_torchs(module: Any, args: Any, kwargs: Any, output: Any) -> _Read:
    """A subclass with a `forward` of its own may clear the state inside it."""
    if type(module).forward.__module__ != nn.GRU.__module__:
        return None
    inputs = args[0] if args else kwargs.get("input")
    given = tensors_in([args[1] if len(args) > 1 else kwargs.get("hx")])
    is_cell = isinstance(module, nn.RNNCellBase)
    returned = tensors_in([output if is_cell else output[1]])
    if not all(map(measurable, [inputs, *given, *returned])):
        return None
    if is_cell:
        return inputs.reshape(1, -1, inputs.shape[-1]), given, returned
    if module.bidirectional:
        return None
    if inputs.dim() == 2:
        return inputs[:, None], given, returned
    return inputs.transpose(0, 1) if module.batch_first else inputs, given, returned


def _read_own_cell(module: nn.Module, args: Any, kwargs: Any, output: Any) -> _Read:
    """A module that takes one input and a state, and returns something of the state's shape.

    Any other argument may be the flags by which it clears the state itself.
    """
    taken, made = list(_flattened([*args, *kwargs.values()])), list(_flattened([output]))
    if not all(measurable(each) and each.dim() == 2 and each.shape[1] > 1 for each in taken):
        return None
    shapes = [each.shape for each in made if measurable(each)]
    for inputs, *given in (taken, taken[-1:] + taken[:-1]) if len(taken) > 1 else ():
        shape = given[0].shape
        fits = shape in shapes and shape[1] >= 4 and len(inputs) == shape[0]
        if fits and all(each.shape == shape for each in given):
            parts = list(module.modules())
            if any(isinstance(part, nn.RNNBase | nn.RNNCellBase) for part in parts):
                return None
            returned = [each for each in made if measurable(each) and each.shape == shape]
            return (
                (inputs[None], given, returned) if any(map(private.own_parameters, parts)) else None
            )
    return None


def _flattened(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, tuple | list):
            yield from _flattened(value)
        else:
            yield value


def _sample(states: list[torch.Tensor], rows: int) -> torch.Tensor:
    layers = [state.reshape(-1, rows, state.shape[-1])[:, :ROWS] for state in states]
    chosen = [each.index_select(2, _columns(each.shape[2], each.device)) for each in layers]
    return torch.cat(chosen).float().transpose(0, 1)


@lru_cache(maxsize=16)
def _columns(width: int, device: torch.device) -> torch.Tensor:
    return torch.arange(COLUMNS, device=device) * width // COLUMNS


@lru_cache(maxsize=16)
def _directions(width: int, device: torch.device) -> torch.Tensor:
    numbers = np.random.PCG64(width).random_raw((width, 4)) / 2.0**63 - 1
    return torch.from_numpy(numbers).float().to(device)


def _fetch(values: list[Any]) -> list[Any]:
    """Makes NumPy arrays of them, with one wait for each shape."""
    fetched = list(values)
    alike: dict[Any, list[int]] = {}
    for i, value in enumerate(values):
        if isinstance(value, torch.Tensor):
            alike.setdefault((value.shape, value.device, value.dtype), []).append(i)
        else:
            fetched[i] = np.asarray(value)
    for places in alike.values():
        arrays = torch.stack([values[i] for i in places]).float().cpu().numpy()
        for i, array in zip(places, arrays, strict=True):
            fetched[i] = array
    return fetched


def _clearing(entries: list[Entry], state: list[torch.Tensor], since: int) -> Site | None:
    """Follows a state back through copies and reshaping, to what may have cleared some of it."""
    wanted, copied_at = set(map(memory_of, state)), None
    for entry in reversed(entries[-_ENTRIES_SEARCHED:]):
        if entry.index < since:
            break
        if not entry.op.view and any(memory_of(output) in wanted for output in entry.outputs):
            if entry.op.name in _CLEARS:
                return Site(*entry.site.key)
            if entry.op.name == "copy":  # from an initial state, unless it only moves this one
                copied_at = copied_at or Site(*entry.site.key)
            if entry.op.name in _PASSES_ON:
                wanted.update(memory_of(each) for each in entry.inputs if each.is_floating_point())
    return copied_at
