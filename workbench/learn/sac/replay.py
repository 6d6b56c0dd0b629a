"""The replay buffer: the latest steps of all agents, on the device."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.core.errors import SettingError
from workbench.cuda.backend import Backend
from workbench.cuda.memory import require_memory
from workbench.learn.sac.settings import AgentSettings


class Batch(NamedTuple):
    """Sampled transitions. The critics' target is rewards + discounts × V(next_states)."""

    states: Tensor
    squashed: Tensor
    rewards: Tensor
    next_states: Tensor
    discounts: Tensor


class Replay:
    """A ring buffer of steps, each with a row for every agent.

    A row holds the state, squashed action, next state, reward, and the flags terminated and ended.
    """

    def __init__(
        self, backend: Backend, state_size: int, action_size: int, settings: AgentSettings
    ) -> None:
        self._backend, self._settings = backend, settings
        self._widths = [state_size, action_size, state_size, 1, 1, 1]
        self._rows = torch.empty(0, 0, sum(self._widths), dtype=torch.float32)
        self.added = 0
        """Steps, including those that have been overwritten."""

    @property
    def agents(self) -> int | None:
        """The number of agents, which is known once a step is stored."""
        return self._rows.shape[1] or None

    @property
    def steps(self) -> int:
        return min(self.added, len(self._rows))

    @property
    def size(self) -> int:
        return self.steps * self._rows.shape[1]

    @property
    def steps_needed(self) -> int:
        return max(1, int(self._settings.min_buffer_size) // (self.agents or 1))

    def allocate(self, agents: int) -> None:
        settings, width = self._settings, sum(self._widths)
        steps = settings.buffer_size // agents
        if steps < settings.nstep:
            problem = f"must hold {settings.nstep:,} × {agents:,} transitions (n-step × agents)."
            raise SettingError("buffer_size", problem)
        what = f"a buffer of {steps * agents:,} transitions"
        require_memory(self._backend, steps * agents * width * 4, what, "buffer_size")
        with torch.inference_mode(False):
            self._rows = self._rows.new_empty(steps, agents, width, device=self._backend.device)

    def add(
        self,
        states: Tensor,
        squashed: Tensor,
        next_states: Tensor,
        rewards: Tensor,
        terminated: Tensor,
        truncated: Tensor,
    ) -> None:
        if self.agents is None:
            self.allocate(len(states))
        if self.added and self._settings.nstep > 1:
            # A reset that nobody flagged still shows: this step starts elsewhere.
            *_, led_to, _, _, ended = self._step(self.added - 1).split(self._widths, -1)
            ended.masked_fill_((led_to != states).any(-1, keepdim=True), 1)
        last = torch.stack([rewards, terminated, torch.maximum(terminated, truncated)], -1)
        torch.cat([states, squashed, next_states, last], -1, out=self._step(self.added))
        self.added += 1

    def batch(self, indices: Tensor, standardise_rewards: Any) -> Batch:
        """Gathers n-step transitions. A return stops at its episode's end, or the newest step."""
        settings, table = self._settings, self._rows.flatten(0, 1)
        first = table.index_select(0, indices).split(self._widths, -1)
        states, squashed, next_states, rewards, terminated, _ = first
        if settings.nstep == 1:
            discounts = settings.gamma * (1 - terminated.squeeze(-1))
            rewards = standardise_rewards(rewards).squeeze(-1)
            return Batch(states, squashed, rewards, next_states, discounts)

        capacity, agents, _ = self._rows.shape
        ahead = torch.arange(settings.nstep, device=indices.device)[:, None]
        newer_steps = (self.added - 1 - indices // agents) % capacity
        # [n, B]. Past the newest step it repeats that one, so no unwritten row is read.
        chain = (indices + torch.minimum(ahead, newer_steps) * agents) % len(table)
        rewards, _, ended = table[:, -3:][chain].unbind(-1)
        counts = (ahead <= newer_steps) & (ended.cumsum(0) == ended)
        lengths, weights = counts.sum(0), counts * torch.pow(settings.gamma, ahead.float())
        total = (weights * standardise_rewards(rewards)).sum(0)
        divisors = {"sum": 1, "mean": lengths, "weighted_mean": weights.sum(0)}
        last = table.index_select(0, chain.gather(0, lengths[None] - 1)[0])
        _, _, next_states, _, terminated, _ = last.split(self._widths, -1)
        discounts = torch.pow(settings.gamma, lengths.float()) * (1 - terminated.squeeze(-1))
        rewards = total / divisors[settings.nstep_reward_reduction]
        return Batch(states, squashed, rewards, next_states, discounts)

    def state_dict(self) -> dict[str, Any]:
        # A copy, since saving a slice would save all the memory behind it.
        return {"added": self.added, "rows": self._rows[: self.steps].to("cpu", copy=True)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.added, rows = state["added"], state["rows"]
        if self.added:
            self.allocate(rows.shape[1])
            self._rows[: self.steps] = rows

    def __getstate__(self) -> dict[str, Any]:
        """Holds only the rows that are filled: the rest is large, and uninitialised."""
        return vars(self) | {"_rows": self.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(
            state, _rows=torch.empty(0, 0, sum(state["_widths"]), dtype=torch.float32)
        )
        self.load_state_dict(state["_rows"])

    def _step(self, number: int) -> Tensor:
        return self._rows[number % len(self._rows)]
