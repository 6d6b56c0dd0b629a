"""PPO written by hand, on a simulator of 256 point masses in torch."""

import hashlib
import sys

import torch
from torch import nn
from torch.distributions import Normal

ENVS, STEPS, EPOCHS, MINIBATCHES = 256, 32, 4, 4
ITERATIONS = int(sys.argv[1])


class PointMasses:
    num_envs = ENVS

    def reset(self):
        self.state, self.age = torch.randn(ENVS, 4), torch.randint(100, (ENVS,))
        return self.state, {}

    def step(self, push):
        speed = 0.9 * self.state[:, 2:] + 0.1 * push.clamp(-1, 1)
        place = self.state[:, :2] + 0.1 * speed
        distance = place.norm(dim=1)
        self.age += 1
        terminated, truncated = distance > 4, self.age >= 100
        final, over = torch.cat([place, speed], 1), terminated | truncated
        self.state = torch.where(over[:, None], torch.randn(ENVS, 4), final)
        self.age = self.age * ~over
        return self.state, 1 - distance / 4, terminated, truncated, {"final_obs": final}


def network(outputs):
    layers = nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    return nn.Sequential(*layers)


torch.manual_seed(0)
actor, critic, log_std = network(2), network(1), nn.Parameter(torch.zeros(2))
weights = [*actor.parameters(), *critic.parameters(), log_std]
optimiser = torch.optim.Adam(weights, 3e-4)
env = PointMasses()
obs, _ = env.reset()
for iteration in range(ITERATIONS):
    rows = []
    with torch.no_grad():
        for _ in range(STEPS):
            # phase: policy
            policy = Normal(actor(obs), log_std.exp())
            action = policy.sample()
            # phase: environment
            next_obs, reward, terminated, truncated, info = env.step(action)
            # phase: policy
            value, next_value = critic(obs)[:, 0], critic(info["final_obs"])[:, 0]
            # phase: other
            delta = reward + 0.99 * ~terminated * next_value - value
            # phase: policy
            logp = policy.log_prob(action).sum(1)
            # phase: other
            rows.append((obs, action, logp, value, delta, terminated | truncated))
            obs = next_obs
        # phase: update
        states, actions, logps, values, deltas, ends = map(torch.stack, zip(*rows, strict=True))
        advantages, running = torch.zeros_like(deltas), 0.0
        for t in reversed(range(STEPS)):
            advantages[t] = running = deltas[t] + 0.99 * 0.95 * ~ends[t] * running
        returns = advantages + values
    batch = [part.flatten(0, 1) for part in (states, actions, logps, advantages, returns)]
    for _ in range(EPOCHS):
        for chosen in torch.randperm(STEPS * ENVS).chunk(MINIBATCHES):
            state, action, old_logp, advantage, target = (part[chosen] for part in batch)
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            policy = Normal(actor(state), log_std.exp())
            ratio = (policy.log_prob(action).sum(1) - old_logp).exp()
            gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
            loss = 0.5 * (critic(state)[:, 0] - target).pow(2).mean() - gain
            optimiser.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(weights, 0.5)
            optimiser.step()
    # phase: other
    print("iteration", iteration)
print(hashlib.sha256(nn.utils.parameters_to_vector(weights).detach().numpy()).hexdigest())
