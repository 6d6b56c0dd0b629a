"""DQN on CartPole with a deque of tuples, written from top to bottom."""

import copy
import random
from collections import deque

import gymnasium as gym
import numpy as np
import torch
from torch import nn

GAMMA = 0.98
BATCH = 32

random.seed(1)
torch.manual_seed(1)
env = gym.make("CartPole-v1", max_episode_steps=18)
env.action_space.seed(1)

q_net = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2))
target_net = copy.deepcopy(q_net)
optimizer = torch.optim.Adam(q_net.parameters(), lr=2e-3)
memory = deque(maxlen=500)

state, _ = env.reset(seed=1)
for step in range(600):
    epsilon = max(0.2, 1 - step / 400)
    if random.random() < epsilon:
        action = int(env.action_space.sample())
    else:
        with torch.no_grad():
            scores = q_net(torch.as_tensor(state))
        action = scores.argmax().item()
    next_state, reward, terminated, truncated, _ = env.step(action)
    memory.append((state, action, reward, next_state, terminated))
    state = next_state
    if terminated or truncated:
        state, _ = env.reset()

    if step < 200 or step % 4:
        continue
    states, actions, rewards, next_states, dones = zip(*random.sample(memory, BATCH), strict=True)
    states = torch.tensor(np.array(states))
    actions = torch.tensor(actions)
    rewards = torch.tensor(rewards, dtype=torch.float32)
    next_states = torch.tensor(np.array(next_states))
    dones = torch.tensor(dones, dtype=torch.float32)

    with torch.no_grad():
        best_next = target_net(next_states).max(dim=1).values
    expected = rewards + GAMMA * best_next * (1 - dones)
    predicted = q_net(states).gather(1, actions.unsqueeze(1)).squeeze(1)
    loss = nn.functional.mse_loss(predicted, expected)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 40 == 0:
        target_net.load_state_dict(q_net.state_dict())

print(f"last loss {loss.item():.4f}")
