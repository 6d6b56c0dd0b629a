"""One Q-learner on each library's environments: `watch` must read them all alike."""

import inspect
import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from pettingzoo.utils import parallel_to_aec
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector

from tests.envs import libraries
from tests.envs.libraries import RETURN, SPOILED_COLUMN, SPOILED_ROW

STEPS = 44

# Each of these yields, for each step, rows of (observation, action, reward, next, terminated).


def torchrl(make, fault, act):
    env = make(fault)
    data = env.reset()
    while True:
        obs = data["observation"].reshape(-1, 3).clone()
        actions = act(obs)
        is_one_hot = env.action_spec.shape != env.batch_size
        sent = torch.nn.functional.one_hot(actions, 2) if is_one_hot else actions
        stepped, data = env.step_and_maybe_reset(
            data.set("action", sent.view(env.action_spec.shape))
        )
        after = stepped["next"]
        results = after["reward"].view(-1), after["observation"].view(-1, 3)
        yield obs, actions, *results, after["terminated"].view(-1)


def collector(fault, act):
    def policy(obs):
        return act(obs.view(4, 3)).view(2, 2)

    keys = ("agents", "observation"), ("agents", "action")
    module = TensorDictModule(policy, keys[:1], keys[1:])
    for data in Collector(libraries.torchrl_agents(fault), module, frames_per_batch=2):
        after = data["next"].clone()
        obs, later = (each[keys[0]].reshape(4, 3).clone() for each in (data, after))
        ended = after["terminated"].view(2).repeat_interleave(2)
        yield obs, data[keys[1]].view(4).clone(), after["agents", "reward"].view(4), later, ended


def pettingzoo(fault, act):
    env = libraries.Regatta(fault)
    while True:
        obs, _ = env.reset()
        while agents := list(env.agents):
            rows = torch.tensor(np.array([obs[agent] for agent in agents]))
            actions = act(rows)
            obs, rewards, terminated, _, _ = env.step(
                dict(zip(agents, actions.tolist(), strict=True))
            )
            yield (
                rows,
                actions,
                *(np.array([each[a] for a in agents]) for each in (rewards, obs, terminated)),
            )


def envpool(fault, act, is_old_gym=False):
    env = libraries.Pool(fault, is_old_gym=is_old_gym)
    obs, goes_on = env.reset() if is_old_gym else env.reset()[0], np.ones(4, bool)
    while True:
        actions = act(torch.tensor(obs)).numpy()
        after, rewards, *flags, info = env.step(actions)
        terminated = flags[0] & ~info["TimeLimit.truncated"] if is_old_gym else flags[0]
        yield [each[goes_on] for each in (obs, actions, rewards, after, terminated)]
        obs, goes_on = after, ~(flags[0] | flags[-1])


def asynchronous(env, size, receive, send, act):
    """A next-step pool's reset is no transition, and a same-step one's time limit has no next."""
    env.async_reset()
    before, taken, goes_on = (
        np.zeros((size, 3), np.float32),
        np.zeros(size, int),
        np.zeros(size, bool),
    )
    waits = isinstance(env, libraries.Pool)
    while True:
        obs, rewards, terminated, truncated, rows = receive(env.recv())
        kept = goes_on[rows] & (waits | ~truncated)
        yield [each[kept] for each in (before[rows], taken[rows], rewards, obs, terminated)]
        before[rows], goes_on[rows] = obs, ~(waits & (terminated | truncated))
        taken[rows] = act(torch.tensor(obs)).numpy()
        send(taken[rows], rows)


def envpool_async(fault, act):
    env = libraries.Pool(fault, num_envs=6)
    return asynchronous(env, 6, lambda r: (*r[:4], r[4]["env_id"]), env.send, act)


def puffer_vector(fault, act):
    env = libraries.PufferVector(fault)
    return asynchronous(env, 8, lambda r: (*r[:4], r[5]), lambda actions, _: env.send(actions), act)


def puffer(fault, act):
    env = libraries.Puffer(fault)
    buffer, _ = env.reset(0)
    while True:
        obs = buffer.copy()
        actions = act(torch.tensor(obs)).numpy()
        _, rewards, terminated, truncated, _ = env.step(actions)
        yield [each[~truncated] for each in (obs, actions, rewards, buffer, terminated)]


def isaac_lab(fault, act):
    env = libraries.ForRslRl(fault)
    obs = env.get_observations()["policy"]
    while True:
        actions = act(obs)
        after, rewards, dones, extras = env.step(actions)
        yield [
            each[~extras["time_outs"]] for each in (obs, actions, rewards, after["policy"], dones)
        ]
        obs = after["policy"]


LOOPS = {
    "TorchRL over Gymnasium": partial(torchrl, libraries.torchrl_single),
    "TorchRL's SerialEnv": partial(torchrl, libraries.torchrl_serial),
    "TorchRL's agents, collected": collector,
    "PettingZoo": pettingzoo,
    "EnvPool for Gym": partial(envpool, is_old_gym=True),
    "EnvPool, asynchronous": envpool_async,
    "PufferEnv": puffer,
    "PufferLib's vector": puffer_vector,
    "Isaac Lab": isaac_lab,
}
PLACES = {
    "TorchRL over Gymnasium": ("observation", []),
    "TorchRL's SerialEnv": ("observation", [0, 1, 3]),
    "TorchRL's agents, collected": ("observation['agents.observation']", [SPOILED_ROW // 2]),
    "PettingZoo": ("observation['boat_2']", []),
    "PufferLib's vector": ("observation", [4 + SPOILED_ROW]),
    "Isaac Lab": ("observation['policy']", [SPOILED_ROW]),
}


def learn(loop, fault=""):
    values = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
    optimiser, memory = torch.optim.SGD(values.parameters(), 0.01), []

    @torch.no_grad()
    def act(obs):
        return torch.where(
            torch.rand(len(obs)) < 0.5, torch.randint(2, [len(obs)]), values(obs).argmax(1)
        )

    for step, rows in zip(range(STEPS), loop(fault, act), strict=False):
        memory.append([torch.as_tensor(each).float() for each in rows])
        if step >= STEPS - 10:
            obs, actions, rewards, after, ended = map(torch.cat, zip(*memory, strict=True))
            chosen = torch.randperm(len(obs))[:48]
            with torch.no_grad():
                later = values(after[chosen]).max(1).values
                goes_on = 1 if fault == "bootstrap" else 1 - ended[chosen]
                target = rewards[chosen] + 0.9 * goes_on * later  # <- bootstrap
            taken = values(obs[chosen]).gather(1, actions[chosen, None].long())[:, 0]
            optimiser.zero_grad()
            (taken - target).pow(2).mean().backward()
            optimiser.step()


def marked(module, fault):
    lines = Path(inspect.getfile(module)).read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(f"# <- {fault}"))


@pytest.mark.parametrize("name", LOOPS)
def test_a_healthy_learner_is_understood(watched, name):
    report = watched(learn, LOOPS[name])
    assert (report.findings, report.verdict) == ([], "pass")
    assert {"value.target", "data.misaligned"} <= set(report.checked)
    assert report.data["env_steps"] == STEPS - ("asynchronous" in name or "vector" in name)
    metrics = Path(report.data["run"], "metrics.jsonl").read_text().splitlines()
    returns = [json.loads(line).get("episode_return@env") for line in metrics]
    assert {round(each, 4) for each in returns if each is not None} == {RETURN}


@pytest.mark.parametrize(
    "name",
    [
        "TorchRL over Gymnasium",
        "PettingZoo",
        "EnvPool for Gym",
        "EnvPool, asynchronous",
        "PufferLib's vector",
        "Isaac Lab",
    ],
)
def test_the_log_knows_where_episodes_end(watched, name):
    (finding,) = watched(learn, LOOPS[name], "bootstrap").findings
    assert (finding.code, finding.where.line) == ("value.target", marked(learn, "bootstrap"))


@pytest.mark.parametrize("name", LOOPS)
def test_a_nan_has_its_line_row_and_field(watched, name):
    finding = watched(learn, LOOPS[name], "nan").findings[0]
    assert (finding.code, finding.where.line) == ("value.nan", marked(libraries, "nan"))
    found = finding.evidence["field"], finding.evidence["copies"], finding.evidence["columns"]
    assert found == (*PLACES.get(name, ("observation", [SPOILED_ROW])), [SPOILED_COLUMN])


def test_agents_that_take_turns_are_left_alone(watched):
    def play():
        env = parallel_to_aec(libraries.Regatta())
        env.reset()
        for _ in env.agent_iter(3):
            env.step(0)

    assert watched(play).findings == []
