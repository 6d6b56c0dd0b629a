"""The on-policy trainer, PPO or A2C: collect a rollout, audit it, improve each role's policy."""

from collections import deque
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from workbench.core.errors import InputError, RowError, SettingError, suggest
from workbench.core.findings import Finding
from workbench.envs.adapter import Observation
from workbench.learn.learner import Learner, UnsoundError
from workbench.learn.on_policy import draw_audit
from workbench.learn.on_policy.collecting import Collector
from workbench.learn.on_policy.episodes import mean_returns, record_episode
from workbench.learn.on_policy.networks import Networks
from workbench.learn.on_policy.role import RoleLearner, Rollout
from workbench.learn.on_policy.settings import OnPolicySettings
from workbench.learn.on_policy.sizing import require_room
from workbench.learn.on_policy.starting import load_networks
from workbench.learn.on_policy.stepping import Step, Stepper, adapter_opener, first_look
from workbench.learn.seeds import derived_seed
from workbench.runs.folder import EPISODE
from workbench.samplers.loading import load_function


class PPO(Learner):
    settings: OnPolicySettings
    spans_ranks = True
    checked = ("env.mask", *draw_audit.CODES)
    needs_same_rules = False
    """As the run in `start_from` had."""

    def __init__(self, settings: OnPolicySettings) -> None:
        super().__init__(settings)
        if settings.num_envs < self.ranks.size:
            raise SettingError("num_envs", f"{self.ranks.size} ranks need a copy each.")
        self._open = adapter_opener(settings, self.target)
        copies = self.ranks.share_of(settings.num_envs)
        sample = self._open(1)
        self._notes = first_look(sample, settings, self.ranks)
        sample.close()
        require_room(self.target, settings, sample.roles, copies)
        adapter = self._open(copies)
        self.roles = {
            role.name: RoleLearner(role, settings, self.target, self.ranks)
            for role in adapter.roles
        }
        self.started_from = load_networks(settings, self.roles, self.needs_same_rules)
        sampler = load_function(settings.own_sampler) if settings.own_sampler else settings.sampler
        seed = derived_seed(settings.seed, "rank", self.ranks.rank)
        self.stepper = Stepper(adapter, self.roles, self.target, seed, sampler)
        all_copies = sum(self.ranks.gather(adapter.num_envs))
        self._batch_size = all_copies * settings.rollout_steps
        audits = sum(len(learner.heads.groups) or 1 for learner in self.roles.values())
        self._collectors = {
            name: Collector(name, learner, self.target, adapter.num_envs, all_copies, audits)
            for name, learner in self.roles.items()
        }
        self._scored = (
            next(iter(self.roles)) if settings.scored_role is None else settings.scored_role
        )
        self._evaluations: list[dict[str, tuple[float, float]]] = []

    @property
    def iteration(self) -> int:
        return self.step // self._batch_size

    @property
    def recent_returns(self) -> deque[float]:
        return self._collectors[self._scored].recent_returns

    @property
    def mean_return(self) -> float | None:
        return self._collectors[self._scored].mean_return

    @property
    def weights(self) -> list[torch.Tensor]:
        return [weight for learner in self.roles.values() for weight in learner.weights]

    def iterate(self) -> dict[str, float]:
        """One rollout, and an update of each role whose turn it is."""
        settings, metrics = self.settings, dict[str, float]()
        rollouts, alarm = self.collect()
        rate = max(0.0, 1 - self.step / settings.total_steps) if settings.anneal else 1.0
        for name, learner in self.roles.items():
            mean = self._collectors[name].mean_return
            own = {} if mean is None else {"return": mean}
            if learner.trainable and self.learns(name):
                seed = derived_seed(settings.seed, "order", name, self.step)
                own |= learner.update(rollouts[name], rate, self.entropy_weight(name), seed)
            metrics |= {f"{name}/{key}".lstrip("/"): value for key, value in own.items()}
        self.step += self._batch_size
        scored = {} if self.mean_return is None else {"return": self.mean_return}
        return scored | metrics | {"sampler_evidence": alarm}

    def learns(self, role: str) -> bool:
        return True

    def entropy_weight(self, role: str) -> float:
        return float(self.settings.entropy_coef)

    def prepare(self, stepper: Stepper) -> None:
        """Called before each rollout, and before fresh episodes."""

    def play(self) -> list[Step]:
        self.prepare(self.stepper)
        count = self.settings.rollout_steps
        return list(self.stepper.each(count, self.iteration * count))

    def collect(self) -> tuple[dict[str, Rollout], float]:
        """Each role's rollout, and the evidence against the sampler from all ranks' draws.

        If one rank must stop, all stop for its reason.
        """
        rollouts, shares = {}, {}
        try:
            steps = self.play()
            for name, collector in self._collectors.items():
                rollouts[name], shares[name] = collector.collect(steps)
            sums = [part.sum() for rollout in rollouts.values() for part in rollout.from_outside]
            if not torch.stack(sums).isfinite().all():
                self.stepper.require_sound(steps, self.iteration * len(steps))
            everyones: list[Any] = self.ranks.gather(shares)
        except (UnsoundError, RowError) as error:
            everyones = self.ranks.gather(error)
        for rank, theirs in enumerate(everyones):
            if isinstance(theirs, UnsoundError) and self.ranks.size > 1:
                found = theirs.finding
                raise UnsoundError(replace(found, message=f"Rank {rank}: {found.message}"))
            if isinstance(theirs, Exception):
                raise theirs
        collectors = self._collectors.items()
        return rollouts, max(own.pool([one[name] for one in everyones]) for name, own in collectors)

    def fresh_stepper(self, copies: int) -> Stepper:
        """Always with our sampler, so that a return judges the policy alone."""
        seed = derived_seed(self.settings.seed, "fresh")
        stepper = Stepper(self._open(copies), self.roles, self.target, seed)
        self.prepare(stepper)
        return stepper

    def evaluate(self) -> float:
        settings = self.settings
        returns = mean_returns(self.fresh_stepper, settings.eval_episodes, settings.eval_steps)
        self._evaluations[1:] = [returns]
        return returns[self._scored][0]

    def documents(self) -> dict[str, dict[str, Any]]:
        name = self.settings.environment[0]
        frames = record_episode(name, self.fresh_stepper)
        return {EPISODE: {"env": name, "step": self.step, "frames": frames}} if frames else {}

    def findings(self) -> list[Finding]:
        return [*(f for own in self._collectors.values() for f in own.audit.findings), *self._notes]

    def results(self) -> dict[str, Any]:
        roles: dict[str, dict[str, float]] = {name: {} for name in self.roles if name}
        for when, returns in zip(("initial", "final"), self._evaluations, strict=False):
            for name, own in roles.items():
                own[f"{when}_return"], own[f"{when}_error"] = returns[name]
        audited = sum(own.audit.draws for own in self._collectors.values())
        return {"audited_draws": audited, "ranks": self.ranks.size, "roles": roles}

    def state_dict(self) -> dict[str, Any]:
        stepper = self.stepper
        mine = {
            "episodes": stepper.adapter.state_dict(),
            "sight": [_on_host(part) for part in stepper.sight],
            "actors": {name: actor.state_dict() for name, actor in stepper.actors.items()},
            "running": {name: own.running_returns.cpu() for name, own in self._collectors.items()},
        }
        return {
            "step": self.step,
            "scored": self._scored,
            "roles": {name: learner.state_dict() for name, learner in self.roles.items()},
            "collected": {name: own.state_dict() for name, own in self._collectors.items()},
            "evaluations": self._evaluations[:1],
            "ranks": self.ranks.gather(mine),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self._evaluations = state["step"], list(state["evaluations"])
        stepper, device = self.stepper, self.target.device
        for name, learner in self.roles.items():
            learner.load_state_dict(state["roles"][name])
            self._collectors[name].load_state_dict(state["collected"][name])
        mine = state["ranks"][self.ranks.rank % len(state["ranks"])]
        for name, actor in stepper.actors.items():
            # Its own seed and the saved count: a new rank has a stream of its own.
            pairs = zip(actor.state_dict(), mine["actors"][name], strict=True)
            actor.load_state_dict([own | {"counter": saved["counter"]} for own, saved in pairs])
        if mine["episodes"] is None or len(state["ranks"]) != self.ranks.size:
            why = "the number of ranks changed" if mine["episodes"] else "only kernels save theirs"
            message = f"The episodes in progress were started afresh, since {why}."
            self._notes.append(Finding("train.restarted", "note", message))
            stepper.restart(self.step)
            return
        stepper.adapter.load_state_dict(mine["episodes"])
        parts = ({name: x.to(device) for name, x in part.items()} for part in mine["sight"])
        stepper.sight = Observation(*parts)
        for name, collector in self._collectors.items():
            collector.running_returns.copy_(mine["running"][name])

    @staticmethod
    def saved_policy(state: dict[str, Any], role: str | None) -> nn.Module:
        name, names = state["scored"] if role is None else role, list(filter(None, state["roles"]))
        if name not in state["roles"]:
            hint = suggest(name, names) if names else "It has no roles."
            raise InputError(f"The run has no role {name!r}. {hint}")
        networks = Networks(**state["roles"][name]["design"])
        networks.load_state_dict(state["roles"][name]["weights"])
        return networks.policy()

    def close(self) -> None:
        self.stepper.adapter.close()


def _on_host(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: tensor.cpu() for name, tensor in tensors.items()}
