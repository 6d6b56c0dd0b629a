"""Proximal policy optimisation: collect a rollout, estimate advantages, improve, repeat."""

import statistics
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import nn

from workbench.cuda.memory import require_memory
from workbench.envs.registry import make_env
from workbench.learn.evaluation import mean_return, record_episode
from workbench.learn.learner import Learner
from workbench.learn.networks import initialise, mlp
from workbench.learn.returns import advantages, finished_returns
from workbench.runs.folder import EPISODE
from workbench.samplers.categorical import Sampler
from workbench.settings.training import TrainSettings

RECENT_EPISODES = 100


class Rollout(NamedTuple):
    """Each is [steps, copies, ...]. `final_obs` is where the action led, before any reset."""

    obs: torch.Tensor
    logits: torch.Tensor
    actions: torch.Tensor
    rewards: torch.Tensor
    terminated: torch.Tensor
    truncated: torch.Tensor
    final_obs: torch.Tensor


class Batch(NamedTuple):
    """Each is [samples, ...]."""

    obs: torch.Tensor
    actions: torch.Tensor
    log_probs: torch.Tensor
    advantages: torch.Tensor
    returns: torch.Tensor


class PPO(Learner):
    settings: TrainSettings

    def __init__(self, settings: TrainSettings) -> None:
        super().__init__(settings)
        self._require_memory()
        device = self.target.device
        self.env = make_env(settings.env, settings.num_envs, settings.seed, self.target.name)
        self.sampler = Sampler(settings.seed, self.target.name)
        self.generator = torch.Generator().manual_seed(settings.seed)

        self.obs, _ = self.env.reset()
        self.policy = mlp(self.obs.shape[-1], settings.hidden, self.env.action_count)
        self.critic = mlp(self.obs.shape[-1], settings.hidden, 1)
        initialise(self.policy, 0.01, self.generator)  # small logits: start nearly uniform
        initialise(self.critic, 1.0, self.generator)
        self._weights = [*self.policy.to(device).parameters(), *self.critic.to(device).parameters()]
        self.optimiser = torch.optim.Adam(
            self.weights, settings.learning_rate, eps=1e-5, fused=True
        )

        self.running_returns = torch.zeros(settings.num_envs, device=device)
        self.recent_returns: deque[float] = deque(maxlen=RECENT_EPISODES)

    @property
    def mean_return(self) -> float | None:
        return statistics.fmean(self.recent_returns) if self.recent_returns else None

    @property
    def weights(self) -> list[torch.Tensor]:
        return [*self._weights]

    def evaluate(self) -> float:
        return mean_return(self, self.settings.eval_episodes)

    def documents(self) -> dict[str, dict[str, Any]]:
        frames = record_episode(self)
        return {EPISODE: {"env": self.settings.env, "step": self.step, "frames": frames}}

    @staticmethod
    def saved_policy(state: dict[str, Any], role: str | None) -> nn.Module:
        weights = state["policy"]
        hidden, inputs = weights["0.weight"].shape
        policy = mlp(inputs, hidden, len(weights["4.bias"]))
        policy.load_state_dict(weights)
        return policy

    def iterate(self) -> dict[str, float]:
        """One rollout and its update. Returns the metrics."""
        settings = self.settings
        left = max(0.0, 1 - self.step / settings.total_steps) if settings.anneal else 1.0
        self.optimiser.param_groups[0]["lr"] = settings.learning_rate * left

        rollout = self.collect()
        batch, values = self.estimate(rollout)
        measured = []
        for _ in range(settings.epochs):
            order = torch.randperm(settings.batch_size, generator=self.generator)
            for chosen in order.to(self.target.device).tensor_split(settings.minibatches):
                measured.append(self.improve(Batch(*(x.index_select(0, chosen) for x in batch))))
        self.step += settings.batch_size

        ended = rollout.terminated | rollout.truncated
        finished = finished_returns(self.target, rollout.rewards, ended, self.running_returns)
        self.recent_returns.extend(finished[-RECENT_EPISODES:].tolist())
        names = ("policy_loss", "value_loss", "entropy", "kl", "clip_fraction", "grad_norm")
        metrics = dict(zip(names, torch.stack(measured).mean(0).tolist(), strict=True))
        variance = float(batch.returns.var())
        if variance != 0:
            metrics["explained_variance"] = 1 - float((batch.returns - values).var()) / variance
        if self.mean_return is not None:
            metrics["return"] = self.mean_return
        return metrics

    @torch.no_grad()
    def collect(self) -> Rollout:
        steps = []
        for _ in range(self.settings.rollout_steps):
            obs = self.obs
            logits = self.policy(obs)
            actions = self.sampler.sample(logits=logits)
            self.obs, rewards, terminated, truncated, info = self.env.step(actions)
            steps.append((obs, logits, actions, rewards, terminated, truncated, info["final_obs"]))
        return Rollout(*map(torch.stack, zip(*steps, strict=True)))

    @torch.no_grad()
    def estimate(self, rollout: Rollout) -> tuple[Batch, torch.Tensor]:
        """The samples to learn from, and the critic's values of them before it learns."""
        values = self.critic(rollout.obs).squeeze(-1)
        advantage = advantages(
            self.target,
            rollout.rewards * self.settings.reward_scale,
            values,
            self.critic(rollout.final_obs).squeeze(-1),
            rollout.terminated,
            rollout.truncated,
            self.settings.gamma,
            self.settings.gae_lambda,
        )
        actions = rollout.actions.long().unsqueeze(-1)
        log_probs = rollout.logits.log_softmax(-1).gather(-1, actions).squeeze(-1)
        samples = (rollout.obs, actions, log_probs, advantage, advantage + values)
        return Batch(*(x.flatten(0, 1) for x in samples)), values.flatten()

    def improve(self, batch: Batch) -> torch.Tensor:
        """One optimiser step. The statistics stay on the device, so nothing waits for it."""
        settings = self.settings
        all_log_probs = self.policy(batch.obs).log_softmax(-1)
        log_ratio = all_log_probs.gather(-1, batch.actions).squeeze(-1) - batch.log_probs
        ratio = log_ratio.exp()
        advantage = (batch.advantages - batch.advantages.mean()) / (batch.advantages.std() + 1e-8)
        clipped = ratio.clamp(1 - settings.clip, 1 + settings.clip)
        policy_loss = -torch.min(ratio * advantage, clipped * advantage).mean()
        value_loss = nn.functional.mse_loss(self.critic(batch.obs).squeeze(-1), batch.returns)
        entropy = -(all_log_probs.exp() * all_log_probs).sum(-1).mean()
        loss = policy_loss + settings.value_coef * value_loss - settings.entropy_coef * entropy

        self.optimiser.zero_grad()
        loss.backward()
        grad_norm = nn.utils.clip_grad_norm_(self.weights, settings.max_grad_norm, foreach=True)
        self.optimiser.step()
        with torch.no_grad():
            kl = (ratio - 1 - log_ratio).mean()
            clip_fraction = (ratio != clipped).float().mean()
            return torch.stack([policy_loss, value_loss, entropy, kl, clip_fraction, grad_norm])

    def state_dict(self) -> dict[str, Any]:
        """All that the next iteration depends on."""
        return {
            "step": self.step,
            **{name: part.state_dict() for name, part in self._parts().items()},
            "generator": self.generator.get_state(),
            "obs": self.obs,
            "running_returns": self.running_returns,
            "recent_returns": list(self.recent_returns),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        self.generator.set_state(state["generator"])
        self.obs.copy_(state["obs"])
        self.running_returns.copy_(state["running_returns"])
        self.recent_returns = deque(state["recent_returns"], maxlen=RECENT_EPISODES)

    def _parts(self) -> dict[str, Any]:
        names = ("policy", "critic", "optimiser", "env", "sampler")
        return {name: getattr(self, name) for name in names}

    def _require_memory(self) -> None:
        settings = self.settings
        # Weights of two networks, with gradients, Adam's moments and a checkpoint's copy.
        weights = 2 * settings.hidden**2 * 4 * 8
        # Per sample: the rollout, and hidden activations with their gradients.
        per_sample = 200 + settings.hidden * 4 * max(2, 8 // settings.minibatches)
        samples = settings.batch_size * per_sample + settings.rollout_steps * 4000
        largest = "num_envs" if settings.num_envs >= settings.rollout_steps else "rollout_steps"
        require_memory(
            self.target,
            weights + samples,
            f"{settings.num_envs:,} copies × {settings.rollout_steps:,} steps "
            f"with {settings.hidden:,} hidden units",
            "hidden" if weights > samples else largest,
        )
