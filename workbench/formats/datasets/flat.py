"""A dataset from arrays with a row for each step, as D4RL and most people's own code save them."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.core.errors import InputError
from workbench.formats.datasets.dataset import MAX_ACTIONS, MAX_METRICS, ROW_BYTES, Budget, Dataset
from workbench.formats.datasets.episodes import TIME_LIMIT, in_episodes
from workbench.formats.limits import require_at_most
from workbench.formats.masks import allowed_by
from workbench.formats.names import Match, Vocabulary, in_numeric_order, spelling
from workbench.formats.stored import Array, Stored, in_memory

NO_NEXT = "no next observation was logged"

_NAMES = Vocabulary(
    *("observations", "next_observations", "actions", "next_actions", "rewards", "terminated"),
    *("dones", "episode_starts", "discounts", "steps", "time_diffs", "action_count"),
    *("probabilities", "log_probabilities", "masks", "next_masks"),
    truncated=("time_outs",),
    not_terminated=("not_dones",),
    episode_ids=("env_ids",),
)
_ENV_IDS = Vocabulary("env_ids")
_METRICS = "metrics"
_NESTED = ("observations", "next_observations")
_ENDS = ("terminated", "not_terminated", "dones")
_BOUNDARIES = (*_ENDS, "truncated", "episode_starts", "episode_ids", "discounts")


class MisfitError(InputError):
    """Arrays that go together have nearly, but not quite, the same number of rows."""


# Which array is which


def roles_in(names: Iterable[str]) -> dict[str, list[str]]:
    """Returns the best names for each role. Only metrics and nested observations have several."""
    found: dict[str, dict[tuple[bool, int, int], list[str]]] = {}
    for name in in_numeric_order(names):
        if located := _match(name.split("/")):
            depth, match = located
            ranked = found.setdefault(match.role, {})
            ranked.setdefault((match.has_affix, depth, match.rank), []).append(name)
    return {role: ranked[min(ranked)] for role, ranked in found.items()}


def _match(parts: list[str]) -> tuple[int, Match] | None:
    """Returns the first part of a path that has a role, as its depth and its match."""
    if parts[-2:] in (["info", "prob"], ["infos", "prob"]):
        return None  # Gymnasium's own: the transition's probability, not the action's.
    for depth, part in enumerate(parts):
        last = depth == len(parts) - 1
        if spelling(part) == "metric" and not last:
            return depth, Match(False, 0, _METRICS, False)
        if spelling(part) == "metadata":
            return None
        match = _NAMES.match(part)
        if match and (last or (match.role in _NESTED and not match.has_affix)):
            return depth, match
    return None


def is_dataset(names: Iterable[str]) -> bool:
    roles = roles_in(names)
    single = all(len(roles.get(role, ())) == 1 for role in ("actions", "rewards"))
    return single and "observations" in roles


def _required_roles(arrays: Mapping[str, Stored]) -> dict[str, list[str]]:
    names = _without_settings(arrays)
    roles, held = roles_in(names), ", ".join(names[:12]) or "no arrays"
    if missing := [role for role in ("observations", "actions", "rewards") if role not in roles]:
        raise InputError(f"it has no {' or '.join(missing)}. It holds: {held}.")
    if not roles.keys() & set(_BOUNDARIES):
        raise InputError(
            "nothing says where its episodes end. Add `terminated` (all true, if each step stands "
            f"alone), or `episode_ids`. It holds: {held}."
        )
    for role, rivals in roles.items():
        if len(rivals) > 1 and role not in (*_NESTED, _METRICS):
            raise InputError(f"both {rivals[0]} and {rivals[1]} could be its {role}. Keep one.")
    return roles


def _without_settings(arrays: Mapping[str, Stored]) -> list[str]:
    """Leaves out what is no column: one number as `discount`, or an `env` of another length."""
    roles = roles_in(arrays)
    sizes = {arrays[name].size for name in roles.get("rewards", [])}
    if sizes <= {1}:
        return list(arrays)
    optional = ("discounts", "time_diffs", "episode_ids", "steps")
    settings = {name for role in optional for name in roles.get(role, []) if arrays[name].size == 1}
    settings |= {n for n, a in arrays.items() if a.size not in sizes and _ENV_IDS.match_last(n)}
    return [name for name in arrays if name not in settings]


def transitions_in(arrays: Mapping[str, Stored]) -> Mapping[str, Stored]:
    """Returns the arrays, with a table's columns among them if the table holds transitions.

    Numbered columns, such as `obs_0` and `obs_1`, become one array. A log has rewards too, and
    perhaps a mean action, so a table must also flag its ends or give the next observations.
    """
    tables = [array for array in arrays.values() if array.columns and len(array.shape) == 2]
    if len(tables) != 1 or is_dataset(arrays):
        return arrays
    [table], groups = tables, defaultdict[str, list[int]](list)
    numbers = {name: number for number, name in enumerate(table.columns)}
    for name in in_numeric_order(numbers):
        stem = re.sub(r"[_ ./\[]*\d+\]?$", "", name)
        # `obs2` and `s2` are next observations, unless they stand in a row of numbered ones.
        is_part = _NAMES.match(stem) and (stem in groups or not _NAMES.match(name))
        groups[stem if is_part else name].append(numbers[name])
    others = {name: array for name, array in arrays.items() if array is not table}
    roles = roles_in([*groups, *others])
    has_ends = roles.keys() & {*_ENDS, "truncated", "episode_starts", "next_observations"}
    if not (has_ends and is_dataset([*groups, *others])):
        return arrays
    values = table.whole()
    return others | {
        name: in_memory(values[:, group if len(group) > 1 else group[0]], from_text=True)
        for name, group in groups.items()
    }


# Reading


def from_arrays(
    arrays: Mapping[str, Stored],
    name: str,
    format: str,
    budget: Budget,
    max_episode_steps: int | None = None,
) -> Dataset:
    """Reads arrays under any known names. Raises `InputError` if they make no dataset."""
    columns = _Columns(arrays, budget)
    states, next_at = columns.states()
    actions, count = columns.actions()
    rows = np.arange(columns.rows)
    terminated, truncated = columns.ends()
    dataset = Dataset(
        name=name,
        format=format,
        states=states,
        at=rows,
        next_at=rows if next_at is None else next_at,
        actions=actions,
        rewards=columns.numbers(columns.roles["rewards"][0]),
        terminated=terminated,
        truncated=truncated,
        source_rows=rows,
        action_count=count,
        metrics=columns.metrics(),
        **columns.optional(actions, count),
    )
    order, starts = columns.order(dataset.ended)
    dataset = dataset if order is None else dataset.take(order)
    if max_episode_steps:
        dataset = _with_time_limit(dataset, starts, max_episode_steps)
    if next_at is None:
        if not (max_episode_steps or columns.has_time_limits or terminated.all()):
            dataset = dataset.noting(_NO_TIME_LIMITS)
        dataset, starts = _leading_to_following_rows(dataset, starts)
    return in_episodes(dataset, starts, sorted_={"episode_ids", "steps"} <= columns.roles.keys())


_NO_TIME_LIMITS = TIME_LIMIT.note(
    "It has neither time-outs nor next observations, so a time limit would go unnoticed.",
    "If the environment had one, give it as max_episode_steps.",
)


class _Columns:
    """Reads the arrays by role, with a row for each transition.

    The rewards set the layout: [rows], [steps, environments] or [episodes, steps].
    """

    def __init__(self, arrays: Mapping[str, Stored], budget: Budget) -> None:
        self._arrays, self._budget = arrays, budget
        self.roles = _required_roles(arrays)
        shape = arrays[self.roles["rewards"][0]].shape
        self._leading = shape[:-1] if len(shape) > 1 and shape[-1] == 1 else shape
        if len(self._leading) not in (1, 2):
            raise InputError(f"its rewards are {list(shape)}; expected [rows] or [steps, envs].")
        self.rows = math.prod(self._leading)
        if not self.rows:
            raise InputError("it holds no transitions.")
        budget.spend(self.rows * ROW_BYTES)
        self.has_time_limits = bool(
            self.roles.keys() & {"truncated", "dones", "episode_starts", "episode_ids"}
        )

    def states(self) -> tuple[Array, Array | None]:
        """Returns the observations, and the index of each row's next one if the file has those."""
        now, later = (self.roles.get(role, []) for role in ("observations", "next_observations"))
        one_more = not later and self._arrays[now[0]].shape[:1] == (self._leading[0] + 1,)
        leading = (self._leading[0] + one_more, *self._leading[1:])
        shapes = [[self._each(name, leading) for name in names] for names in (now, later)]
        if later and shapes[0] != shapes[1]:
            listed = [", ".join(str(list(shape)) for shape in each) for each in shapes]
            raise InputError(f"an observation is {listed[0]}, but a next one is {listed[1]}.")
        widths = [math.prod(shape) for shape in shapes[0]]
        if not sum(widths):
            raise InputError(f"{now[0]} is empty.")
        dtype = np.result_type(*(self._dtype(name) for name in (*now, *later)))
        count = math.prod(leading)
        self._budget.spend(count * sum(widths) * dtype.itemsize * (2 if later else 1))
        states = np.empty((2 if later else 1, count, sum(widths)), dtype)
        for half, names in zip(states, (now, later), strict=False):
            for name, part in zip(names, np.split(half, np.cumsum(widths)[:-1], 1), strict=True):
                _fill(part, self._arrays[name])
        states = states.reshape(-1, *(shapes[0][0] if len(now) == 1 else [sum(widths)]))
        ahead = self.rows if later else count - self.rows
        return states, np.arange(self.rows) + ahead if ahead else None

    def actions(self) -> tuple[Array, int | None]:
        actions, count = discrete_or_not(self._read(self.roles["actions"][0]))
        if count is None:
            return actions, None
        if "action_count" in self.roles:
            stated = self._arrays[self.roles["action_count"][0]]
            if stated.size != 1 or not 1 <= stated.whole().item() <= MAX_ACTIONS:
                raise InputError(f"action_count must be one number from 1 to {MAX_ACTIONS:,}.")
            return actions, int(stated.whole().item())
        for role in ("masks", "probabilities", "log_probabilities"):
            for name in self.roles.get(role, []):
                if (width := math.prod(self._each(name))) > 1:
                    return actions, width
        require_at_most(count, MAX_ACTIONS, "it has {} actions")
        return actions, count

    def ends(self) -> tuple[Array, Array]:
        timeouts, dones = self._flags("truncated"), self._flags("dones")
        if "terminated" in self.roles:
            terminated = self._flags("terminated")
        elif "not_terminated" in self.roles:
            terminated = np.zeros(self.rows, bool)
        elif (alive := self._alive(dones)) is not None:
            terminated = ~alive
        else:
            terminated = dones & ~timeouts
        if "not_terminated" in self.roles:
            terminated = terminated | ~self._flags("not_terminated")
        return terminated, (timeouts | dones) & ~terminated

    def _alive(self, dones: Array) -> Array | None:
        """Without a flag for it, a discount or a mask of 0 may say which rows are terminal."""
        if "discounts" in self.roles and not self.roles.keys() & set(_ENDS):
            return np.not_equal(self.numbers(self.roles["discounts"][0]), 0)
        for name in self.roles.get("masks", []):
            if self._arrays[name].size == self.rows:
                alive: Array = self.numbers(name) != 0
                if not alive.all() and dones[~alive].all():
                    return alive
        return None

    def optional(self, actions: Array, count: int | None) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for role in ("discounts", "time_diffs"):
            for name in self.roles.get(role, []):
                found[role] = self.numbers(name)
        if count is None:
            return found
        for role in ("masks", "next_masks"):
            for name in self.roles.get(role, []):
                if self._each(name) == (count,):
                    found[role] = allowed_by(self._read(name), name)
                elif math.prod(self._each(name)) > 1:  # One flag a row masks something else.
                    raise self._misfit(name, [*self._leading, count])
        for name in self.roles.get("next_actions", []):
            following, width = discrete_or_not(self._read(name))
            found["next_actions"] = None if width is None else following
        for role in ("log_probabilities", "probabilities"):
            for name in self.roles.get(role, []):
                if math.prod(self._each(name)) not in (1, count):
                    raise self._misfit(name, list(self._leading))
                found["probabilities"] = logged_probabilities(self._read(name), actions, role)
        return found

    def metrics(self) -> dict[str, Array]:
        names = self.roles.get(_METRICS, [])
        require_at_most(len(names), MAX_METRICS, "it has {} metrics")
        return {name.split("/", 1)[1]: self.numbers(name) for name in names}

    def order(self, ended: Array) -> tuple[Array | None, Array]:
        """Returns the rows' order by episode or environment, and which of them start one."""
        keys = []
        if len(self._leading) == 2:
            by_episode = ended.reshape(self._leading)[:, -1].all()
            keys.append(np.indices(self._leading)[0 if by_episode else 1].ravel())
        for name in self.roles.get("episode_ids", []):
            keys.append(self._single(name, self._read(name, numeric=False)))
        starts = self._flags("episode_starts")
        if not keys:
            return None, starts
        steps = [self._single(name, self._read(name)) for name in self.roles.get("steps", [])]
        order = np.lexsort([*steps, *keys[::-1]])
        if steps and not (np.diff(steps[0][order]) != 0)[~ended[order][:-1]].all():
            order = np.lexsort(keys[::-1])  # An id that spans episodes, whose steps start again.
        starts = starts[order]
        for key in keys:
            starts[1:] |= key[order[1:]] != key[order[:-1]]
        return order, starts

    def numbers(self, name: str) -> Array:
        return self._single(name, self._read(name)).astype(np.float64)

    def _flags(self, role: str) -> Array:
        if role not in self.roles:
            return np.zeros(self.rows, bool)
        name = self.roles[role][0]
        flags = self._single(name, self._read(name))
        if len(odd := np.flatnonzero((flags != 0) & (flags != 1))):
            raise InputError(f"{name} is {flags[odd[0]]} in row {odd[0]:,}; a flag is 0 or 1.")
        return flags.astype(bool)

    def _single(self, name: str, values: Array) -> Array:
        if values.size != self.rows:
            raise self._misfit(name, list(self._leading))
        return values.ravel()

    def _read(self, name: str, numeric: bool = True) -> Array:
        stored, each = self._arrays[name], self._each(name)
        if numeric:
            self._dtype(name)
        self._budget.spend(stored.size * max(stored.element.width, 2))
        return stored.whole().reshape(self.rows, *each)

    def _each(self, name: str, leading: tuple[int, ...] = ()) -> tuple[int, ...]:
        shape, leading = self._arrays[name].shape, leading or self._leading
        if shape[: len(leading)] != leading:
            raise self._misfit(name, [*leading, "…"])
        return shape[len(leading) :]

    def _dtype(self, name: str) -> np.dtype[Any]:
        element = self._arrays[name].element
        if element.storage.kind not in "biuf":
            raise InputError(f"{name} holds {element.name}; expected real numbers.")
        stored = element.values(np.empty(0, element.storage)).dtype
        native: np.dtype[Any] = stored.newbyteorder("=")
        return native

    def _misfit(self, name: str, wanted: list[Any]) -> InputError:
        shape, rows = self._arrays[name].shape, self._leading[0]
        near = bool(shape) and shape[0] != rows and rows / 2 < shape[0] < rows * 2
        return (MisfitError if near else InputError)(
            f"{name} is {list(shape)}; to go with its {self.rows:,} rewards, "
            f"it should be [{', '.join(map(str, wanted))}]."
        )


def _fill(target: Array, stored: Stored) -> None:
    if stored.column_major or not target.flags.c_contiguous:
        target[:] = stored.whole().reshape(target.shape)
        return
    flat = target.reshape(-1)
    for start, block in stored.blocks():
        flat[start : start + len(block)] = stored.element.values(block)


def discrete_or_not(actions: Array) -> tuple[Array, int | None]:
    """Returns whole numbers or one-hot rows as indices with their count, and others with None."""
    if not actions.size:
        raise InputError("its actions are empty.")
    rows = actions.reshape(len(actions), -1)
    whole = rows.shape[1] == 1 and (np.abs(rows) < 2.0**53).all() and (rows == rows // 1).all()
    # A stray negative one is a fault. Many are a way of numbering, such as -1, 0 and 1.
    if whole and np.count_nonzero(rows < 0) <= len(rows) / 10:
        return rows.ravel().astype(np.int64), max(int(rows.max()) + 1, 1)
    if rows.shape[1] > 1 and ((rows == 0) | (rows == 1)).all() and (rows.sum(1) == 1).all():
        return rows.argmax(1), rows.shape[1]
    return actions, None


def logged_probabilities(values: Array, actions: Array, role: str) -> Array:
    """Returns each logged action's probability, from values for that action or for all."""
    rows = values.reshape(len(actions), -1)
    chosen: Array = rows[np.arange(len(rows)), actions.clip(0, rows.shape[1] - 1)].astype(
        np.float64
    )
    with np.errstate(over="ignore"):
        return np.exp(chosen) if role == "log_probabilities" else chosen


def _with_time_limit(dataset: Dataset, starts: Array, limit: int) -> Dataset:
    rows = np.arange(len(dataset))
    first = np.maximum.accumulate(rows * (starts | np.append(True, dataset.ended[:-1])))
    timed_out = ((rows - first + 1) % limit == 0) & ~dataset.terminated
    return replace(dataset, truncated=dataset.truncated | timed_out)


def _leading_to_following_rows(dataset: Dataset, starts: Array) -> tuple[Dataset, Array]:
    """Takes each next observation from the following row, and drops rows that have none.

    The row after a time limit belongs to another episode. A terminal row needs no next observation.
    """
    lost = (dataset.truncated | np.append(starts[1:], True)) & ~dataset.terminated
    if lost.all():
        raise InputError(f"it holds no transitions: for each row, {NO_NEXT}.")
    following: dict[str, Any] = {
        "next_at": np.where(dataset.terminated, dataset.at, np.roll(dataset.at, -1))
    }
    for name, own in (("next_masks", dataset.masks), ("next_actions", dataset.actions)):
        if getattr(dataset, name) is None and own is not None and dataset.action_count:
            following[name] = np.roll(own, -1, 0)
    dataset = replace(
        dataset, dropped={NO_NEXT: int(lost.sum())} if lost.any() else {}, **following
    )
    return dataset.take(np.flatnonzero(~lost)), (starts | np.roll(lost, 1))[~lost]
