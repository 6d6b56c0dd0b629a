"""The on-policy trainer in the economy: its curriculum, multipliers, records and best responses."""

import math
from typing import Any

import torch

from workbench.learn.checkpoint import checkpoint_bytes
from workbench.learn.curriculum import EconomySettings
from workbench.learn.economy_records import Played, dense_log, episode_means, snapshot_of
from workbench.learn.on_policy.stepping import Step, Stepper
from workbench.learn.ppo import PPO
from workbench.runs.folder import EPISODE

_DEBTS = {"consumer": "debts", "firm": "firm_debts"}
_SHOWN_COPIES = 32


class EconomyTrainer(PPO):
    settings: EconomySettings

    def __init__(self, settings: EconomySettings) -> None:
        self.needs_same_rules = settings.responder is not None
        super().__init__(settings)
        self.multipliers = dict.fromkeys(_DEBTS, float(settings.debt_multiplier))
        if settings.responder:  # It responds to the same penalty that it learned under.
            self.multipliers = dict(self.started_from["multipliers"])
        self._updates = dict.fromkeys(_DEBTS, 0)
        self._played: Played = []

    def learns(self, role: str) -> bool:
        return self.settings.learns(role, self.iteration)

    def entropy_weight(self, role: str) -> float:
        return self.settings.entropy_weight(role, self.iteration)

    def prepare(self, stepper: Stepper) -> None:
        dials = [self.settings.aversion(self.iteration), *self.multipliers.values()]
        stepper.adapter.env.state["dials"].copy_(torch.tensor(dials))
        stepper.limits = {
            role: torch.tensor([[allowed]], device=self.target.device)
            for role, allowed in self.settings.allowed(self.iteration).items()
            if self.roles[role].plan.pinned is None and not all(allowed)
        }
        stepper.restart()  # Work aversion is observed, so the first observation has changed.

    def play(self) -> list[Step]:
        self.prepare(self.stepper)
        self._played = self._episode(self.stepper)
        return [step for step, _ in self._played]

    def iterate(self) -> dict[str, float]:
        settings, iteration = self.settings, self.iteration
        metrics = super().iterate() | {"work_aversion": settings.aversion(iteration)}
        state, means = self.stepper.adapter.env.state, episode_means(self._played)
        debts = {role: state[name].mean() for role, name in _DEBTS.items()}
        values = torch.stack([*(each.mean() for each in means.values()), *debts.values()])
        self.ranks.average([values], self.stepper.adapter.num_envs)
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
        copies = min(_SHOWN_COPIES, self.stepper.adapter.num_envs)  # Only so many are known to fit.
        means = episode_means(self._episode(self.fresh_stepper(copies)))
        series = {name: values.tolist() for name, values in means.items()}
        return {EPISODE: {"env": "rbc", "step": self.step, "series": series}}

    def files(self, final: bool) -> dict[str, bytes]:
        settings, iteration, files = self.settings, self.iteration, {}
        # Already at the last update: its episode is in no checkpoint, so a kill would lose it.
        final = self.step >= settings.total_steps
        every = min(settings.networks_every, 100) if settings.responder else settings.networks_every
        if every and (final or iteration % every == 0):
            roles = {name: learner.saved_networks() for name, learner in self.roles.items()}
            agent = {"step": self.step, "scored": settings.scored_role, "roles": roles}
            saved = {"settings": settings.stored(), "agent": agent | self._own_state()}
            files[f"networks-{iteration:07d}.pt"] = checkpoint_bytes(saved)
        if settings.log_every and self._played and (final or iteration % settings.log_every == 0):
            files[f"dense-{iteration:07d}.npz"] = dense_log(self._played)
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

    def _episode(self, stepper: Stepper) -> Played:
        """Each step, with the state before it and what was consumed and exported in it."""
        env, played, length = stepper.adapter.env, [], self.settings.episode_steps
        before = snapshot_of(env)
        for step in stepper.each(length, self.iteration * length):
            traded = {name: env.state[name].clone() for name in ("consumption", "exports")}
            played.append((step, before | traded))
            before = snapshot_of(env)
        return played
