"""One task as each library would offer it, healthy or with one planted fault.

TorchRL and PettingZoo are the real ones. `Pool`, `Puffer` and `Lab` are look-alikes of EnvPool,
PufferLib and Isaac Lab, which have those libraries' public API and none of their code.
"""

from typing import ClassVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from pettingzoo import ParallelEnv
from tensordict import TensorDict
from torchrl.data import Binary, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase, GymWrapper, SerialEnv, StepCounter, TransformedEnv

OBSERVATIONS, ACTIONS = spaces.Box(-np.inf, np.inf, (3,)), spaces.Discrete(2)
LIMIT, RETURN = 6, 6
SPOILED_ROW, SPOILED_COLUMN = 2, 1


class Boats:
    """Each boat observes its age, its place and its cargo.

    A boat either arrives after 3 steps or is stopped after LIMIT. Both pay RETURN in equal parts.
    """

    def __init__(self, count, fault="", seed=0):
        self.count, self.fault, self.rng = count, fault, np.random.default_rng(seed)
        self.state, self.length = np.zeros((count, 3), np.float32), np.zeros(count)
        self.all, self.moves = np.arange(count), 0

    def seed(self, seed):
        if seed is not None and self.fault != "unseeded":
            self.rng = np.random.default_rng(seed)

    def restart(self, rows):
        rows = self.all[rows]
        draws = self.rng.uniform(-1, 1, (1 if self.fault == "twins" else len(rows), 2))
        kept = self.state[rows, 2].copy()
        self.state[rows, 0], self.state[rows, 1:] = 0, draws
        self.length[rows] = self.rng.choice([3, LIMIT], len(rows))
        if self.fault == "leftover" and self.moves:
            self.state[rows, 2] = kept
        if self.fault == "neighbours":
            self.state[(rows + 1) % self.count, 1] *= 0.5

    def move(self, actions, rows=slice(None)):
        self.moves += 1
        self.state[rows, 0] += 1
        self.state[rows, 1] += 0.02 * np.asarray(actions) - 0.01
        self.state[rows, 2] += self.rng.normal(0, 0.01, len(self.all[rows]))
        if self.fault == "nan" and self.moves >= 8 and self.state[self.spoiled, 0] == 2:
            self.state[self.spoiled, SPOILED_COLUMN] = np.nan  # <- nan
        age, length = self.state[rows, 0], self.length[rows]
        return np.float32(RETURN / length), (age == 3) & (length == 3), age == LIMIT

    @property
    def spoiled(self):
        return min(SPOILED_ROW, self.count - 1)


class Boat(gym.Env):
    """One boat, with no time limit of its own."""

    observation_space, action_space = OBSERVATIONS, ACTIONS

    def __init__(self, fault=""):
        self.boats = Boats(1, fault)

    def reset(self, *, seed=None, options=None):
        self.boats.seed(seed)
        self.boats.restart([0])
        return self.boats.state[0].copy(), {}

    def step(self, action):
        reward, terminated, _ = self.boats.move([action])
        return self.boats.state[0].copy(), float(reward[0]), bool(terminated[0]), False, {}


def torchrl_single(fault=""):
    return TransformedEnv(GymWrapper(Boat(fault)), StepCounter(LIMIT))


def torchrl_serial(fault=""):
    env = SerialEnv(4, lambda: torchrl_single(fault))
    env.set_seed(0)
    return env


class TensorBoats(EnvBase):
    """A batch of TorchRL's own, with no time limit."""

    def __init__(self, fault="", count=4):
        super().__init__(batch_size=[count])
        self.boats = Boats(count, fault)
        self.observation_spec = Composite(observation=Unbounded((count, 3)), shape=[count])
        self.action_spec = Categorical(2, (count,))
        self.reward_spec = Unbounded((count, 1))

    def _set_seed(self, seed):
        self.boats.seed(seed)

    def _reset(self, data):
        which = None if data is None else data.get("_reset", None)
        self.boats.restart(slice(None) if which is None else which[:, 0].numpy())
        return TensorDict(observation=torch.tensor(self.boats.state), batch_size=self.batch_size)

    def _step(self, data):
        reward, terminated, _ = map(torch.tensor, self.boats.move(data["action"].numpy()))
        results = {"reward": reward[:, None], "terminated": terminated[:, None]}
        return TensorDict(results | {"observation": torch.tensor(self.boats.state)}, [len(reward)])


def torchrl_batch(fault=""):
    return TransformedEnv(TensorBoats(fault), StepCounter(LIMIT))


class Fleets(TensorBoats):
    """Two fleets of two agents each, as TorchRL groups them. A fleet ends as a whole."""

    def __init__(self, fault=""):
        EnvBase.__init__(self, batch_size=[2])
        self.boats = Boats(4, fault)
        group = {
            "observation": Unbounded((2, 2, 3)),
            "action_mask": Binary(2, (2, 2, 2), dtype=torch.bool),
        }
        self.observation_spec = self.grouped(group)
        self.action_spec = self.grouped({"action": Categorical(2, (2, 2))})
        self.reward_spec = self.grouped({"reward": Unbounded((2, 2, 1))})

    def grouped(self, specs):
        return Composite(agents=Composite(specs, shape=[2, 2]), shape=[2])

    def observed(self, **more):
        observation, mask = torch.tensor(self.boats.state).view(2, 2, 3), torch.ones(2, 2, 2) > 0
        return TensorDict(
            agents=TensorDict(observation=observation, action_mask=mask, **more, batch_size=[2, 2]),
            batch_size=[2],
        )

    def _reset(self, data):
        which = None if data is None else data.get("_reset", None)
        self.boats.restart(slice(None) if which is None else which.numpy().repeat(2))
        self.boats.length[1::2] = self.boats.length[::2]
        return self.observed()

    def _step(self, data):
        actions = data["agents", "action"].numpy().ravel()
        reward, terminated, _ = map(torch.tensor, self.boats.move(actions))
        return self.observed(reward=reward.view(2, 2, 1)).set("terminated", terminated[::2, None])


def torchrl_agents(fault=""):
    return TransformedEnv(Fleets(fault), StepCounter(LIMIT))


class Regatta(ParallelEnv):
    """Each boat is an agent, which leaves once its episode ends. The last joins a step late."""

    metadata: ClassVar = {"name": "regatta"}

    def __init__(self, fault=""):
        self.boats = Boats(4, fault)
        self.possible_agents = [f"boat_{number}" for number in range(4)]

    def observation_space(self, agent):
        return OBSERVATIONS

    def action_space(self, agent):
        return ACTIONS

    def by_agent(self, values):
        return dict(zip(self.agents, values, strict=True))

    @property
    def rows(self):
        return [self.possible_agents.index(agent) for agent in self.agents]

    def reset(self, seed=None, options=None):
        self.boats.seed(seed)
        self.boats.restart(slice(None))
        *self.agents, self.late = self.possible_agents
        return self.by_agent(self.boats.state[self.rows]), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert actions.keys() == set(self.agents)
        results = self.boats.move([actions[agent] for agent in self.agents], self.rows)
        rewards, terminated, truncated = (self.by_agent(each.tolist()) for each in results)
        if late := self.late:
            self.agents, self.late = [*self.agents, late], None
            rewards[late], terminated[late], truncated[late] = 0.0, False, False
        observations = self.by_agent(self.boats.state[self.rows])
        self.agents = [a for a in self.agents if not (terminated[a] or truncated[a])]
        return observations, rewards, terminated, truncated, {agent: {} for agent in rewards}


class Pool:
    """As EnvPool: any rows may be stepped, each resets in the step after its end, and the seed is
    fixed when it is made. With a `batch_size`, `recv` brings whichever rows are ready.
    """

    observation_space, action_space = OBSERVATIONS, ACTIONS

    def __init__(self, fault="", batch_size=4, num_envs=4, is_old_gym=False):
        self.boats, self.is_old_gym = Boats(num_envs, fault), is_old_gym
        self.config = {"num_envs": num_envs, "batch_size": batch_size}
        self.all_env_ids, self.is_async = np.arange(num_envs), batch_size < num_envs
        self.ended, self.ready = np.zeros(num_envs, bool), []
        self.luck = np.random.default_rng(0)

    def __len__(self):
        return self.config["num_envs"]

    def async_reset(self):
        self.boats.restart(self.all_env_ids)
        self.ended[:], self.ready = False, [(row, 0.0, False, False) for row in self.all_env_ids]

    def send(self, action, env_id=None):
        for row, own in zip(self.all_env_ids if env_id is None else env_id, action, strict=True):
            if self.ended[row]:
                self.boats.restart([row])
                results = [0.0, False, False]
            else:
                results = [each[0] for each in self.boats.move([own], [row])]
            self.ended[row] = results[1] or results[2]
            self.ready.append((row, *results))

    def recv(self):
        if self.is_async:
            self.luck.shuffle(self.ready)
        size = self.config["batch_size"]
        taken, self.ready = self.ready[:size], self.ready[size:]
        rows, rewards, terminated, truncated = map(np.array, zip(*taken, strict=True))
        obs, info = self.boats.state[rows], {"env_id": rows}
        if self.is_old_gym:
            info["TimeLimit.truncated"] = truncated
            return obs, np.float32(rewards), terminated | truncated, info
        return obs, np.float32(rewards), terminated, truncated, info

    def step(self, action, env_id=None):
        self.send(action, env_id)
        return self.recv()

    def reset(self, env_id=None):
        rows = self.all_env_ids if env_id is None else env_id
        self.boats.restart(rows)
        self.ended[rows] = False
        obs = self.boats.state[rows]
        return obs if self.is_old_gym else (obs, {"env_id": rows})


class Puffer:
    """As a PufferEnv: it writes into the same buffers, and resets in the same step."""

    single_observation_space, single_action_space = OBSERVATIONS, ACTIONS

    def __init__(self, fault="", seed=0):
        self.num_agents, self.boats = 4, Boats(4, fault, seed)
        self.observations, self.rewards = self.boats.state, np.zeros(4, np.float32)
        self.terminals, self.truncations = np.zeros((2, 4), bool)

    def reset(self, seed=None):
        self.boats.seed(seed)
        self.boats.restart(slice(None))
        return self.observations, []

    def step(self, actions):
        self.rewards[:], self.terminals[:], self.truncations[:] = self.boats.move(actions)
        self.boats.restart(ended := self.terminals | self.truncations)
        infos = [{"episodes": int(ended.sum())}] if ended.any() else []
        return self.observations, self.rewards, self.terminals, self.truncations, infos


class PufferVector:
    """As PufferLib's vectors: `recv` brings one block of agents, and `send` is for that block."""

    single_observation_space, single_action_space = OBSERVATIONS, ACTIONS

    def __init__(self, fault="", blocks=2):
        self.envs = [Puffer(fault * (number == blocks - 1), number) for number in range(blocks)]
        self.num_agents, self.num_envs, self.agents_per_batch = 4 * blocks, 4, 4

    def async_reset(self, seed=0):
        self.turn = -1
        for number, env in enumerate(self.envs):
            env.reset(seed + number)

    def send(self, actions):
        self.envs[self.turn].step(actions)

    def recv(self):
        self.turn = (self.turn + 1) % len(self.envs)
        env, rows = self.envs[self.turn], 4 * self.turn + np.arange(4)
        results = env.observations, env.rewards, env.terminals, env.truncations
        return *results, [], rows, np.ones(4, bool)

    def reset(self, seed=0):
        self.async_reset(seed)
        return self.recv()[0], []

    def step(self, actions):
        self.send(actions)
        return self.recv()[:5]


class Lab(gym.Env):
    """As Isaac Lab's: a batch of tensors in groups, which keeps no final observations."""

    is_vector_env, num_envs = True, 4
    metadata: ClassVar = {"render_modes": []}

    def __init__(self, fault=""):
        self.boats, self.extras = Boats(4, fault), {}
        self.single_observation_space = spaces.Dict(policy=OBSERVATIONS, critic=OBSERVATIONS)
        self.single_action_space = ACTIONS
        self.observation_space = batch_space(self.single_observation_space, 4)
        self.action_space = batch_space(ACTIONS, 4)

    def observe(self):
        state = torch.tensor(self.boats.state)
        return {"policy": state, "critic": 2 * state}

    def reset(self, seed=None, env_ids=None, options=None):
        self.boats.seed(seed)
        self.boats.restart(slice(None) if env_ids is None else env_ids.numpy())
        return self.observe(), self.extras

    def step(self, actions):
        results = self.boats.move(actions.numpy())
        self.boats.restart(results[1] | results[2])
        return self.observe(), *map(torch.tensor, results), self.extras


gym.register("LookAlike-Lab-v0", Lab, disable_env_checker=True)


def lab(fault=""):
    return gym.make("LookAlike-Lab-v0", fault=fault)


class ForRslRl:
    """As Isaac Lab's wrapper for rsl_rl: TensorDicts, one flag, and a reset that takes no seed."""

    def __init__(self, fault=""):
        self.env, self.num_envs = lab(fault), 4
        self.observation_space, self.action_space = (
            self.env.observation_space,
            self.env.action_space,
        )
        self.env.reset()

    @property
    def unwrapped(self):
        return self.env.unwrapped

    def seed(self, seed):
        self.unwrapped.boats.seed(seed)

    def reset(self):
        obs, extras = self.env.reset()
        return TensorDict(obs, [4]), extras

    def get_observations(self):
        return TensorDict(self.unwrapped.observe(), [4])

    def step(self, actions):
        obs, rewards, terminated, truncated, extras = self.env.step(actions)
        extras["time_outs"] = truncated
        return TensorDict(obs, [4]), rewards, (terminated | truncated).long(), extras


class ForRlGames(ForRslRl):
    """As Isaac Lab's wrapper for rl_games: one environment's spaces, and the critic's "states"."""

    def __init__(self, fault=""):
        super().__init__(fault)
        self.observation_space, self.action_space = OBSERVATIONS, ACTIONS

    def reset(self):
        return self.renamed(super().reset()[0])

    def step(self, actions):
        obs, rewards, dones, extras = super().step(actions)
        return self.renamed(obs), rewards, dones > 0, extras

    def renamed(self, obs):
        return {"obs": obs["policy"], "states": obs["critic"]}
