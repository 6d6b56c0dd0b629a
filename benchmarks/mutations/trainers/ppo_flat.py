"""PPO as one flat script: a vector environment, torch buffers and shuffled minibatches."""

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

N, T, ROUNDS, EPOCHS, MINIBATCH = 4, 32, 8, 2, 32
gamma, lam, eps = 0.98, 0.9, 0.2

torch.manual_seed(2)
rng = np.random.default_rng(2)
envs = gym.vector.SyncVectorEnv(
    [lambda: gym.make("CartPole-v1", max_episode_steps=30) for _ in range(N)],
    autoreset_mode=gym.vector.AutoresetMode.SAME_STEP,
)
pi = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 2))
vf = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))
params = [*pi.parameters(), *vf.parameters()]
opt = torch.optim.Adam(params, lr=3e-3, eps=1e-5)

S = torch.zeros(T, N, 4)
A = torch.zeros(T, N, dtype=torch.long)
LP, R, D = torch.zeros(T, N), torch.zeros(T, N), torch.zeros(T, N)
V = torch.zeros(T + 1, N)

x = torch.tensor(envs.reset(seed=2)[0])
for k in range(ROUNDS):
    opt.param_groups[0]["lr"] = 3e-3 * (1 - k / ROUNDS)
    with torch.no_grad():
        for t in range(T):
            d = Categorical(logits=pi(x))
            a = d.sample()
            y, r, term, trunc, info = envs.step(a.numpy())
            S[t] = x
            A[t], LP[t] = a, d.log_prob(a)
            V[t] = vf(x).squeeze(-1)
            R[t] = torch.tensor(r)
            D[t] = torch.tensor(term | trunc)
            for i in np.flatnonzero(trunc & ~term):
                R[t, i] += gamma * vf(torch.tensor(info["final_obs"][i])).item()
            x = torch.tensor(y)
        V[T] = vf(x).squeeze(-1)

        G = torch.zeros(T, N)
        g = 0
        for t in reversed(range(T)):
            alive = 1 - D[t]
            delta = R[t] + gamma * V[t + 1] * alive - V[t]
            G[t] = g = delta + gamma * lam * alive * g
        Y = G + V[:T]

    bs = S.reshape(-1, 4)
    ba, blp = A.reshape(-1), LP.reshape(-1)
    bg = G.reshape(-1)
    by = Y.reshape(-1)
    for _ in range(EPOCHS):
        for j in rng.permutation(T * N).reshape(-1, MINIBATCH):
            new = Categorical(logits=pi(bs[j]))
            ratio = (new.log_prob(ba[j]) - blp[j]).exp()
            w = bg[j]
            w = (w - w.mean()) / (w.std() + 1e-8)
            l_pi = torch.max(-w * ratio, -w * ratio.clamp(1 - eps, 1 + eps)).mean()
            l_v = (vf(bs[j]).squeeze(-1) - by[j]).pow(2).mean()
            loss = l_pi + 0.5 * l_v - 0.01 * new.entropy().mean()
            opt.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(params, 0.5)
            opt.step()
print("episodes that ended in the last rollout:", int(D.sum()))
