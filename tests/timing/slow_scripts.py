"""Whole scripts in different styles. Each is healthy, and each fault is one edit of it."""

BATCHED_PPO = """
import time
import torch
from torch import nn

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
torch.manual_seed(0)
N, T = 64, 40

class Points:
    num_envs = N

    def reset(self):
        self.x = torch.randn(N, 4, device=device)
        return self.x

    def step(self, action):
        self.x = self.x + 0.1 * (action[:, None] - 1)
        reward = -self.x.square().sum(1)
        done = reward < -9
        self.x = torch.where(done[:, None], torch.randn_like(self.x), self.x)
        return self.x, reward, done, {}

def finish():
    if device.type == "cuda":
        torch.cuda.synchronize()

net = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 4)).to(device)
policy = net
optimiser = torch.optim.Adam(net.parameters(), 1e-3)
env = Points()
obs, began, score = env.reset(), time.time(), 0
for iteration in range(8):
    started, rows = time.perf_counter(), []
    for _ in range(T):
        with torch.no_grad():
            out = policy(obs)
            action = (out[:, :3] - torch.empty_like(out[:, :3]).exponential_().log()).argmax(1)
        after, reward, done, _ = env.step(action)
        score = score + reward.mean()
        rows.append((obs, action, reward, done, out[:, 3]))
        obs = after
    finish()  # the rollout
    rollout_seconds = time.perf_counter() - started
    states, actions, rewards, dones, values = map(torch.stack, zip(*rows))
    for t in reversed(range(T - 1)):
        rewards[t] += 0.9 * rewards[t + 1] * ~dones[t]
    started = time.perf_counter()
    for batch in torch.randperm(3 * T, device=device).remainder(T).chunk(12):
        out = net(states[batch])
        chosen = out[..., :3].log_softmax(-1).gather(-1, actions[batch][..., None])[..., 0]
        loss = (out[..., 3] - rewards[batch]).square() - chosen * (rewards - values)[batch]
        optimiser.zero_grad()
        loss.mean().backward()
        optimiser.step()
    finish()  # the update
    update_seconds = time.perf_counter() - started
    print(f"{score:.0f}", (iteration + 1) * N * T / (time.time() - began))
"""

GYM_DQN = """
import random
import gymnasium as gym
import numpy as np
import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
random.seed(0)
env = gym.make("CartPole-v1")
q = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2)).to(device)
optimiser = torch.optim.AdamW(q.parameters())
memory, losses = [], []

def learn():
    columns = zip(*random.sample(memory, 16))
    s, a, r, n, d = (torch.as_tensor(np.array(x), device=device) for x in columns)
    with torch.no_grad():
        target = r.float() + 0.99 * q(n).amax(1) * ~d
    loss = (q(s).gather(1, a[:, None])[:, 0] - target).square().mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    losses.append(loss.item())

state, _ = env.reset(seed=0)
for step in range(400):
    values = q(torch.FloatTensor(state).unsqueeze(0).to(device))
    action = values.argmax().item()
    after, reward, ended, cut, _ = env.step(action)
    memory.append((state, action, reward, after, ended))
    state = env.reset()[0] if ended or cut else after
    if step > 20:
        learn()
"""

# The script, a line and what replaces it, the warning, and a part of the line that it names.
FAULTS = {
    "item": (BATCHED_PPO, "reward.mean()", "reward.mean().item()", "slow.host-read", "score ="),
    "branch": (
        BATCHED_PPO,
        "self.x = torch.where(done[:, None], torch.randn_like(self.x), self.x)",
        "if not done.all(): self.x = self.x * ~done[:, None]",
        "slow.host-read",
        "done.all()",
    ),
    "upload": (
        BATCHED_PPO,
        "0.1 * (",
        "torch.tensor(0.1, device=device) * (",
        "slow.upload",
        "torch.tensor",
    ),
    "loop": (
        BATCHED_PPO,
        "-self.x.square().sum(1)",
        "torch.stack([-row.square().sum() for row in self.x])",
        "slow.tiny-operations",
        "torch.stack",
    ),
    "rollout timer": (BATCHED_PPO, "finish()  # the rollout", "", "slow.timer", "rollout_seconds"),
    "update timer": (BATCHED_PPO, "finish()  # the update", "", "slow.timer", "update_seconds"),
    "recompile": (
        BATCHED_PPO,
        "policy = net",
        "policy = torch.compile(lambda x: net(x) * len(str(2**iteration**2)), backend='eager')",
        "slow.recompile",
        "torch.compile",
    ),
    "second read": (
        GYM_DQN,
        "    action = values",
        "    losses.append(float(values.detach().max()))\n    action = values",
        "slow.host-read",
        "float(",
    ),
}
