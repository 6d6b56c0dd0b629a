"""One task, written in each convention that the adapter knows, and with each form of mask."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

DISCRETE, BOX = spaces.Discrete(3), spaces.Box(-1, 1, (1,))
RETURN = 6


class Walk(gym.Env):
    """It observes its age and its place. Each episode pays RETURN, in equal parts.

    An episode either terminates after 3 steps or is truncated after 6, so those of a batch soon
    fall out of step.
    """

    observation_space = spaces.Box(-9, 9, (2,))

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age, self.place = 0, self.np_random.uniform(-1, 1)
        self.length = self.np_random.choice([3, 6])
        return self.results()

    def step(self, action):
        assert action in self.action_space
        assert self.age < self.length
        self.age, self.place = self.age + 1, self.place + self.np_random.normal(0, 0.01)
        obs, info = self.results()
        ended = self.age == self.length
        return obs, RETURN / self.length, ended and self.age == 3, ended and self.age == 6, info

    def results(self):
        return np.float32([self.age, self.place]), {}


class OldGym:
    """Gym's API before 0.26: seed(), a bare observation from reset(), and one flag."""

    def __init__(self, env):
        self._env, self._seed = env, None
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def seed(self, seed):
        self._seed = seed

    def reset(self):
        seed, self._seed = self._seed, None
        return self._env.reset(seed=seed)[0]

    def step(self, action):
        obs, reward, terminated, truncated, info = self._env.step(action)
        return obs, reward, terminated or truncated, info | {"TimeLimit.truncated": truncated}


class Simulator(gym.Env):
    """A batch of tensors that is no VectorEnv, as Isaac Lab's are."""

    def __init__(self, vector):
        self._vector, self.num_envs, self.metadata = vector, vector.num_envs, vector.metadata
        for name in ("observation_space", "action_space"):
            setattr(self, name, getattr(vector, name))
            setattr(self, f"single_{name}", getattr(vector, f"single_{name}"))

    def reset(self, *, seed=None, options=None):
        obs, info = self._vector.reset(seed=seed)
        return torch.tensor(obs), info

    def step(self, actions):
        *results, info = self._vector.step(actions.numpy())
        return *map(torch.tensor, results), info


def in_a_dictionary(make):
    space = spaces.Dict(age=spaces.Box(-9, 9, (1,)), place=spaces.Box(-9, 9, (1,)))
    return gym.wrappers.TransformObservation(
        make(), lambda x: {"age": x[:1], "place": x[1:]}, space
    )


def vector(mode):
    return lambda make: SyncVectorEnv([make] * 4, autoreset_mode=mode)


def stable_baselines3(make):
    from stable_baselines3.common.vec_env import DummyVecEnv

    return DummyVecEnv([make] * 4)


CONVENTIONS = {
    "single": lambda make: make(),
    "old Gym": lambda make: OldGym(make()),
    "dictionaries": in_a_dictionary,
    "next-step": vector(AutoresetMode.NEXT_STEP),
    "same-step": vector(AutoresetMode.SAME_STEP),
    "no autoreset": vector(AutoresetMode.DISABLED),
    "Stable-Baselines3": stable_baselines3,
    "wrapped batch": lambda make: gym.Wrapper(Simulator(vector(AutoresetMode.SAME_STEP)(make))),
}

FORMS = {
    "bool": np.array,
    "int8": np.int8,
    "float": np.float32,
    "list": list,
    "tuple of heads": lambda mask: (np.int8(mask),),
    "row": lambda mask: np.array([mask]),
    "tensor": torch.tensor,
}


def allowed_at(age):
    return [action != age % 3 for action in range(3)]


class MaskedWalk(Walk):
    """One action is forbidden at each age, and raises. Its last state allows nothing."""

    def __init__(self, where, form):
        super().__init__(DISCRETE)
        self.where, self.form = where, form
        if where == "obs":
            mask = spaces.Box(0, 1, (3,), form([True]).dtype)
            self.observation_space = spaces.Dict(action_mask=mask, walk=Walk.observation_space)
        if where == "method":
            self.action_masks = self.mask

    def mask(self):
        return self.form(allowed_at(self.age) if self.age < self.length else [False] * 3)

    def results(self):
        obs, info = super().results()
        if self.where == "obs":
            return {"action_mask": self.mask(), "walk": obs}, info
        return obs, {"action_mask": self.mask()} if self.where == "info" else info

    def step(self, action):
        assert allowed_at(self.age)[action]
        return super().step(action)
