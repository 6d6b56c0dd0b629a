"""PPO with a GRU on CartPoles whose velocities are hidden, stepped one by one from a list."""

import gymnasium as gym
import numpy as np
import torch
from torch import nn

WORKERS, LENGTH, WIDTH = 6, 10, 16
DISCOUNT, TRACE = 0.97, 0.92


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(2, WIDTH)
        self.dropout = nn.Dropout(0.0)
        self.act, self.judge = nn.Linear(WIDTH, 2), nn.Linear(WIDTH, 1)

    def heads(self, memory):
        return self.act(self.dropout(memory)), self.judge(memory).squeeze(-1)

    def unroll(self, views, memory, stops):
        history = []
        for view, stop in zip(views, stops, strict=True):
            memory = self.cell(view, memory)
            history.append(memory)
            memory = memory * (1 - stop)[:, None]
        return self.heads(torch.stack(history))


def positions(states):
    return torch.tensor(np.array(states)[:, ::2] * 5)


def step_all(envs, choices):
    outcomes = [env.step(int(choice))[:3] for env, choice in zip(envs, choices, strict=True)]
    states = [
        env.reset()[0] if fell else state
        for env, (state, _, fell) in zip(envs, outcomes, strict=True)
    ]
    pay, fallen = torch.tensor([outcome[1:] for outcome in outcomes], dtype=torch.float32).T
    return positions(states), pay, fallen


torch.manual_seed(6)
# Too few steps are taken for an episode to reach CartPole's time limit.
envs = [gym.make("CartPole-v1") for _ in range(WORKERS)]
net = Recurrent()
adam = torch.optim.Adam(net.parameters(), lr=5e-3)
view = positions([env.reset(seed=seed)[0] for seed, env in enumerate(envs)])
hidden = torch.zeros(WORKERS, WIDTH)

for _ in range(14):
    opening, tape = hidden, []
    with torch.no_grad():
        for _ in range(LENGTH):
            hidden = net.cell(view, hidden)
            logits, worth = net.heads(hidden)
            behaviour = torch.distributions.Categorical(logits=logits)
            choice = behaviour.sample()
            upcoming, pay, stop = step_all(envs, choice)
            tape.append((view, choice, behaviour.log_prob(choice), worth, pay, stop))
            hidden = hidden * (1 - stop).unsqueeze(1)
            view = upcoming
        views, choices, old_scores, worths, pays, stops = map(torch.stack, zip(*tape, strict=True))

        _, ahead = net.heads(net.cell(view, hidden))
        running, surprises = torch.zeros(WORKERS), []
        for i in range(LENGTH - 1, -1, -1):
            keep = DISCOUNT * (1 - stops[i])
            running = pays[i] + keep * (ahead + TRACE * running) - worths[i]
            surprises.append(running)
            ahead = worths[i]
        surprise = torch.stack(surprises[::-1])
        aim = worths + surprise
        surprise = (surprise - surprise.mean()) / (surprise.std() + 1e-8)

    for _ in range(3):
        new_logits, estimates = net.unroll(views, opening, stops)
        current = torch.distributions.Categorical(logits=new_logits)
        odds = (current.log_prob(choices) - old_scores).exp()
        objective = torch.min(odds * surprise, odds.clamp(0.8, 1.2) * surprise).mean()
        misfit = nn.functional.smooth_l1_loss(estimates, aim)
        total = 0.5 * misfit - objective - 0.01 * current.entropy().mean()
        net.zero_grad()
        total.backward()
        adam.step()
print("falls in the last rollout:", int(stops.sum()))
