"""PPO, from top to bottom: collect a rollout, compute its advantages, and update on minibatches.

A2C is the same with one epoch and no clipping. All agents of a role share one policy, and each
role learns from its own rollout. Under `torchrun`, every rank plays a share of the environments.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from workbench.core.errors import InputError, RowError, SettingError, suggest
from workbench.core.findings import Finding
from workbench.envs.adapter import Observation
from workbench.learn.checks import RESTARTED
from workbench.learn.learner import InvalidRunError, Learner
from workbench.learn.ppo import checks
from workbench.learn.ppo.graph import RolloutGraph
from workbench.learn.ppo.networks import ActorCritic, RoleModel, load_start_weights, moments
from workbench.learn.ppo.rollout import (
    Collector,
    Rollout,
    Runner,
    Step,
    adapter_opener,
    mean_returns,
    record_episode,
)
from workbench.learn.ppo.settings import PPOSettings
from workbench.learn.returns import advantages
from workbench.learn.seeds import derived_seed
from workbench.runs.folder import EPISODE
from workbench.samplers.loading import load_function

_METRICS = ("policy_loss", "value_loss", "entropy", "kl", "clip_fraction", "grad_norm")


class Batch(NamedTuple):
    """One role's rollout with its advantages, flattened: each tensor is [samples, ...]."""

    obs: torch.Tensor
    actions: torch.Tensor
    log_probs: torch.Tensor
    values: torch.Tensor
    advantages: torch.Tensor
    returns: torch.Tensor
    masks: torch.Tensor | None

    def select(self, rows: torch.Tensor) -> "Batch":
        return Batch._make(part if part is None else part.index_select(0, rows) for part in self)


class PPO(Learner):
    """The on-policy learner. `iterate` is one iteration of the algorithm."""

    settings: PPOSettings
    spans_ranks = True
    checked = checks.CODES

    def __init__(self, settings: PPOSettings) -> None:
        super().__init__(settings)
        if settings.num_envs < self.ranks.size:
            raise SettingError("num_envs", f"{self.ranks.size} ranks need an environment each.")
        self._open = adapter_opener(settings, self.backend)
        num_envs = self.ranks.share_of(settings.num_envs)
        probe = self._open(1)
        self._findings = checks.check_environment(probe, settings, self.ranks)
        probe.close()
        checks.require_run_fits(self.backend, settings, probe.roles, num_envs)

        adapter = self._open(num_envs)
        self.roles = {role.name: RoleModel(role, settings, self.backend) for role in adapter.roles}
        self.started_from = load_start_weights(settings, self.roles)
        sampler = load_function(settings.own_sampler) if settings.own_sampler else settings.sampler
        seed = derived_seed(settings.seed, "rank", self.ranks.rank)
        self.runner = Runner(adapter, self.roles, self.backend, seed, sampler)
        self.graph = RolloutGraph(self.runner, settings, self.backend)
        total_envs = sum(self.ranks.gather(adapter.num_envs))
        self._batch_size = total_envs * settings.rollout_steps
        audits = sum(len(model.heads.groups) or 1 for model in self.roles.values())
        self._collectors = {
            name: Collector(name, model, self.backend, adapter.num_envs, total_envs, audits)
            for name, model in self.roles.items()
        }
        self._scored = settings.scored_role or next(iter(self.roles))
        self._evaluations: list[dict[str, tuple[float, float]]] = []

    def iterate(self) -> dict[str, float]:
        """Collects one rollout, and updates each role whose turn it is."""
        rollouts, sampler_evidence = self.collect()
        metrics = {} if self.mean_return is None else {"return": self.mean_return}
        for name, model in self.roles.items():
            mean_return = self._collectors[name].mean_return
            own = {} if mean_return is None else {"return": mean_return}
            if model.trainable and self.learns(name):
                batch = self.compute_advantages(name, rollouts[name])
                own |= self.update(name, batch)
            metrics |= {f"{name}/{key}".lstrip("/"): value for key, value in own.items()}
        self.step += self._batch_size
        return metrics | {"sampler_evidence": sampler_evidence}

    def collect(self) -> tuple[dict[str, Rollout], float]:
        """Returns each role's rollout, and the evidence against the sampler from all ranks' draws.

        If one rank finds that it must stop, all stop for its reason.
        """
        rollouts, summaries = {}, {}
        try:
            steps = self.play()
            for name, collector in self._collectors.items():
                rollouts[name], summaries[name] = collector.collect(steps)
            sums = [part.sum() for rollout in rollouts.values() for part in rollout.env_outputs]
            if not torch.stack(sums).isfinite().all():
                self.runner.require_valid(steps, self.iteration * len(steps))
            by_rank: list[Any] = self.ranks.gather(summaries)
        except (InvalidRunError, RowError) as error:
            by_rank = self.ranks.gather(error)
        for rank, theirs in enumerate(by_rank):
            if isinstance(theirs, InvalidRunError) and self.ranks.size > 1:
                found = theirs.finding
                raise InvalidRunError(replace(found, message=f"Rank {rank}: {found.message}"))
            if isinstance(theirs, Exception):
                raise theirs
        evidence = max(
            collector.pool([theirs[name] for theirs in by_rank])
            for name, collector in self._collectors.items()
        )
        return rollouts, evidence

    def play(self) -> list[Step]:
        """Steps every environment `rollout_steps` times with the current policies."""
        self.prepare(self.runner)
        return self.runner.checked(self.graph.steps(), self.iteration * self.settings.rollout_steps)

    @torch.no_grad()
    def compute_advantages(self, role: str, rollout: Rollout) -> Batch:
        """Computes GAE once for the rollout, so it does not move while the critic learns."""
        settings, model = self.settings, self.roles[role]
        critic = model.networks.value
        values = critic(rollout.obs)
        next_values = torch.cat([values[1:], critic(rollout.next_obs)[None]])
        if (
            rollout.final_obs is not None
        ):  # A time limit bootstraps from the state before the reset.
            next_values = critic(rollout.final_obs).where(rollout.truncated[..., None], next_values)
        terminated, truncated = (
            flag[..., None].expand_as(values).flatten(1).contiguous()
            for flag in (rollout.terminated, rollout.truncated)
        )

        def gae(r: torch.Tensor, v: torch.Tensor, next_v: torch.Tensor, lam: float) -> torch.Tensor:
            """A(t) = r + γ next_v − v + γλ A(t + 1), within each episode, in one kernel."""
            columns = (r.flatten(1), v.flatten(1), next_v.flatten(1), terminated, truncated)
            return advantages(self.backend, *columns, settings.gamma, lam).view_as(values)

        rewards = rollout.rewards * model.config.reward_scale
        if settings.normalise:  # Divides by the root mean square of the discounted returns.
            zeros, stats = torch.zeros_like(values), model.return_stats
            stats.update(gae(rollout.rewards, zeros, zeros, 1).view(-1, 1), self.ranks)
            size = (stats.variance + stats.mean**2).sqrt()
            rewards = rewards / size.where(size > 0, 1)
        advantage = gae(rewards, values, next_values, settings.gae_lambda)
        returns = advantage + values

        parts = (rollout.obs, rollout.actions, rollout.log_probs, values, advantage, returns)
        batch = Batch._make(x if x is None else x.flatten(0, 2) for x in (*parts, rollout.masks))
        if rollout.idle is not None:  # A step that was spent on a reset ignored its action.
            acted = (~rollout.idle)[..., None].expand_as(values)
            batch = batch.select(acted.flatten().nonzero()[:, 0])
        if settings.standardise:
            mean, variance = moments(batch.advantages, self.ranks)
            batch = batch._replace(advantages=(batch.advantages - mean) / (variance.sqrt() + 1e-6))
        return batch

    def update(self, role: str, batch: Batch) -> dict[str, float]:
        """Takes an optimiser step on each minibatch of each epoch, and returns the metrics."""
        settings, model, device = self.settings, self.roles[role], self.backend.device
        networks, optimiser, clip = model.networks, model.optimiser, settings.clip
        remaining = max(0.0, 1 - self.step / settings.total_steps) if settings.anneal else 1.0
        optimiser.param_groups[0]["lr"] = model.config.learning_rate * remaining
        entropy_coef = self.entropy_coef(role)
        value_error = (
            functional.huber_loss if settings.value_loss == "huber" else functional.mse_loss
        )
        generator = torch.Generator(device)
        generator.manual_seed(derived_seed(settings.seed, "order", role, self.step))
        logged = []

        for _ in range(settings.epochs if settings.is_ppo else 1):
            for mini in _minibatches(batch, settings.minibatches, generator):
                outputs, values = networks(mini.obs)
                log_probs, entropy = model.heads.log_prob_and_entropy(
                    outputs, networks.log_std, mini.masks, mini.actions
                )
                log_ratio = log_probs - mini.log_probs

                if settings.is_ppo:
                    ratio = log_ratio.exp()
                    policy_loss = -torch.min(
                        ratio * mini.advantages, ratio.clamp(1 - clip, 1 + clip) * mini.advantages
                    ).mean()
                else:
                    policy_loss = -(log_probs * mini.advantages).mean()

                if settings.is_ppo and (limit := settings.value_clip):
                    clipped_values = mini.values + (values - mini.values).clamp(-limit, limit)
                    value_loss = torch.maximum(
                        value_error(values, mini.returns, reduction="none"),
                        value_error(clipped_values, mini.returns, reduction="none"),
                    ).mean()
                else:
                    value_loss = value_error(values, mini.returns)

                loss = policy_loss + settings.value_coef * value_loss
                if entropy_coef:  # Else its gradient, which is dear, would only add zeros.
                    loss = loss - entropy_coef * entropy
                optimiser.zero_grad()
                loss.backward()

                with torch.no_grad():  # The metrics stay on the device, so nothing waits for it.
                    change = log_ratio.expm1()  # ratio − 1
                    kl = (change - log_ratio).mean()
                    clip_fraction = (change.abs() > clip).float().mean()
                    stats = torch.stack([policy_loss, value_loss, entropy, kl, clip_fraction])
                    gradients = [weight.grad for weight in model.weights if weight.grad is not None]
                    self.ranks.average([*gradients, stats], len(mini.obs))
                    grad_norm = nn.utils.clip_grad_norm_(
                        model.weights, settings.max_grad_norm, foreach=True
                    )
                    optimiser.step()
                    logged.append(torch.cat([stats, grad_norm[None]]))

        if networks.normaliser:  # Only now, or the ratio would not have started at 1.
            networks.normaliser.update(batch.obs, self.ranks)

        residuals = batch.returns - batch.values
        _, variances = moments(torch.stack([batch.returns, residuals], 1), self.ranks)
        *means, variance, unexplained = torch.cat([torch.stack(logged).mean(0), variances]).tolist()
        metrics = dict(zip(_METRICS, means, strict=True))
        if variance:
            metrics["explained_variance"] = 1 - unexplained / variance
        return metrics

    # What a curriculum overrides.

    def learns(self, role: str) -> bool:
        """Whether the role is updated in this iteration."""
        return True

    def entropy_coef(self, role: str) -> float:
        return float(self.settings.entropy_coef)

    def prepare(self, runner: Runner) -> None:
        """Sets the environments up before each rollout, and before evaluation episodes."""

    # Evaluation and results.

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
        return [weight for model in self.roles.values() for weight in model.weights]

    def evaluation_runner(self, num_envs: int) -> Runner:
        """Opens new environments. It uses our sampler, so a return measures the policy alone."""
        seed = derived_seed(self.settings.seed, "fresh")
        runner = Runner(self._open(num_envs), self.roles, self.backend, seed)
        self.prepare(runner)
        return runner

    def evaluate(self) -> float:
        settings = self.settings
        returns = mean_returns(self.evaluation_runner, settings.eval_episodes, settings.eval_steps)
        self._evaluations[1:] = [returns]  # Only the first and the latest are kept.
        return returns[self._scored][0]

    def documents(self) -> dict[str, dict[str, Any]]:
        name = self.settings.environment[0]
        frames = record_episode(name, self.evaluation_runner)
        return {EPISODE: {"env": name, "step": self.step, "frames": frames}} if frames else {}

    def findings(self) -> list[Finding]:
        audited = [found for each in self._collectors.values() for found in each.audit.findings]
        return audited + self._findings

    def results(self) -> dict[str, Any]:
        roles: dict[str, dict[str, float]] = {name: {} for name in self.roles if name}
        for when, returns in zip(("initial", "final"), self._evaluations, strict=False):
            for name, own in roles.items():
                own[f"{when}_return"], own[f"{when}_error"] = returns[name]
        audited = sum(each.audit.draws for each in self._collectors.values())
        graph = {"graph_replays": self.graph.replays, "why_no_graph": self.graph.why_not}
        return {"audited_draws": audited, "ranks": self.ranks.size, "roles": roles, **graph}

    # Checkpoints. The keys are those of format 1, in which "sight" is the current observation.

    def state_dict(self) -> dict[str, Any]:
        runner, collectors = self.runner, self._collectors.items()
        this_rank = {
            "episodes": runner.adapter.state_dict(),
            "sight": [{name: x.cpu() for name, x in part.items()} for part in runner.observation],
            "actors": {name: sampler.state_dict() for name, sampler in runner.samplers.items()},
            "running": {name: each.running_returns.cpu() for name, each in collectors},
        }
        return {
            "step": self.step,
            "scored": self._scored,
            "roles": {name: model.state_dict() for name, model in self.roles.items()},
            "collected": {name: each.state_dict() for name, each in collectors},
            "evaluations": self._evaluations[:1],
            "ranks": self.ranks.gather(this_rank),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self._evaluations = state["step"], list(state["evaluations"])
        runner, device = self.runner, self.backend.device
        saved = state["ranks"][self.ranks.rank % len(state["ranks"])]
        for name, model in self.roles.items():
            model.load_state_dict(state["roles"][name])
            self._collectors[name].load_state_dict(state["collected"][name])
            runner.samplers[name].load_counters(saved["actors"][name])
        if saved["episodes"] is None or len(state["ranks"]) != self.ranks.size:
            why = "the number of ranks changed" if saved["episodes"] else "only kernels save theirs"
            message = f"The episodes in progress were started afresh, since {why}."
            self._findings.append(RESTARTED.note(message))
            runner.reset(self.step)
            return
        runner.adapter.load_state_dict(saved["episodes"])
        parts = ({name: x.to(device) for name, x in part.items()} for part in saved["sight"])
        runner.observation = Observation(*parts)
        for name, collector in self._collectors.items():
            collector.running_returns.copy_(saved["running"][name])

    @staticmethod
    def saved_policy(state: dict[str, Any], role: str | None) -> nn.Module:
        name, names = state["scored"] if role is None else role, list(filter(None, state["roles"]))
        if name not in state["roles"]:
            hint = suggest(name, names) if names else "It has no roles."
            raise InputError(f"The run has no role {name!r}. {hint}")
        networks = ActorCritic(state["roles"][name]["design"])
        networks.load_state_dict(state["roles"][name]["weights"])
        return networks.policy()

    def close(self) -> None:
        self.runner.adapter.close()


def _minibatches(batch: Batch, count: int, generator: torch.Generator) -> Iterator[Batch]:
    """Splits the batch at random. A single minibatch is neither shuffled nor copied."""
    if count == 1:
        return iter([batch])
    order = torch.randperm(len(batch.obs), generator=generator, device=batch.obs.device)
    return map(batch.select, order.tensor_split(count))
