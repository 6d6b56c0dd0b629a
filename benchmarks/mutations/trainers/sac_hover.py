"""SAC with a squashed Gaussian and a learned temperature. Environments reset in the same step."""

import copy

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Normal

NUM_ENVS, TOTAL_STEPS, LEARNING_STARTS = 4, 110, 50
OBS_DIM, ACT_DIM, BATCH_SIZE = 3, 2, 48
GAMMA, TAU = 0.96, 0.02


class Hover(gym.Env):
    """A craft drifts away from the origin in a steady wind, and crashes at distance 1."""

    observation_space = gym.spaces.Box(-3, 3, (OBS_DIM,), np.float32)
    action_space = gym.spaces.Box(-1, 1, (ACT_DIM,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-0.3, 0.3, OBS_DIM)
        return self.state.astype(np.float32), {}

    def step(self, action):
        self.state[:2] = 1.05 * self.state[:2] + 0.2 * action + 0.1 * self.state[2]
        distance = float(np.linalg.norm(self.state[:2]))
        return self.state.astype(np.float32), 1 - distance, distance > 1, False, {}


class Actor(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(OBS_DIM, 32), nn.ReLU())
        self.mean = nn.Linear(32, ACT_DIM)
        self.log_std = nn.Linear(32, ACT_DIM)

    def forward(self, obs):
        features = self.body(obs)
        mean, std = self.mean(features), self.log_std(features).clamp(-5, 1).exp()
        normal = Normal(mean, std)
        raw = normal.rsample()
        action = torch.tanh(raw)
        log_prob = normal.log_prob(raw)
        log_prob = log_prob - torch.log(1 - action.pow(2) + 1e-6)
        return action, log_prob.sum(-1)


class TwinCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(
            nn.Sequential(nn.Linear(OBS_DIM + ACT_DIM, 32), nn.ReLU(), nn.Linear(32, 1))
            for _ in range(2)
        )

    def forward(self, obs, action):
        both = torch.cat([obs, action], -1)
        return [head(both).squeeze(-1) for head in self.heads]


torch.manual_seed(6)
rng = np.random.default_rng(6)
envs = gym.vector.SyncVectorEnv(
    [lambda: gym.wrappers.TimeLimit(Hover(), 12)] * NUM_ENVS,
    autoreset_mode=gym.vector.AutoresetMode.SAME_STEP,
)
actor, critic = Actor(), TwinCritic()
critic_target = copy.deepcopy(critic)
log_alpha = torch.tensor(-1.0, requires_grad=True)
actor_optimizer = torch.optim.Adam(actor.parameters(), lr=2e-3)
critic_optimizer = torch.optim.Adam(critic.parameters(), lr=3e-3)
alpha_optimizer = torch.optim.Adam([log_alpha], lr=3e-3)

observations = np.zeros((TOTAL_STEPS, NUM_ENVS, OBS_DIM), np.float32)
successors = np.zeros_like(observations)
actions = np.zeros((TOTAL_STEPS, NUM_ENVS, ACT_DIM), np.float32)
rewards = np.zeros((TOTAL_STEPS, NUM_ENVS), np.float32)
masks = np.zeros_like(rewards)

obs, _ = envs.reset(seed=6)
for step in range(TOTAL_STEPS):
    with torch.no_grad():
        action = actor(torch.tensor(obs))[0].numpy()
    next_obs, reward, terminated, truncated, info = envs.step(action)
    real_next_obs = next_obs.copy()
    for i in np.flatnonzero(terminated | truncated):
        real_next_obs[i] = info["final_obs"][i]
    observations[step] = obs
    successors[step] = real_next_obs
    actions[step] = action
    rewards[step] = reward
    masks[step] = 1.0 - terminated
    obs = next_obs
    if step < LEARNING_STARTS:
        continue

    when = rng.integers(step + 1, size=BATCH_SIZE)
    who = rng.integers(NUM_ENVS, size=BATCH_SIZE)
    b_obs = torch.tensor(observations[when, who])
    b_next = torch.tensor(successors[when, who])
    b_action = torch.tensor(actions[when, who])
    b_reward = torch.tensor(rewards[when, who])
    b_mask = torch.tensor(masks[when, who])
    alpha = log_alpha.exp().item()

    with torch.no_grad():
        next_action, next_log_prob = actor(b_next)
        next_q = torch.min(*critic_target(b_next, next_action))
        soft_value = next_q - alpha * next_log_prob
        td_target = b_reward + GAMMA * b_mask * soft_value
    q1, q2 = critic(b_obs, b_action)
    critic_loss = nn.functional.mse_loss(q1, td_target) + nn.functional.mse_loss(q2, td_target)
    critic_optimizer.zero_grad()
    critic_loss.backward()
    critic_optimizer.step()

    new_action, new_log_prob = actor(b_obs)
    new_q = torch.min(*critic(b_obs, new_action))
    actor_loss = (alpha * new_log_prob - new_q).mean()
    actor_optimizer.zero_grad()
    actor_loss.backward()
    actor_optimizer.step()

    alpha_loss = -(log_alpha * (new_log_prob.detach() - ACT_DIM)).mean()
    alpha_optimizer.zero_grad()
    alpha_loss.backward()
    alpha_optimizer.step()

    for source, target in zip(critic.parameters(), critic_target.parameters(), strict=True):
        target.data.lerp_(source.data, TAU)

envs.close()
