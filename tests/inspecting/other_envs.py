"""Environments written unlike those of env_zoo.py: no base class, NumPy, dictionaries, a grid."""

import numpy as np
import torch
from gymnasium import spaces


class Grid:
    """Walkers on a board, reset a step after they end. Each copy has a generator of its own."""

    num_envs = 6
    single_action_space = spaces.Discrete(4)
    single_observation_space = spaces.Dict(
        cell=spaces.MultiDiscrete([9, 9]), fuel=spaces.Box(0, 2, (1,), np.float64)
    )
    moves = np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])

    def __init__(self, slip=""):
        self.slip, self.fuel = slip, np.zeros((6, 1))
        self.metadata = {} if slip == "undeclared" else {"autoreset_mode": "NextStep"}

    def begin(self, copy):
        rng = self.rngs[copy]
        self.cells[copy] = rng.integers(8) if self.slip == "diagonal" else rng.integers(8, size=2)
        left = self.fuel[copy] * {"times zero": 0, "topped up": 0.5}.get(self.slip, 0)
        self.fuel[copy] = 1 + left if self.slip in ("times zero", "topped up") else 1
        self.ages[copy] = 0

    def see(self):
        fuel = self.fuel[:] if self.slip == "a view" else self.fuel.copy()
        return {"cell": self.cells.copy(), "fuel": fuel}

    def reset(self, seed=None, options=None):
        streams = {"pairs": np.arange(6) // 2}.get(self.slip, range(6))
        seed = None if self.slip == "zero is no seed" and not seed else seed
        self.rngs = [np.random.default_rng(seed if seed is None else [seed, n]) for n in streams]
        self.cells, self.ages, self.over = np.zeros((6, 2), int), np.zeros(6), np.zeros(6, bool)
        if self.slip == "topped up":
            self.fuel[:] = 0
        for copy in range(6):
            self.begin(copy)
        return self.see(), {}

    def step(self, actions):
        self.cells = np.clip(self.cells + self.moves[actions], 0, 8 + (self.slip == "off by one"))
        self.fuel -= 0.01 * (1 + actions[:, None])
        self.ages += 1
        live = ~self.over
        arrived, late = (self.cells[:, 0] == 8) & live, (self.ages >= 15) & live
        early = self.slip in ("at once", "undeclared")
        for copy in np.flatnonzero(arrived | late if early else self.over):
            self.begin(copy)
        self.over = (arrived | late) & (not early)
        return self.see(), arrived * 1.0, arrived, late, {}


class Noise:
    """Every observation is drawn afresh, so nothing shows when it resets. The old Gym API."""

    observation_space, action_space = spaces.Box(-9, 9, (5,)), spaces.MultiBinary(2)

    def seed(self, seed):
        self.rng = np.random.RandomState(seed)

    def reset(self):
        return self.rng.randn(5).astype("f4")

    def step(self, action):
        return self.reset(), 1.0, self.rng.rand() < 0.1, {}


class Camera:
    """Pictures as tensors, from actions as NumPy arrays."""

    observation_space, action_space = (
        spaces.Box(0, 255, (16, 16, 3), np.uint8),
        spaces.Box(-2, 2, (2,)),
    )

    def reset(self, seed=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.spot, self.light, self.age = (
            torch.tensor(self.rng.uniform(0, 15, 2)),
            self.rng.integers(99),
            0,
        )
        return self.picture(), {}

    def picture(self):
        picture = torch.full((16, 16, 3), self.light, dtype=torch.uint8)
        picture[int(self.spot[0]), int(self.spot[1])] = 255
        return picture

    def step(self, action):
        self.spot, self.age = (self.spot + torch.from_numpy(action)).clamp(0, 15), self.age + 1
        return self.picture(), 0.0, False, self.age == 20, {}


GRID_SLIPS = {
    "pairs": "env.duplicate",
    "diagonal": "env.duplicate",
    "a view": "env.aliased",
    "off by one": "env.space",
    "at once": "env.autoreset",
    "undeclared": "env.autoreset",
    "zero is no seed": "env.reset",
    "times zero": "env.reset",
    "topped up": "env.reset",
}


class Drift:
    """A vector environment whose only ends are time limits, counted in floats."""

    num_envs = 8
    single_observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    single_action_space = spaces.Discrete(2)

    def __init__(self, multiplies):
        self.multiplies, self.metadata = multiplies, {"autoreset_mode": "SameStep"}

    def reset(self, seed=None, options=None):
        self.rng = np.random.default_rng(seed)
        self.place, self.clock = self.rng.normal(size=(8, 2)), np.zeros(8)
        return self.place.copy(), {}

    def step(self, actions):
        final = self.place + 0.1 * (np.asarray(actions)[:, None] - 0.5)
        self.clock += 1
        ended, starts = self.clock >= 8, self.rng.normal(size=(8, 2))
        self.clock[ended] = 0
        self.place = np.where(ended[:, None], starts + (0 * final if self.multiplies else 0), final)
        info = {"final_obs": final, "_final_obs": ended}
        return self.place.copy(), np.ones(8), np.zeros(8, bool), ended, info
