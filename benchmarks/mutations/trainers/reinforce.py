"""REINFORCE on one CartPole, with Python lists and log-probabilities that keep their graph."""

import gymnasium as gym
import torch
from torch import nn
from torch.distributions import Categorical

GAMMA = 0.97
EPISODES = 44

torch.manual_seed(1)
env = gym.make("CartPole-v1")
policy = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2))
optimizer = torch.optim.Adam(policy.parameters(), lr=3e-3)


def choose(state):
    scores = policy(torch.from_numpy(state).unsqueeze(0))
    probs = torch.softmax(scores, dim=1)
    dist = Categorical(probs)
    action = dist.sample()
    return action.item(), dist.log_prob(action)


def play(seed):
    log_probs, rewards = [], []
    state, _ = env.reset(seed=seed)
    while True:
        action, log_prob = choose(state)
        next_state, reward, terminated, truncated, _ = env.step(action)
        log_probs.append(log_prob)
        rewards.append(reward)
        state = next_state
        if terminated or truncated:
            return log_probs, rewards


def discount(rewards):
    returns, future = [], 0.0
    for reward in reversed(rewards):
        future = reward + GAMMA * future
        returns.insert(0, future)
    return torch.tensor(returns)


def learn(log_probs, rewards):
    returns = discount(rewards)
    returns = (returns - returns.mean()) / (returns.std() + 1e-8)
    terms = [-log_prob * weight for log_prob, weight in zip(log_probs, returns, strict=True)]
    loss = torch.cat(terms).sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def main():
    lengths = []
    for episode in range(EPISODES):
        log_probs, rewards = play(episode)
        learn(log_probs, rewards)
        lengths.append(len(rewards))
    print("mean length of the last ten episodes:", sum(lengths[-10:]) / 10)


if __name__ == "__main__":
    main()
