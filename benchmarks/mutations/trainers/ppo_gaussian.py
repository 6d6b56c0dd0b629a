"""Continuous PPO with a NumPy buffer, a hand-written Gaussian and a running normaliser."""

import math

import gymnasium as gym
import numpy as np
import torch
from torch import nn

STEPS, ITERATIONS, PASSES = 128, 4, 3


class RunningStats:
    def __init__(self, size):
        self.count, self.mean, self.squares = 1, np.zeros(size), np.ones(size)

    def __call__(self, sample):
        self.count += 1
        shift = sample - self.mean
        self.mean += shift / self.count
        self.squares += shift * (sample - self.mean)
        scaled = (sample - self.mean) / np.sqrt(self.squares / self.count + 1e-8)
        return np.clip(scaled, -5, 5).astype(np.float32)


def discounted_sums(series, factor):
    sums, total = np.zeros(len(series)), 0.0
    for index in range(len(series) - 1, -1, -1):
        sums[index] = total = series[index] + factor * total
    return sums


class Memory:
    def __init__(self, size, gamma=0.95, lam=0.9):
        self.inputs = np.zeros((size, 3), np.float32)
        self.moves = np.zeros((size, 1), np.float32)
        self.payoffs, self.guesses, self.densities = np.zeros((3, size), np.float32)
        self.edges, self.goals = np.zeros((2, size), np.float32)
        self.gamma, self.lam, self.start, self.cursor = gamma, lam, 0, 0

    def add(self, seen, move, payoff, guess, density):
        at = self.cursor
        self.inputs[at] = seen
        self.moves[at] = move
        self.payoffs[at], self.guesses[at], self.densities[at] = payoff, guess, density
        self.cursor += 1

    def close_path(self, tail):
        path = slice(self.start, self.cursor)
        guesses = np.append(self.guesses[path], tail)
        errors = self.payoffs[path] + self.gamma * guesses[1:] - guesses[:-1]
        self.edges[path] = discounted_sums(errors, self.gamma * self.lam)
        self.goals[path] = discounted_sums(np.append(self.payoffs[path], tail), self.gamma)[:-1]
        self.start = self.cursor

    def batches(self, rng):
        self.start = self.cursor = 0
        edges = (self.edges - self.edges.mean()) / (self.edges.std() + 1e-8)
        columns = self.inputs, self.moves, self.densities, edges, self.goals
        for _ in range(PASSES):
            for rows in np.array_split(rng.permutation(len(edges)), 2):
                yield [torch.from_numpy(column[rows]) for column in columns]


class GaussianActor(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 24), nn.Tanh(), nn.Linear(24, 1))
        self.log_std = nn.Parameter(torch.full((1,), -0.5))

    def draw(self, seen):
        centre = self.body(seen)
        return centre + self.log_std.exp() * torch.randn_like(centre)

    def log_density(self, seen, move):
        z = (move - self.body(seen)) / self.log_std.exp()
        return (-0.5 * z**2 - self.log_std - 0.5 * math.log(2 * math.pi)).sum(-1)


def main():
    torch.manual_seed(4)
    rng = np.random.default_rng(4)
    env = gym.make("Pendulum-v1", max_episode_steps=40)
    actor = GaussianActor()
    critic = nn.Sequential(nn.Linear(3, 24), nn.Tanh(), nn.Linear(24, 1))
    actor_optimiser = torch.optim.Adam(actor.parameters(), lr=3e-3)
    critic_optimiser = torch.optim.Adam(critic.parameters(), lr=1e-2)
    normalise, memory = RunningStats(3), Memory(STEPS)

    seen = normalise(env.reset(seed=4)[0])
    for _ in range(ITERATIONS):
        for step in range(STEPS):
            with torch.no_grad():
                row = torch.from_numpy(seen)
                move = actor.draw(row)
                density, guess = actor.log_density(row, move).item(), critic(row).item()
            torque = np.clip(2 * move.numpy(), -2, 2)
            raw, reward, terminated, truncated, _ = env.step(torque)
            memory.add(seen, move.numpy(), reward / 10, guess, density)
            seen = normalise(raw)
            if terminated or truncated or step == STEPS - 1:
                tail = 0.0 if terminated else critic(torch.from_numpy(seen)).item()
                memory.close_path(tail)
            if terminated or truncated:
                seen = normalise(env.reset()[0])

        for inputs, moves, densities, edges, goals in memory.batches(rng):
            ratio = torch.exp(actor.log_density(inputs, moves) - densities)
            surrogate = torch.minimum(ratio * edges, torch.clamp(ratio, 0.8, 1.2) * edges)
            actor_loss = -surrogate.mean()
            actor_optimiser.zero_grad()
            actor_loss.backward()
            actor_optimiser.step()

            critic_loss = nn.functional.mse_loss(critic(inputs).squeeze(1), goals)
            critic_optimiser.zero_grad()
            critic_loss.backward()
            critic_optimiser.step()
    print("mean reward in the last rollout:", memory.payoffs.mean())


if __name__ == "__main__":
    main()
