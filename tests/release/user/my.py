"""What the manual's commands take a reader to have."""

import gymnasium
import torch


def sample(probs):
    return torch.distributions.Categorical(probs).sample()


def make():
    return gymnasium.make("Pendulum-v1")


def act(observations):
    return torch.full((len(observations), 3), 1 / 3)
