"""Finds on the tape each place where a policy's output becomes an action, and tells the rules."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

import numpy as np
import torch

from workbench.watching.backends.torch.tape import Entry, Tape, memory_of
from workbench.watching.backends.torch.tensors import capturing, dense, measurable, unobserved
from workbench.watching.events import EnvStep, Operations, Share, TorchLoaded, on
from workbench.watching.learning.graph import is_square, only_moves
from workbench.watching.rule import Rule
from workbench.watching.rules.sampling.origins import NORMALISERS, Origin, origin_of
from workbench.watching.sites import Site

How = Literal["multinomial", "gumbel", "gaussian", "argmax", "outside"]
"""`outside` is an action that an environment was given, and that no known operator had chosen."""

_MOST_IN_A_ROLLOUT = 512
# Q-learning takes an argmax at every step, and has no use for them.
_MOST_WITHOUT_ODDS = 2048
_CHOOSERS = {"multinomial", "argmax", "max", "topk"}
_NOISES = {"randn", "randn_like", "normal", "rand", "rand_like", "uniform", "exponential"}
_NEAR_STEP, _NOISE_STEPS, _KEPT_NOISES = 60, 8, 64


@dataclass(slots=True)
class Drawn:
    """Actions have been taken from a network's output. Its tensors may be the script's own."""

    how: How
    site: Site
    tape: Tape
    origin: Origin
    actions: torch.Tensor
    """[rows, numbers]"""
    table: torch.Tensor | None
    """[rows, actions] of probabilities, not yet normalised, or a Gaussian's deviations."""
    mean: torch.Tensor | None = None
    by_torch: bool = False
    """Whether `torch.distributions` drew them, so that there was a `Draw` event too."""


class Draws(Rule):
    """Emits `Drawn`, in traced windows, for the first draws of each rollout."""

    def setup(self) -> None:
        self._step, self._count, self._without_odds, self._last_index = -1, 0, 0, -1
        self._noises: dict[int, int] = {}
        """By memory: the place on the tape of the random operation that filled it."""

    @on(TorchLoaded)
    def see_torch(self, event: TorchLoaded) -> None:
        self._tracer = event.tracing.tracer

    def _has_room(self) -> bool:
        if self._step != self.clock.step:
            self._step, self._count = self.clock.step, 0
        return self._count < _MOST_IN_A_ROLLOUT

    def _tell(self, drawn: Drawn | None) -> None:
        if drawn and not drawn.tape.is_made_up(drawn.actions):
            self._count += 1
            self._without_odds += drawn.table is None
            self.emit(drawn)

    @on(Operations)
    def see_operations(self, event: Operations) -> None:
        self._noises = dict(list(self._noises.items())[-_KEPT_NOISES:])
        for entry in event.entries:
            name = entry.op.name
            if name in _CHOOSERS and self._has_room():
                self._tell(self._of_choice(event.tape, entry))
            elif name == "normal" and not entry.op.writes and entry.inputs:
                self._tell(_of_normal(event.tape, entry) if self._has_room() else None)
            elif name in _NOISES and entry.outputs:
                self._noises[memory_of(entry.outputs[0])] = entry.index
            elif name == "add" and self._noises and self._has_room():
                self._tell(self._of_sum(event.tape, entry))

    @on(EnvStep)
    def see_step(self, step: EnvStep) -> None:
        """NumPy's draws are not traced. What it was given is the last output before the step."""
        since, self._last_index = self._last_index, self._tracer.count
        if since == self._last_index or not self._has_room() or capturing():
            return
        if step.share is not Share.WHOLE:
            return
        tape = self._tracer.tape
        latest = list(takewhile(lambda e: e.index >= since, reversed(tape.entries[-_NEAR_STEP:])))
        if any(entry.op.name in ("multinomial", "argmax") for entry in latest):
            return
        with unobserved():
            if (actions := _whole_numbers(step.action)) is not None:
                self._tell(self._of_outside(tape, latest, actions, step.site))

    def _of_outside(
        self, tape: Tape, latest: list[Entry], actions: torch.Tensor, site: Site
    ) -> Drawn | None:
        tables = [e for e in latest if e.outputs and _has_rows(e.outputs[0], len(actions))]
        odds = [e for e in tables if e.op.name in NORMALISERS][:1]
        if not odds and self._without_odds >= _MOST_WITHOUT_ODDS:
            return None
        # A mask may follow the softmax, and the row is then divided by its sum.
        later = [e for e in tables if odds and e.index > odds[0].index and e.op.name == "div"]
        for entry in [*later, *odds] or tables[:1]:
            if origin := origin_of(tape, output := entry.outputs[0]):
                table = output.reshape(len(actions), -1) if odds else None
                if table is not None and not origin.treatment().are_probs:
                    table = table.float().softmax(-1)
                site = entry.site if table is None else site
                return Drawn("outside", site, tape, origin, actions.to(output.device), table)
        return None

    def _of_choice(self, tape: Tape, entry: Entry) -> Drawn | None:
        given, chosen = entry.args[0], entry.outputs[-1]
        if chosen.is_floating_point() or not _has_rows(given, chosen.numel()):
            return None
        if not dense(chosen) or _is_overwritten(tape, entry, given, chosen):
            return None
        how: How = "argmax"
        table = None
        if entry.op.name == "multinomial":
            how, table = "multinomial", given
        elif gumbel := self._behind_gumbel(tape, entry):
            how, (given, entry_with_noise, table) = "gumbel", gumbel
        elif self._without_odds >= _MOST_WITHOUT_ODDS:
            return None
        if not (origin := origin_of(tape, given, entry_with_noise if how == "gumbel" else entry)):
            return None
        table = None if table is None else table.reshape(chosen.numel(), -1)
        by_torch = how == "multinomial" and entry.site.through is not None
        return Drawn(how, entry.site, tape, origin, chosen.reshape(-1, 1), table, None, by_torch)

    def _behind_gumbel(
        self, tape: Tape, argmax: Entry
    ) -> tuple[torch.Tensor, Entry, torch.Tensor] | None:
        """The tensor that Gumbel noise was added to, that sum, and the probabilities."""
        entry = _maker(tape, argmax.args[0]) if self._noises else None
        while entry and len(entry.inputs) == 1 and entry.op.name in ("div", "mul", *NORMALISERS):
            entry = _maker(tape, entry.inputs[0])
        if not entry or entry.op.name not in ("add", "sub", "div") or len(entry.inputs) != 2:
            return None
        given, noise = entry.inputs
        if entry.op.writes or given.shape != noise.shape or not measurable(given):
            return None
        if not (measurable(noise) and (source := self._noise_behind(tape, noise))):
            return None
        draw, waits = source[0], source[1].float()
        waits = waits if draw.op.name == "exponential" else -waits.log()
        wanted = {"add": -waits.log(), "sub": waits.log(), "div": waits}[entry.op.name]
        if wanted.shape != noise.shape or not (wanted - noise).abs().median() < 0.01:
            return None
        return given, entry, given if entry.op.name == "div" else given.float().softmax(-1)

    def _noise_behind(self, tape: Tape, tensor: torch.Tensor) -> tuple[Entry, torch.Tensor] | None:
        """The draw from which it follows by functions of one argument, and what that drew."""
        for _ in range(_NOISE_STEPS):
            if draw := self._draw_of(tape, tensor):
                return draw, draw.outputs[0]
            if not (entry := tape.maker(tensor)) or len(entry.inputs) != 1:
                break
            tensor = entry.inputs[0]
        return None

    def _draw_of(self, tape: Tape, tensor: torch.Tensor) -> Entry | None:
        place = self._noises.get(memory_of(tensor), -1) - tape.entries[0].index
        draw = tape.entries[place] if 0 <= place < len(tape.entries) else None
        return draw if draw and memory_of(draw.outputs[0]) == memory_of(tensor) else None

    def _of_sum(self, tape: Tape, entry: Entry) -> Drawn | None:
        """A Gaussian draw that is written as mean + deviation × noise."""
        if entry.op.writes or len(entry.inputs) != 2:
            return None
        for mean, scaled in (entry.inputs, entry.inputs[::-1]):
            product = tape.maker(scaled)
            if product is None or product.op.name != "mul":
                continue
            for noise, deviation in (product.args, product.args[::-1]):
                draw = self._draw_of(tape, noise) if measurable(noise) else None
                if draw and _is_standard_normal(draw) and not _is_overwritten(tape, draw, noise):
                    return _gaussian(tape, entry, mean, deviation, product)
        return None


def _of_normal(tape: Tape, entry: Entry) -> Drawn | None:
    return _gaussian(tape, entry, entry.args[0], (*entry.args, 1.0)[1], entry)


def _gaussian(
    tape: Tape, entry: Entry, mean: torch.Tensor, deviation: torch.Tensor | float, scaling: Entry
) -> Drawn | None:
    action = entry.outputs[0]
    if not (measurable(mean) and measurable(action) and mean.shape == action.shape):
        return None
    if not (isinstance(deviation, int | float) or measurable(deviation)):
        return None
    if _is_overwritten(tape, entry, action, mean) or not (origin := origin_of(tape, mean, entry)):
        return None
    site = scaling.site
    if isinstance(deviation, torch.Tensor):  # The line that squares it, or hands it to `Normal`
        for earlier in tape.behind_views(deviation):
            site = earlier.site if is_square(earlier) or earlier.site.through else site
    width = action.shape[-1]
    table = torch.as_tensor(deviation, device=action.device).expand(action.shape)
    table, action, mean = (part.reshape(-1, width) for part in (table, action, mean))
    by_torch = bool(entry.site.through and entry.site.through.co_name in ("sample", "rsample"))
    return Drawn("gaussian", site, tape, origin, action, table, mean, by_torch)


def _is_standard_normal(draw: Entry) -> bool:
    numbers = [value for value in draw.args if isinstance(value, int | float)]
    return draw.op.name.startswith("randn") or (
        draw.op.name == "normal" and numbers in ([], [0, 1])
    )


def _maker(tape: Tape, tensor: torch.Tensor) -> Entry | None:
    return next((entry for entry in tape.behind_views(tensor) if not only_moves(entry)), None)


def _has_rows(table: object, rows: int) -> bool:
    """Whether it has a row of at least two numbers for each of so many actions."""
    if not measurable(table) or not table.dim():
        return False
    return table.shape[-1] > 1 and table.numel() == rows * table.shape[-1]


def _is_overwritten(tape: Tape, entry: Entry, *tensors: torch.Tensor) -> bool:
    """The tape is examined some time after an operation has run."""
    writers = (tape.writers(tensor) for tensor in tensors)
    return any(each and each[-1].index > entry.index for each in writers)


def _whole_numbers(action: object) -> torch.Tensor | None:
    if isinstance(action, int | np.integer | np.ndarray):
        array = np.array(action)
        action = torch.from_numpy(array) if array.dtype.kind == "i" else None
    if isinstance(action, torch.Tensor) and dense(action) and not action.is_floating_point():
        return action.long().reshape(-1, 1)
    return None
