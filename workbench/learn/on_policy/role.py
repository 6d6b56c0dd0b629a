"""The policy that all agents of one role share, and how it learns from their rollout."""

from typing import Any, NamedTuple

import torch
from torch import nn

from workbench.cuda.target import Target
from workbench.envs.adapter import width
from workbench.envs.roles import Role
from workbench.learn.on_policy.heads import Heads
from workbench.learn.on_policy.networks import Networks, Normaliser, moments
from workbench.learn.on_policy.objective import policy_term, value_term
from workbench.learn.on_policy.settings import OnPolicySettings
from workbench.learn.ranks import Ranks
from workbench.learn.returns import advantages
from workbench.learn.seeds import derived_seed

_MEASURED = ("policy_loss", "value_loss", "entropy", "kl", "clip_fraction", "grad_norm")


class Rollout(NamedTuple):
    """Each is [steps, copies, agents, ...], but the flags are [steps, copies]."""

    obs: torch.Tensor
    masks: torch.Tensor | None
    actions: torch.Tensor
    log_probs: torch.Tensor
    rewards: torch.Tensor
    terminated: torch.Tensor
    truncated: torch.Tensor
    final_obs: torch.Tensor | None
    idle: torch.Tensor | None
    next_obs: torch.Tensor
    """[copies, agents, ...], after the last step."""

    @property
    def from_outside(self) -> list[torch.Tensor]:
        """The numbers that the environment made."""
        parts = (self.obs, self.rewards, self.next_obs, self.final_obs)
        return [part for part in parts if part is not None]


class Batch(NamedTuple):
    """Each is [samples, ...]."""

    obs: torch.Tensor
    actions: torch.Tensor
    log_probs: torch.Tensor
    values: torch.Tensor
    advantages: torch.Tensor
    returns: torch.Tensor
    masks: torch.Tensor | None

    def select(self, rows: torch.Tensor) -> "Batch":
        return Batch._make(part if part is None else part.index_select(0, rows) for part in self)


class RoleLearner:
    def __init__(
        self, role: Role, settings: OnPolicySettings, target: Target, ranks: Ranks
    ) -> None:
        self.plan, self.heads = settings.plan(role.name), Heads(role.action_space)
        self._settings, self._target, self._ranks = settings, target, ranks
        self.networks = Networks(
            width(role),
            self.heads.outputs,
            settings.hidden,
            settings.activation,
            settings.shared_layers,
            settings.normalise,
            self.heads.continuous,
        )
        seed = derived_seed(settings.seed, "weights", role.name)
        self.networks.initialise(torch.Generator().manual_seed(seed))
        self._policy = self.networks.to(target.device).policy()
        self._spread = Normaliser(1).to(target.device)
        self.weights = list(self.networks.parameters())
        self.optimiser = torch.optim.Adam(
            self.weights, self.plan.learning_rate, eps=1e-5, fused=True
        )

    @property
    def trainable(self) -> bool:
        return not self.plan.random and self.plan.pinned is None

    def outputs(self, obs: torch.Tensor) -> torch.Tensor:
        if self.plan.random:
            return obs.new_zeros((*obs.shape[:2], self.heads.outputs))
        outputs: torch.Tensor = self._policy(obs)
        return outputs

    def update(
        self, rollout: Rollout, rate: float, entropy_weight: float, seed: int
    ) -> dict[str, float]:
        """`rate` multiplies the learning rate, and `seed` shuffles. Returns the metrics."""
        settings, device = self._settings, self._target.device
        self.optimiser.param_groups[0]["lr"] = self.plan.learning_rate * rate
        batch, measured = self.estimate(rollout), []
        generator = torch.Generator(device).manual_seed(seed)
        for _ in range(settings.epochs if settings.is_ppo else 1):
            if settings.minibatches == 1:
                measured.append(self.improve(batch, entropy_weight))
                continue
            order = torch.randperm(len(batch.obs), generator=generator, device=device)
            for chosen in order.tensor_split(settings.minibatches):
                measured.append(self.improve(batch.select(chosen), entropy_weight))
        if self.networks.normaliser:  # Only now, or the ratio would not have started at 1.
            self.networks.normaliser.learn(batch.obs, self._ranks)

        _, variances = moments(
            torch.stack([batch.returns, batch.returns - batch.values], 1), self._ranks
        )
        *means, total, unexplained = torch.cat([torch.stack(measured).mean(0), variances]).tolist()
        metrics = dict(zip(_MEASURED, means, strict=True))
        return metrics | ({"explained_variance": 1 - unexplained / total} if total else {})

    @torch.no_grad()
    def estimate(self, rollout: Rollout) -> Batch:
        """Advantages are fixed here, and do not move while the critic learns."""
        settings, value = self._settings, self.networks.value
        values = value(rollout.obs)
        following = torch.cat([values[1:], value(rollout.next_obs)[None]])
        if rollout.final_obs is not None:
            following = value(rollout.final_obs).where(rollout.truncated[..., None], following)
        ends = [
            flag[..., None].expand_as(values).flatten(1).contiguous()
            for flag in (rollout.terminated, rollout.truncated)
        ]

        def summed(rewards: torch.Tensor, *critic: torch.Tensor, trace: float) -> torch.Tensor:
            own, then = (part.flatten(1) for part in critic)
            args = (rewards.flatten(1), own, then, ends[0], ends[1], settings.gamma, trace)
            return advantages(self._target, *args).view_as(values)

        rewards = rollout.rewards * self.plan.reward_scale
        if settings.normalise:
            none = torch.zeros_like(values)
            self._spread.learn(
                summed(rollout.rewards, none, none, trace=1).view(-1, 1), self._ranks
            )
            size = (self._spread.variance + self._spread.mean**2).sqrt()
            rewards = rewards / size.where(size > 0, 1)
        advantage = summed(rewards, values, following, trace=settings.gae_lambda)
        parts = (rollout.obs, rollout.actions, rollout.log_probs, values, advantage)
        batch = Batch._make(
            None if part is None else part.flatten(0, 2)
            for part in (*parts, advantage + values, rollout.masks)
        )
        if rollout.idle is not None:
            batch = batch.select(
                (~rollout.idle)[..., None].expand_as(values).flatten().nonzero()[:, 0]
            )
        if settings.standardise:
            mean, variance = moments(batch.advantages, self._ranks)
            batch = batch._replace(advantages=(batch.advantages - mean) / (variance.sqrt() + 1e-6))
        return batch

    def improve(self, batch: Batch, entropy_weight: float) -> torch.Tensor:
        """One optimiser step. The statistics stay on the device, so nothing waits for it."""
        settings, is_ppo = self._settings, self._settings.is_ppo
        outputs, values = self.networks(batch.obs)
        log_probs, entropy = self.heads.judge(
            outputs, self.networks.log_std, batch.masks, batch.actions
        )
        policy_loss = policy_term(
            log_probs, batch.log_probs, batch.advantages, settings.clip if is_ppo else None
        )
        value_loss = value_term(
            values, batch.values, batch.returns, settings.value_loss, settings.value_clip * is_ppo
        )
        self.optimiser.zero_grad()
        (policy_loss + settings.value_coef * value_loss - entropy_weight * entropy).backward()
        with torch.no_grad():
            log_ratio = log_probs - batch.log_probs
            change = log_ratio.expm1()
            kl, clipped = (change - log_ratio).mean(), (change.abs() > settings.clip).float().mean()
            measured = torch.stack([policy_loss, value_loss, entropy, kl, clipped])
            gradients = [weight.grad for weight in self.weights if weight.grad is not None]
            self._ranks.average([*gradients, measured], len(batch.obs))
            norm = nn.utils.clip_grad_norm_(self.weights, settings.max_grad_norm, foreach=True)
            self.optimiser.step()
            return torch.cat([measured, norm[None]])

    def saved_networks(self) -> dict[str, Any]:
        weights = {name: part.cpu() for name, part in self.networks.state_dict().items()}
        return {"design": self.networks.design, "weights": weights}

    def state_dict(self) -> dict[str, Any]:
        parts = {"optimiser": self.optimiser.state_dict(), "spread": self._spread.state_dict()}
        return self.saved_networks() | parts

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.networks.load_state_dict(state["weights"])
        self.optimiser.load_state_dict(state["optimiser"])
        self._spread.load_state_dict(state["spread"])
