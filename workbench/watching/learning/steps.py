"""Gathers one environment's steps, and turns them into arrays many at a time.

A step only adds copies to a list, so nothing waits for a GPU until the list is converted.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from workbench.envs.conventions import final_observations, is_like, is_per_row, time_limit
from workbench.watching.arrays import as_numpy, is_array, leaves, snapshot
from workbench.watching.events import EnvStep
from workbench.watching.learning.calls import Call, Stack, settle
from workbench.watching.learning.keys import UNKNOWN, Keys, keys_of

ACTION_NUMBERS, SHOWN_NUMBERS = 8, 4
"""So many of an action's, and of an observation's, first numbers are kept."""
ANSWERS = 3
_MOST_PARTS = 6


class End(IntEnum):
    """What became of an episode at a step."""

    NONE = 0
    TERMINATED = 1
    TRUNCATED = 2
    EITHER = 3
    """It ended, and the environment did not say how, or said both."""
    RESET = 4
    """The step only started the next episode, and its action was ignored."""


class Step(NamedTuple):
    """Copies of what one call of `step` took and returned."""

    observation: Any
    action: Any
    reward: Any
    returned: Any
    terminated: Any
    truncated: Any
    """None if not given. With the older interface, True says that `terminated` is no real end."""
    finals: list[tuple[int | None, Any]]
    """Last observations of episodes, each with its environment, or None if it has them all."""
    calls: list[Call]
    stack: Stack
    update: int
    """The optimiser step."""
    is_old_interface: bool


@dataclass
class Chunk:
    """Consecutive steps of one environment, as arrays [steps, environments, …]."""

    steps: list[Step]
    widths: list[int]
    """Of each part of an observation."""
    states: Keys
    """Of the observation before each step, with a last axis for its parts."""
    returned: Keys
    finals: Keys
    shown: NDArray[np.float32]
    actions: NDArray[np.float32]
    rewards: NDArray[np.float32]
    ends: NDArray[np.int8]


def count_of(value: Any) -> int:
    return int(value.numel() if isinstance(value, torch.Tensor) else np.size(value))


def copy_step(event: EnvStep, calls: list[Call], stack: Stack, update: int) -> Step:
    """The script may change what it was given: Stable-Baselines3 adds to the rewards in place."""
    truncated, info, is_old = event.truncated, event.info, event.truncated is None
    finals: list[tuple[int | None, Any]] = []
    if type(info) is not dict or info:
        limits, finals = _read_info(info, event)
        truncated = limits if is_old else truncated
    reward, terminated, truncated = map(snapshot, (event.reward, event.terminated, truncated))
    seen = event.observation, event.action, reward, event.next_observation
    return Step(*seen, terminated, truncated, finals, calls, stack, update, is_old)


def after_reset(step: Step, before: Step | None) -> Step:
    """A reset of only the environments that had ended may have returned only their observations."""
    given = step.observation
    if not (is_array(given) and is_array(step.returned)) or count_of(given) == count_of(
        step.returned
    ):
        return step
    if before is None or not isinstance(given, np.ndarray):
        return step._replace(observation=None)
    ended = np.logical_or(
        before.terminated, False if before.truncated is None else before.truncated
    )
    whole = before.returned.copy()
    if whole[ended].shape != given.shape:
        return step._replace(observation=None)
    whole[ended] = given
    return step._replace(observation=whole)


def _read_info(info: Any, event: EnvStep) -> tuple[Any, list[tuple[int | None, Any]]]:
    """Finds the flags of time limits, and copies of final observations."""
    if is_per_row(info):
        return _read_infos(info, event)
    info = info if isinstance(info, Mapping) else {"": info}
    finals = final_observations(info, _ended(event))
    if not finals and count_of(event.reward) > 1 and is_array(event.next_observation):
        finals += [(None, v) for v in info.values() if is_like(v, event.next_observation)][:1]
    return time_limit(info), [(index, snapshot(final)) for index, final in finals]


def _read_infos(infos: Any, event: EnvStep) -> tuple[Any, list[tuple[int | None, Any]]]:
    """With one dictionary for each environment, as in Stable-Baselines3."""
    ended = [] if torch.is_tensor(event.terminated) else list(_ended(event))
    if not ended or len(infos) != count_of(event.terminated):
        return None, []
    if any(time_limit(infos[index]) is None for index in ended):
        return None, []
    limits = np.zeros(len(infos), bool)
    limits[ended] = [time_limit(infos[index]) for index in ended]
    return limits, [(index, snapshot(final)) for index, final in final_observations(infos, ended)]


def _ended(event: EnvStep) -> Iterator[int]:
    """A generator, so that a GPU is waited for only if it is read."""
    flags = [as_numpy(flag) for flag in (event.terminated, event.truncated) if flag is not None]
    yield from np.flatnonzero(np.logical_or(flags[0], flags[-1])).tolist()


def convert(steps: list[Step], count: int) -> Chunk:
    """Raises TypeError, ValueError or RuntimeError if the steps are not arrays of fixed sizes."""
    length = len(steps)
    distinct = {
        id(o): o for step in steps for o in (step.observation, step.returned) if o is not None
    }
    places = {key: place for place, key in enumerate(distinct)}
    parts = _parts(list(distinct.values()), count)
    keys = np.stack([keys_of(part).cpu().numpy().reshape(-1, count) for part in parts], -1)
    keys = np.concatenate([keys, np.full_like(keys[:1], UNKNOWN)])
    before = [places.get(id(step.observation), -1) for step in steps]
    shown = _first_numbers(parts[0], SHOWN_NUMBERS).reshape(-1, count, SHOWN_NUMBERS)[before]

    def table(values: Sequence[Any]) -> NDArray[np.float32]:
        return _first_numbers(_matrix(values, count), 1).reshape(length, count)

    ends = _ends(steps, table([step.terminated for step in steps]) != 0, count)
    try:
        actions = _first_numbers(_parts([step.action for step in steps], count)[0], ACTION_NUMBERS)
    except (TypeError, ValueError, RuntimeError):
        actions = np.full((length * count, ACTION_NUMBERS), np.nan, np.float32)
    settle((call for step in steps for call in step.calls), parts[0].shape[1])
    return Chunk(
        steps,
        [part.shape[1] for part in parts],
        keys[before],
        keys[[places[id(step.returned)] for step in steps]],
        _final_keys(steps, ends, len(parts)),
        shown,
        actions.reshape(length, count, -1),
        table([step.reward for step in steps]),
        ends,
    )


def answers_in(chunk: Chunk) -> NDArray[np.float32]:
    """The first number of each of the networks' last few outputs before each continuous action."""
    answers = np.full((*chunk.ends.shape, ANSWERS), np.nan, np.float32)
    if (chunk.actions[..., 0] % 1 != 0).any():
        outputs = [
            [o for call in step.calls for o in call.outputs.values()] for step in chunk.steps
        ]
        for back in range(ANSWERS):
            if times := [t for t, each in enumerate(outputs) if len(each) > back]:
                firsts = [outputs[t][-1 - back].reshape(answers.shape[1], -1)[:, 0] for t in times]
                answers[times, :, back] = torch.stack(firsts).float().cpu().numpy()
    return answers


def _ends(steps: list[Step], done: NDArray[np.bool_], count: int) -> NDArray[np.int8]:
    told = [t for t, step in enumerate(steps) if step.truncated is not None]
    ends = np.where(done, End.EITHER, End.NONE).astype(np.int8)
    if told:
        flags = _matrix([steps[t].truncated for t in told], count).reshape(-1, count)
        limit, done = flags.cpu().numpy() != 0, done[told]
        is_old = steps[told[0]].is_old_interface
        at_limit = np.where(
            done, *((End.TRUNCATED, End.NONE) if is_old else (End.EITHER, End.TRUNCATED))
        )
        ends[told] = np.where(limit, at_limit, done * End.TERMINATED)
    return ends


def _final_keys(steps: list[Step], ends: NDArray[np.int8], parts: int) -> Keys:
    keys = np.full((*ends.shape, parts), UNKNOWN)
    given = [(t, *final) for t in np.flatnonzero(ends.any(1)) for final in steps[t].finals]
    for whole in (True, False):
        if chosen := [each for each in given if (each[1] is None) == whole]:
            count = ends.shape[1] if whole else 1
            found = _parts([final for _, _, final in chosen], count)
            if len(found) == parts:
                table = np.stack([keys_of(p).cpu().numpy().reshape(-1, count) for p in found], -1)
                for (t, env, _), row in zip(chosen, table, strict=True):
                    keys[t, slice(None) if env is None else slice(env, env + 1)] = row
    keys[ends == End.NONE] = UNKNOWN
    return keys


def _parts(values: Sequence[Any], count: int) -> list[torch.Tensor]:
    """Observations as matrices with a row for each environment: one for each array in them."""
    if is_array(values[0]):
        return [_matrix(values, count)]
    named = [dict(leaves(value, "")) for value in values]
    if not named[0]:
        raise TypeError("it holds no numbers")
    names = sorted(named[0], key=lambda name: (-count_of(named[0][name]), name))[:_MOST_PARTS]
    if any(each.keys() != named[0].keys() for each in named):
        raise ValueError("its parts change")
    return [_matrix([each[name] for each in named], count) for name in names]


def _matrix(values: Sequence[Any], count: int) -> torch.Tensor:
    if all(isinstance(value, torch.Tensor) for value in values):
        stacked = torch.stack([value.reshape(count, -1) for value in values])
    else:
        stacked = torch.from_numpy(np.array(values).astype(np.float32, copy=False))
    if not stacked.numel():
        raise ValueError("it is empty")
    return stacked.reshape(len(values) * count, -1)


def _first_numbers(rows: torch.Tensor, kept: int) -> NDArray[np.float32]:
    """Filled up with NaN."""
    first = np.full((len(rows), kept), np.nan, np.float32)
    first[:, : rows.shape[1]] = rows[:, :kept].float().cpu().numpy()
    return first
