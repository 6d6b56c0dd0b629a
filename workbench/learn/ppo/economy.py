"""PPO in the economy: its curriculum, debt multipliers, dense logs and best responses."""

import io
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch

from workbench.envs.economy import raw_states
from workbench.envs.options import (
    FIRM_ACTIONS,
    GOVERNMENT_ACTIONS,
    HOURS,
    ORDER_LEVELS,
    ROLES,
)
from workbench.learn.checkpoint import checkpoint_bytes
from workbench.learn.ppo.curriculum import EconomySettings
from workbench.learn.ppo.rollout import Runner, Step
from workbench.learn.ppo.trainer import PPO
from workbench.runs.folder import EPISODE

Episode = list[tuple[Step, dict[str, torch.Tensor]]]
"""Each step of an episode, with the state before it and what was consumed and exported in it."""

_BEFORE_A_STEP = (
    *("prices", "wages", "stocks", "shortages", "taxes", "time"),
    *("budgets", "firm_budgets", "capital", "dials", "aversions", "exponents"),
)
_TRADED = ("consumption", "exports")
_DEBTS = {"consumer": "debts", "firm": "firm_debts"}
_SHOWN_ENVS = 32


class EconomyTrainer(PPO):
    """PPO under the economy's curriculum. Each rollout is one whole episode."""

    settings: EconomySettings

    def __init__(self, settings: EconomySettings) -> None:
        super().__init__(settings)
        self.multipliers = dict.fromkeys(_DEBTS, float(settings.debt_multiplier))
        if settings.responder:  # It responds to the same penalty that it learned under.
            self.multipliers = dict(self.started_from["multipliers"])
        self._updates = dict.fromkeys(_DEBTS, 0)
        self._last_episode: Episode = []

    def learns(self, role: str) -> bool:
        return self.settings.learns(role, self.iteration)

    def entropy_coef(self, role: str) -> float:
        return self.settings.entropy_weight(role, self.iteration)

    def prepare(self, runner: Runner) -> None:
        dials = [self.settings.aversion(self.iteration), *self.multipliers.values()]
        runner.adapter.env.state["dials"].copy_(torch.tensor(dials))
        runner.extra_masks = {
            role: torch.tensor([[allowed]], device=self.backend.device)
            for role, allowed in self.settings.allowed(self.iteration).items()
            if self.roles[role].config.pinned is None and not all(allowed)
        }
        runner.kept_state = _BEFORE_A_STEP + _TRADED
        runner.reset()  # Work aversion is observed, so the first observation has changed.

    def play(self) -> list[Step]:
        self.prepare(self.runner)
        self._last_episode = self._play_episode(self.runner, self.graph.steps)
        return [step for step, _ in self._last_episode]

    def iterate(self) -> dict[str, float]:
        settings, iteration = self.settings, self.iteration
        metrics = super().iterate() | {"work_aversion": settings.aversion(iteration)}
        state, means = self.runner.adapter.env.state, _episode_means(self._last_episode)
        debts = {role: state[name].mean() for role, name in _DEBTS.items()}
        values = torch.stack([*(each.mean() for each in means.values()), *debts.values()])
        self.ranks.average([values], self.runner.adapter.num_envs)
        names = [*means, *(f"{role}/debt" for role in debts)]
        metrics |= dict(zip(names, values.tolist(), strict=True))
        for role in _DEBTS:
            metrics[f"{role}/multiplier"] = self.multipliers[role]
            if settings.learns(role, iteration) and not settings.responder:
                self._updates[role] += 1
                if self._updates[role] % settings.debt_period == 0:
                    change = settings.debt_rate * (
                        metrics[f"{role}/debt"] - settings.debt_tolerance
                    )
                    self.multipliers[role] = max(0.0, self.multipliers[role] + change)
        return metrics

    def documents(self) -> dict[str, dict[str, Any]]:
        num_envs = min(_SHOWN_ENVS, self.runner.adapter.num_envs)  # That many fit in memory.
        runner = self.evaluation_runner(num_envs)
        play = partial(runner.unchecked_steps, self.settings.episode_steps)
        means = _episode_means(self._play_episode(runner, play))
        series = {name: values.tolist() for name, values in means.items()}
        return {EPISODE: {"env": "rbc", "step": self.step, "series": series}}

    def files(self, final: bool) -> dict[str, bytes]:
        settings, iteration, files = self.settings, self.iteration, {}
        # Write at the last update: no checkpoint holds its episode, so a kill would lose it.
        final = self.step >= settings.total_steps
        every = min(settings.networks_every, 100) if settings.responder else settings.networks_every
        if every and (final or iteration % every == 0):
            roles = {name: model.saved_networks() for name, model in self.roles.items()}
            agent = {"step": self.step, "scored": settings.scored_role, "roles": roles}
            saved = {"settings": settings.stored(), "agent": agent | self._own_state()}
            files[f"networks-{iteration:07d}.pt"] = checkpoint_bytes(saved)
        if (
            settings.log_every
            and self._last_episode
            and (final or iteration % settings.log_every == 0)
        ):
            files[f"dense-{iteration:07d}.npz"] = _dense_log(self._last_episode)
        return files

    def results(self) -> dict[str, Any]:
        results, role = super().results(), self.settings.responder
        if role and "final_return" in (own := results["roles"][role]):
            results["best_response"] = {
                "role": role,
                "gain": own["final_return"] - own["initial_return"],
                "error": math.hypot(own["final_error"], own["initial_error"]),
            }
        return results

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | self._own_state()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.multipliers, self._updates = dict(state["multipliers"]), dict(state["updates"])

    def _own_state(self) -> dict[str, Any]:
        return {"multipliers": dict(self.multipliers), "updates": dict(self._updates)}

    def _play_episode(self, runner: Runner, play: Callable[[], Iterable[Step]]) -> Episode:
        before = {name: runner.adapter.env.state[name].clone() for name in _BEFORE_A_STEP}
        episode = []
        for step in runner.checked(play(), self.iteration * self.settings.episode_steps):
            episode.append((step, before | {name: step.state[name] for name in _TRADED}))
            before = step.state
        return episode


def _episode_means(episode: Episode) -> dict[str, torch.Tensor]:
    """Returns series [steps], each averaged over environments, and over firms or consumers."""

    def over_steps(name: str) -> torch.Tensor:
        return torch.stack([state[name] for _, state in episode])

    work = torch.stack([step.draws["consumer"].actions[..., -2] for step, _ in episode])
    income_tax, corporate_tax = over_steps("taxes").mean(1).T
    return {
        "price": over_steps("prices").mean((1, 2)),
        "wage": over_steps("wages").mean((1, 2)),
        "income_tax": income_tax,
        "corporate_tax": corporate_tax,
        "consumption": over_steps("consumption").sum(-1).mean((1, 2)),
        "hours": HOURS[1] * work.float().mean((1, 2)),
    }


def _dense_log(episode: Episode) -> bytes:
    """Builds an .npz of arrays [envs, steps, agents, ...], which docs/built-in.md lists."""
    states = [raw_states(state) for _, state in episode]
    parts = {name: [state[name] for _, state in episode] for name in _TRADED}
    for role in ROLES:
        parts[f"{role}_states"] = [state[role] for state in states]
        parts[f"{role}_actions"] = [step.draws[role].actions for step, _ in episode]
        parts[f"{role}_rewards"] = [step.outcome.rewards[role] for step, _ in episode]
    arrays = {name: torch.stack(steps, 1).cpu().numpy() for name, steps in parts.items()}
    arrays |= {
        "consumer_order_table": np.arange(ORDER_LEVELS),
        "consumer_hours_table": np.array(HOURS),
        "firm_action_table": np.array(FIRM_ACTIONS),
        "government_action_table": np.array(GOVERNMENT_ACTIONS),
    }
    buffer = io.BytesIO()
    np.savez_compressed(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()
