"""TD3 with torch buffers and short names. A point must reach a goal and stay on the table."""

import copy

import gymnasium as gym
import numpy as np
import torch
from torch import nn


def outcome(x):
    """Return the reward for arriving at x = (position, goal), and whether the episode ends."""
    gap = float(np.linalg.norm(x[:2] - x[2:]))
    if np.abs(x[:2]).max() > 1:
        return -5.0, True
    return (1.0, True) if gap < 0.25 else (-0.3 * gap, False)


class Reach(gym.Env):
    observation_space = gym.spaces.Box(-2, 2, (4,), np.float32)
    action_space = gym.spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.age = self.np_random.uniform(-0.7, 0.7, 4).astype(np.float32), 0
        return self.x.copy(), {}

    def step(self, action):
        self.x[:2] += 0.25 * np.clip(action, -1, 1)
        self.age += 1
        pay, end = outcome(self.x)
        return self.x.copy(), pay, end, self.age >= 12 and not end, {}


def mlp(i, o, *last):
    return nn.Sequential(nn.Linear(i, 32), nn.ReLU(), nn.Linear(32, o), *last)


torch.manual_seed(5)
N, B, G, RHO = 2000, 48, 0.95, 0.02
S, A, S2 = torch.zeros(N, 4), torch.zeros(N, 2), torch.zeros(N, 4)
R, D = torch.zeros(N, 1), torch.zeros(N, 1)
n = 0

pi = mlp(4, 2, nn.Tanh())
qs = nn.ModuleList(mlp(6, 1) for _ in range(2))
pi_, qs_ = copy.deepcopy(pi), copy.deepcopy(qs)
op = torch.optim.Adam(pi.parameters(), 1e-3)
oq = torch.optim.Adam(qs.parameters(), 2e-3)


def put(x, u, c, x2, end):
    global n
    S[n] = torch.as_tensor(x)
    A[n] = torch.as_tensor(u)
    S2[n] = torch.as_tensor(x2)
    R[n], D[n] = c, float(end)
    n += 1


def fit(k):
    j = torch.randint(n, (B,))
    s, a, r, s2, d = S[j], A[j], R[j], S2[j], D[j]
    with torch.no_grad():
        a2 = (pi_(s2) + (0.2 * torch.randn_like(a)).clamp(-0.5, 0.5)).clamp(-1, 1)
        z = torch.cat([s2, a2], 1)
        v = torch.stack([f(z) for f in qs_]).amin(0)
        y = torch.where(d > 0, r, r + G * v)
    sa = torch.cat([s, a], 1)
    lq = sum(((f(sa) - y) ** 2).mean() for f in qs)
    oq.zero_grad()
    lq.backward()
    oq.step()
    if k % 2:
        return
    w = qs[0](torch.cat([s, pi(s)], 1))
    lp = -w.mean()
    op.zero_grad()
    lp.backward()
    op.step()
    with torch.no_grad():
        for old, new in ((pi_, pi), (qs_, qs)):
            for p_, p in zip(old.parameters(), new.parameters(), strict=True):
                p_.mul_(1 - RHO).add_(p, alpha=RHO)


e = Reach()
o, _ = e.reset(seed=5)
for t in range(440):
    with torch.no_grad():
        m = pi(torch.from_numpy(o))
    u = (m + (1.0 if t < 200 else 0.3) * torch.randn(2)).clamp(-1, 1).numpy()
    o2, c, te, tr, _ = e.step(u)
    put(o, u, c, o2, te)
    o = o2
    if te or tr:
        o, _ = e.reset()
    if t >= 200 and t % 3 == 0:
        fit(t // 3)
