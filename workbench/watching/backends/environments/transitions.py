"""Pairs what an environment returns with the observation and the action before it."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from workbench.envs.conventions import Convention, Outcome, Start, convention_of, with_rows
from workbench.watching.arrays import as_numpy, is_array, share_memory, snapshot
from workbench.watching.events import EnvStep, Events, Share

_MOST_PARTS = 256
_MOST_SPLIT_ROWS = 16_000
"""Following single rows of a pool is slow, so it stops after so many in one traced window."""


class Part:
    """Stands for one agent, or for some rows of a pool, as an environment of its own."""

    def __init__(self, action_space: Any, autoreset: str | None) -> None:
        self.action_space, self.metadata = action_space, {"autoreset_mode": autoreset}
        self.observation = self.action = None


@dataclass
class _Known:
    """What is remembered of one outermost environment, while that lives."""

    reference: weakref.ref[Any]
    observation: Any = None
    """A copy of the latest."""
    original: Any = None
    rows: Any = None
    """The numbers of the environments that the latest was of, if they were given."""
    action: Any = None
    parts: dict[Any, Part] = field(default_factory=dict)
    block: int = 0
    """How many rows each part of a pool has; 0 while all are stepped together."""


class Transitions:
    """Emits `EnvStep`. Agents, and rows of a pool that step apart, each get their own."""

    def __init__(self, events: Events) -> None:
        self._emit = events.emit
        self._known: dict[int, _Known] = {}
        self._split_rows = 0

    def forget(self) -> None:
        """Call it when steps go unseen, so that no transition spans the gap."""
        self._split_rows = 0
        for known in list(self._known.values()):
            known.observation = known.original = known.action = known.rows = None
            for part in known.parts.values():
                part.observation = part.action = None

    def started(self, env: Any, start: Start) -> None:
        known, copy = self._of(env), snapshot(start.observation)
        rows = None if start.rows is None else as_numpy(start.rows).tolist()
        if known.block or not self._is_whole(env, rows):
            if known.block or known.observation is None:
                for part, place in self._blocks(env, known, rows) or ():
                    part.observation = _take(copy, place)
                known.rows = rows
            else:
                known.observation = with_rows(known.observation, rows, copy)
            return
        known.observation, known.original, known.rows = copy, start.observation, rows

    def sent(self, env: Any, action: Any, rows: Any) -> None:
        """`action` is a copy. Without `rows` it is for the environments that were returned last."""
        known = self._of(env)
        known.action, rows = action, known.rows if rows is None else as_numpy(rows).tolist()
        if known.block or not self._is_whole(env, rows):
            for part, place in self._blocks(env, known, rows) or ():
                part.action = _take(action, place)

    def stepped(self, env: Any, convention: Convention, action: Any, outcome: Outcome) -> None:
        """`action` is a copy, or None if it was `sent`."""
        known, after = self._of(env), snapshot(outcome.observation)
        known.rows = None if outcome.rows is None else as_numpy(outcome.rows).tolist()
        action, known.action = known.action if action is None else action, None
        if convention.by_agent and isinstance(after, dict):
            self._step_agents(env, known, convention, action, outcome._replace(observation=after))
        elif known.block or not self._is_whole(env, known.rows):
            self._step_rows(env, known, outcome._replace(observation=after))
        else:
            overwrote = share_memory(known.original, outcome.observation)
            before, known.observation, known.original = known.observation, after, outcome[0]
            self._emit(EnvStep(env, before, action, outcome[1], after, *outcome[2:5], overwrote))

    def _step_agents(
        self, env: Any, known: _Known, convention: Convention, action: Any, outcome: Outcome
    ) -> None:
        """An agent that has just joined took no action, so its first observation is a start."""
        actions = action if isinstance(action, dict) else {}
        before = known.observation if isinstance(known.observation, dict) else {}
        known.observation = after = outcome.observation
        if len(known.parts) > _MOST_PARTS:
            known.parts = {agent: part for agent, part in known.parts.items() if agent in after}
        given = outcome.reward.keys() & outcome.terminated.keys() & after.keys()
        agents = [agent for agent in actions if agent in given]
        for number, agent in enumerate(agents[:_MOST_PARTS], 1):
            if (part := known.parts.get(agent)) is None:
                part = known.parts[agent] = Part(convention.action_space(env, agent), None)
            reward, terminated, truncated, info = (
                each.get(agent) if isinstance(each, Mapping) else None for each in outcome[1:5]
            )
            share = Share.LAST_AGENT if number == len(agents) else Share.AGENT
            seen = before.get(agent), actions[agent], reward, after[agent]
            self._emit(EnvStep(part, *seen, terminated, truncated, info, share=share))

    def _step_rows(self, env: Any, known: _Known, outcome: Outcome) -> None:
        """A row that has been sent no action brings its first observation."""
        if (blocks := self._blocks(env, known, known.rows)) is None:
            seen = None, None, outcome.reward, outcome.observation
            self._emit(EnvStep(env, *seen, *outcome[2:5], share=Share.ANY_ROWS))
        for part, place in blocks or ():
            after, reward, *others = (_take(each, place) for each in outcome[:5])
            before, action = part.observation, part.action
            part.observation, part.action = after, None
            if action is not None:
                self._emit(EnvStep(part, before, action, reward, after, *others, share=Share.ROWS))

    def _blocks(self, env: Any, known: _Known, rows: Any) -> list[tuple[Part, slice]] | None:
        """The parts that these rows make up: one, if a pool keeps to whole blocks, or one each."""
        if not rows:
            return None
        count = len(rows)
        is_block = rows[0] % count == 0 and rows == list(range(rows[0], rows[0] + count))
        block = count if is_block and known.block in (0, count) else 1
        if block != known.block:
            known.block, known.parts = block, {}
        if block < count:
            self._split_rows += count
            if self._split_rows > _MOST_SPLIT_ROWS or max(rows) >= _MOST_PARTS:
                known.parts = {}
                return None
        for row in set(rows[::block]) - known.parts.keys():
            convention = convention_of(env)
            known.parts[row] = Part(convention.action_space(env), convention.autoreset(env))
        return [(known.parts[rows[at]], slice(at, at + block)) for at in range(0, count, block)]

    def _is_whole(self, env: Any, rows: list[int] | None) -> bool:
        if rows is None:
            return True
        size = convention_of(env).size(env)
        return rows == list(range(size or len(rows)))

    def _of(self, env: Any) -> _Known:
        if (known := self._known.get(key := id(env))) is None:
            if not type(env).__weakrefoffset__:  # What is kept of it could never be freed.
                return _Known(weakref.ref(self))
            known = self._known[key] = _Known(weakref.ref(env, lambda _: self._known.pop(key, 0)))
        return known


def _take(value: Any, place: slice) -> Any:
    """Some rows of each array in a value. Whatever has no rows is left out."""
    if isinstance(value, Mapping):
        return {key: _take(part, place) for key, part in value.items()}
    return value[place] if is_array(value) and value.ndim else None
