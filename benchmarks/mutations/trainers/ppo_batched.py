"""PPO on 64 point masses in one torch environment, which updates its observations in place."""

import torch
from torch import nn
from torch.distributions import Normal


class PointMasses:
    """Each mass is steered to the origin, and fails if it leaves the unit square."""

    def __init__(self, num_envs, limit=20):
        self.num_envs, self.limit = num_envs, limit
        self.obs_buf = torch.zeros(num_envs, 4)
        self.age = torch.zeros(num_envs, dtype=torch.long)

    def reset(self):
        self.respawn(torch.ones(self.num_envs, dtype=torch.bool))
        self.age.random_(self.limit)
        return self.obs_buf

    def respawn(self, which):
        self.obs_buf[which] = (torch.rand(int(which.sum()), 4) - 0.5) * 1.4
        self.age[which] = 0

    def step(self, force):
        position, velocity = self.obs_buf[:, :2], self.obs_buf[:, 2:]
        velocity.mul_(0.9).add_(0.3 * force.clamp(-1, 1))
        position.add_(0.15 * velocity)
        self.age += 1
        escaped = position.abs().amax(1) > 1
        timed_out = (self.age >= self.limit) & ~escaped
        reward = 1 - position.norm(dim=1) - escaped.float()
        extras = {"time_outs": timed_out, "last_obs": self.obs_buf.clone()}
        ended = escaped | timed_out
        self.respawn(ended)
        return self.obs_buf, reward, ended, extras


def mlp(outputs):
    return nn.Sequential(nn.Linear(4, 32), nn.ELU(), nn.Linear(32, outputs))


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.mu, self.baseline = mlp(2), mlp(1)
        self.log_sigma = nn.Parameter(torch.full((2,), -0.4))

    def policy(self, obs):
        return Normal(self.mu(obs), self.log_sigma.exp())

    def value(self, obs):
        return self.baseline(obs)[..., 0]


@torch.no_grad()
def rollout(env, agent, obs, length):
    frames = []
    for _ in range(length):
        frame = {"obs": obs.clone()}
        dist = agent.policy(obs)
        frame["act"] = dist.sample()
        frame["nlp"] = -dist.log_prob(frame["act"]).sum(-1)
        frame["val"] = agent.value(obs)
        obs, frame["rew"], frame["end"], extras = env.step(frame["act"])
        frame["cut"] = extras["time_outs"]
        frame["nxt"] = agent.value(extras["last_obs"])
        frames.append(frame)
    return obs, {key: torch.stack([frame[key] for frame in frames], dim=1) for key in frames[0]}


def add_advantages(data, gamma=0.96, tau=0.85):
    failed = data["end"] & ~data["cut"]
    td = data["rew"] + gamma * data["nxt"].masked_fill(failed, 0) - data["val"]
    carry = gamma * tau * (~data["end"]).float()
    adv = td.clone()
    for t in range(td.shape[1] - 2, -1, -1):
        adv[:, t] += carry[:, t] * adv[:, t + 1]
    data["ret"] = adv + data["val"]
    data["adv"] = (adv - adv.mean()) / (adv.std() + 1e-6)


def optimise(agent, optimizer, data):
    flat = {key: column.flatten(0, 1) for key, column in data.items()}
    for _ in range(2):
        for ids in torch.randperm(len(flat["obs"])).chunk(4):
            mb = {key: column[ids] for key, column in flat.items()}
            dist = agent.policy(mb["obs"])
            nlp = -dist.log_prob(mb["act"]).sum(dim=-1)
            ratio = torch.exp(mb["nlp"] - nlp)
            gain = torch.min(mb["adv"] * ratio, mb["adv"] * ratio.clip(0.8, 1.2))
            error = (mb["ret"] - agent.value(mb["obs"])).square()
            loss = (error - gain - 0.005 * dist.entropy().sum(-1)).mean()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)


def train(iterations=6):
    torch.manual_seed(5)
    env, agent = PointMasses(64), Agent()
    optimizer = torch.optim.AdamW(agent.parameters(), lr=4e-3)
    obs = env.reset()
    for _ in range(iterations):
        obs, data = rollout(env, agent, obs, 12)
        add_advantages(data)
        optimise(agent, optimizer, data)
    print("mean reward in the last rollout:", data["rew"].mean().item())


if __name__ == "__main__":
    train()
