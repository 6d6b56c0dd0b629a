"""C51 on stacked uint8 images of a paddle that catches a ball."""

import copy
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import nn

SIDE, STACK, MOVES, ATOMS = 8, 2, 3, 21
LOW, HIGH, GAMMA = -2.0, 3.0, 0.9
SUPPORT = torch.linspace(LOW, HIGH, ATOMS)


class Catch(gym.Env):
    """A catch pays 1 and serves a new ball. A miss costs 1 and ends the episode."""

    observation_space = gym.spaces.Box(0, 255, (SIDE, SIDE), np.uint8)
    action_space = gym.spaces.Discrete(MOVES)

    def serve(self):
        self.row, self.column = 2, int(self.np_random.integers(SIDE))
        self.drift = int(self.np_random.integers(-1, 2))
        self.shade = int(self.np_random.integers(160, 256))

    def picture(self):
        image = np.zeros((SIDE, SIDE), np.uint8)
        image[-1, self.paddle - 1 : self.paddle + 2] = 120
        image[self.row, self.column] = self.shade
        return image

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.paddle = int(self.np_random.integers(1, SIDE - 1))
        self.serve()
        return self.picture(), {}

    def step(self, action):
        self.paddle = min(max(self.paddle + int(action) - 1, 1), SIDE - 2)
        self.row, self.column = self.row + 1, (self.column + self.drift) % SIDE
        if self.row < SIDE - 1:
            return self.picture(), 0.0, False, False, {}
        if abs(self.column - self.paddle) > 1:
            return self.picture(), -1.0, True, False, {}
        self.serve()
        return self.picture(), 1.0, False, False, {}


class Memory(NamedTuple):
    frames: np.ndarray
    move: int
    points: float
    later: np.ndarray
    over: bool


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.eyes = nn.Sequential(nn.Conv2d(STACK, 6, 4, stride=2), nn.ReLU(), nn.Flatten())
        self.head = nn.Sequential(nn.Linear(54, 32), nn.ReLU(), nn.Linear(32, MOVES * ATOMS))

    def forward(self, pixels):
        logits = self.head(self.eyes(pixels.float() / 255)).view(-1, MOVES, ATOMS)
        return logits.log_softmax(dim=2)


def project(probs, atoms):
    """Share each moved atom's probability between its two neighbours on the support."""
    distance = (atoms.clamp(LOW, HIGH)[:, :, None] - SUPPORT).abs() / (SUPPORT[1] - SUPPORT[0])
    return (probs[:, :, None] * (1 - distance).clamp(min=0)).sum(1)


def update(batch):
    now = torch.from_numpy(np.stack([m.frames for m in batch]))
    then = torch.from_numpy(np.stack([m.later for m in batch]))
    moves = torch.tensor([m.move for m in batch])
    points = torch.tensor([m.points for m in batch])
    over = torch.tensor([m.over for m in batch])
    rows = torch.arange(len(batch))
    with torch.no_grad():
        future = frozen(then).exp()
        best = (future * SUPPORT).sum(2).argmax(1)
        moved = points[:, None] + GAMMA * (~over)[:, None] * SUPPORT
        wanted = project(future[rows, best], moved)
    log_p = net(now)[rows, moves]
    loss = -(wanted * log_p).sum(1).mean()
    adam.zero_grad()
    loss.backward()
    adam.step()


torch.manual_seed(3)
rng = np.random.default_rng(3)
game = gym.wrappers.TimeLimit(Catch(), 8)
net = Network()
frozen = copy.deepcopy(net).requires_grad_(False)
adam = torch.optim.Adam(net.parameters(), lr=2e-3)
replay = []

frame, _ = game.reset(seed=3)
stack = np.stack([frame] * STACK)
for t in range(480):
    if rng.random() < max(0.2, 1 - t / 300):
        move = int(rng.integers(MOVES))
    else:
        with torch.no_grad():
            worth = net(torch.from_numpy(stack)[None]).exp() @ SUPPORT
        move = int(worth.argmax())
    seen = stack.copy()
    frame, points, missed, timeout, _ = game.step(move)
    stack[:-1] = stack[1:]
    stack[-1] = frame
    replay.append(Memory(seen, move, points, stack.copy(), missed))
    if missed or timeout:
        frame, _ = game.reset()
        stack[:] = frame
    if t >= 200 and t % 4 == 0:
        update([replay[i] for i in rng.integers(len(replay), size=32)])
    if t % 60 == 0:
        frozen.load_state_dict(net.state_dict())
