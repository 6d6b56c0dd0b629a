"""N-step A2C with a shared trunk, on a vector environment that resets on the next step."""

from dataclasses import dataclass

import gymnasium as gym
import torch
import torch.nn.functional as functional
from torch import nn


@dataclass
class Config:
    num_envs: int = 6
    horizon: int = 6
    updates: int = 44
    discount: float = 0.95
    learning_rate: float = 2e-3
    entropy_weight: float = 0.02


class ActorCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(4, 32), nn.ReLU())
        self.policy_head = nn.Linear(32, 2)
        self.value_head = nn.Linear(32, 1)

    def forward(self, observation):
        features = self.trunk(observation)
        log_policy = functional.log_softmax(self.policy_head(features), dim=-1)
        return log_policy, self.value_head(features).squeeze(-1)


class Trainer:
    def __init__(self, config):
        self.config = config
        self.envs = gym.make_vec(
            "CartPole-v1", config.num_envs, vectorization_mode="sync", max_episode_steps=28
        )
        self.model = ActorCritic()
        self.optimizer = torch.optim.RMSprop(self.model.parameters(), config.learning_rate)
        self.observation = torch.as_tensor(self.envs.reset(seed=3)[0])
        self.resetting = torch.zeros(config.num_envs, dtype=torch.bool)

    @torch.no_grad()
    def collect(self):
        steps = []
        for _ in range(self.config.horizon):
            log_policy, _ = self.model(self.observation)
            action = torch.multinomial(log_policy.exp(), 1).squeeze(1)
            outcome = self.envs.step(action.numpy())
            following, reward, terminated, truncated = map(torch.as_tensor, outcome[:4])
            real = ~self.resetting
            steps.append((self.observation, action, reward.float(), terminated, real))
            self.resetting = terminated | truncated
            self.observation = following
        return [torch.stack(column) for column in zip(*steps, strict=True)]

    @torch.no_grad()
    def n_step_returns(self, rewards, terminations, real, values):
        _, future = self.model(self.observation)
        returns = torch.zeros_like(rewards)
        for step in reversed(range(len(rewards))):
            continues = 1.0 - terminations[step].float()
            returns[step] = rewards[step] + self.config.discount * continues * future
            # A step that only resets starts from the final observation: a time limit's bootstrap.
            future = torch.where(real[step], returns[step], values[step])
        return returns

    def update(self, observations, actions, rewards, terminations, real):
        log_policy, values = self.model(observations)
        returns = self.n_step_returns(rewards, terminations, real, values)
        advantages = (returns - values).detach()
        taken = log_policy.gather(-1, actions.unsqueeze(-1)).squeeze(-1)
        policy_loss = -(taken * advantages)[real].mean()
        value_loss = functional.mse_loss(values[real], returns[real])
        entropy = -(log_policy.exp() * log_policy).sum(-1)[real].mean()
        loss = policy_loss + 0.25 * value_loss - self.config.entropy_weight * entropy
        self.optimizer.zero_grad()
        loss.backward()
        for stage in (self.clip_gradients, self.optimizer.step):
            stage()
        return value_loss.item()

    def clip_gradients(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)

    def train(self):
        for _ in range(self.config.updates):
            value_loss = self.update(*self.collect())
        print("last value loss:", value_loss)


if __name__ == "__main__":
    torch.manual_seed(3)
    Trainer(Config()).train()
