"""Double duelling DQN with a NumPy ring buffer and a vector environment."""

import gymnasium as gym
import numpy as np
import torch
from torch import nn

NUM_ENVS = 4
DISCOUNT = 0.95
TAU = 0.05


class Upright(gym.Wrapper):
    """Pays more for a pole that is nearly vertical."""

    def step(self, action):
        obs, _, terminated, truncated, info = self.env.step(action)
        return obs, 1.0 - 4.0 * abs(float(obs[2])), terminated, truncated, info


class Ring:
    def __init__(self, capacity, rng):
        self.capacity, self.rng, self.count = capacity, rng, 0
        self.before = np.zeros((capacity, 4), np.float32)
        self.choice = np.zeros(capacity, np.int64)
        self.payoff = np.zeros(capacity, np.float32)
        self.after = np.zeros((capacity, 4), np.float32)
        self.alive = np.zeros(capacity, np.float32)

    def push(self, before, choice, payoff, after, ended):
        slot = self.count % self.capacity
        self.before[slot] = before
        self.choice[slot] = choice
        self.payoff[slot] = payoff
        self.after[slot] = after
        self.alive[slot] = not ended
        self.count += 1

    def draw(self, size):
        filled = min(self.count, self.capacity)
        rows = self.rng.integers(filled, size=size)
        return (
            torch.from_numpy(self.before[rows]),
            torch.from_numpy(self.choice[rows]),
            torch.from_numpy(self.payoff[rows]),
            torch.from_numpy(self.after[rows]),
            torch.from_numpy(self.alive[rows]),
        )


class Duelling(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(4, 32), nn.Tanh())
        self.value = nn.Linear(32, 1)
        self.advantage = nn.Linear(32, 2)

    def forward(self, x):
        hidden = self.trunk(x)
        gaps = self.advantage(hidden)
        return self.value(hidden) + gaps - gaps.mean(dim=1, keepdim=True)


def learn(online, lagged, optimizer, ring):
    s, a, r, s2, alive = ring.draw(48)
    with torch.no_grad():
        pick = online(s2).argmax(dim=1, keepdim=True)
        tail = lagged(s2).gather(1, pick).squeeze(1)
        goal = r + DISCOUNT * alive * tail
    guess = online(s)[torch.arange(len(a)), a]
    loss = nn.functional.smooth_l1_loss(guess, goal)
    optimizer.zero_grad(set_to_none=True)
    loss.backward()
    nn.utils.clip_grad_norm_(online.parameters(), 10.0)
    optimizer.step()
    with torch.no_grad():
        for slow, fast in zip(lagged.parameters(), online.parameters(), strict=True):
            slow.lerp_(fast, TAU)


def make_env():
    return Upright(gym.make("CartPole-v1", max_episode_steps=16))


def main():
    torch.manual_seed(2)
    rng = np.random.default_rng(2)
    envs = gym.vector.SyncVectorEnv([make_env] * NUM_ENVS)
    online, lagged = Duelling(), Duelling()
    lagged.load_state_dict(online.state_dict())
    optimizer = torch.optim.AdamW(online.parameters(), lr=2e-3)
    ring = Ring(1024, rng)

    obs, _ = envs.reset(seed=2)
    resetting = np.zeros(NUM_ENVS, bool)
    for tick in range(200):
        with torch.inference_mode():
            q = online(torch.from_numpy(obs)).numpy()
        greedy = q.argmax(axis=1)
        explore = rng.random(NUM_ENVS) < max(0.25, 1 - tick / 120)
        actions = np.where(explore, rng.integers(2, size=NUM_ENVS), greedy)
        new_obs, rewards, terms, truncs, _ = envs.step(actions)
        # The step after an episode's end only resets, so it is no transition.
        for i in np.flatnonzero(~resetting):
            ring.push(obs[i], actions[i], rewards[i], new_obs[i], terms[i])
        resetting = terms | truncs
        obs = new_obs
        if tick >= 50 and tick % 2 == 0:
            learn(online, lagged, optimizer, ring)
    envs.close()


if __name__ == "__main__":
    main()
