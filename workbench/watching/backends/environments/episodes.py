"""Adds rewards up into the returns of episodes."""

from typing import Any

from workbench.envs.conventions import Outcome
from workbench.watching.arrays import as_numpy, is_array
from workbench.watching.events import EpisodeEnd, Events, Measurement

SERIES = "episode_return@env"
_MAX_ENVIRONMENTS = 100_000


class Episodes:
    """Emits `EpisodeEnd`, from the innermost environment's rewards: no wrapper has scaled those."""

    def __init__(self, events: Events) -> None:
        self._emit = events.emit
        self._running: dict[int, Any] = {}
        self._samples = 0
        """Steps, summed over environments."""

    def restart(self, env: object, only_some: bool) -> None:
        """Call it at a reset, which is all that an environment learns of a wrapper's time limit."""
        running = self._running.get(id(env))
        if type(running) is float:
            self._ended(running, running)
        elif only_some:  # Those that ended start from 0 already.
            return
        self._running.pop(id(env), None)

    def add(self, env: object, outcome: Outcome) -> None:
        reward, ends = outcome.reward, outcome[2 : 3 if outcome.truncated is None else 4]
        if len(self._running) > _MAX_ENVIRONMENTS:
            self._running.clear()
        if type(reward) is float or not is_array(reward) or reward.ndim == 0:
            if hasattr(reward, "__float__"):
                self._samples += 1
                total = self._running.pop(id(env), 0.0) + float(reward)
                if (ends[0] is not False or ends[-1] is not False) and any(map(_is_set, ends)):
                    self._ended(total, total)
                else:
                    self._running[id(env)] = total
            return
        import numpy as np

        with np.errstate(all="ignore"):  # The script may have asked NumPy to warn, or to raise.
            self._add_batch(env, reward, ends, outcome.rows)

    def _ended(self, returns: Any, mean: float) -> None:
        self._emit(Measurement(SERIES, self._samples, mean))
        self._emit(EpisodeEnd(returns))

    def _add_batch(self, env: object, reward: Any, ends: tuple[Any, ...], rows: Any) -> None:
        import numpy as np

        rewards = as_numpy(reward).reshape(len(reward), -1).mean(1)  # over an environment's agents
        self._samples += len(rewards)
        running = self._running.get(id(env), 0.0)
        if rows is None:
            totals = rewards + (running if np.shape(running) == rewards.shape else 0.0)
        else:
            rows, running = as_numpy(rows), np.atleast_1d(running)
            if (missing := rows.max() + 1 - len(running)) > 0:
                running = np.pad(running, (0, missing))
            totals = rewards + running[rows]
        flags = [as_numpy(end) for end in ends if is_array(end) or isinstance(end, bool)]
        ended = sum(
            flag.reshape(len(totals), -1).all(1) if flag.size % len(totals) == 0 else flag.all()
            for flag in flags
        )
        chosen = np.broadcast_to(np.greater(ended, 0), totals.shape)
        if chosen.any():
            self._ended(totals[chosen], float(totals[chosen].mean()))
            totals[chosen] = 0.0
        if rows is not None:
            running[rows], totals = totals, running
        self._running[id(env)] = totals


def _is_set(flag: Any) -> bool:
    return bool(flag.all() if hasattr(flag, "all") else isinstance(flag, int) and flag)
