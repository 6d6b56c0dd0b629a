"""Stable-Baselines3's PPO, as it comes."""

import hashlib
import sys

import torch
from stable_baselines3 import PPO

model = PPO("MlpPolicy", "CartPole-v1", seed=0, device="cpu", verbose=1).learn(int(sys.argv[1]))
weights = torch.nn.utils.parameters_to_vector(model.policy.parameters())
print(hashlib.sha256(weights.detach().numpy()).hexdigest())
