"""A learner's thread gets its checks, whatever the other threads do meanwhile."""

import random
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch

from tests.watching.parts import blamed, fit, mlp


def act_and_learn(fault, learns_in_main):
    env, critic, rng = gym.make("CartPole-v1"), mlp(4, 2), random.Random(0)
    transitions, ready, ended = [], threading.Event(), threading.Event()

    def act():
        obs, _ = env.reset(seed=0)
        while not ended.is_set():
            with torch.no_grad():
                greedy = int(critic(torch.as_tensor(obs)).argmax())
            action = rng.randrange(2) if rng.random() < 0.5 else greedy
            after, reward, fell, timed_out, _ = env.step(action)
            transitions.append((obs, action, np.float32(reward), after, np.float32(fell)))
            obs = env.reset()[0] if fell or timed_out else after
            if len(transitions) > 200:
                ready.set()

    def loss_of(step):
        batch = zip(*random.Random(step).sample(transitions[:200], 32), strict=True)
        obs, actions, rewards, after, fell = (torch.as_tensor(np.array(part)) for part in batch)
        with torch.no_grad():
            later = critic(after).max(1).values
            targets = rewards + 0.99 * later * (1 if fault == "mask" else 1 - fell)  # mask
            if fault == "nan":
                targets = (targets - 99).log()  # nan
        values = critic(obs).gather(1, actions[:, None])
        return ((values if fault == "shape" else values[:, 0]) - targets).pow(2).mean()  # shape

    def learn():
        try:
            ready.wait()
            fit(loss_of, critic, steps=16, lr=1e-3)
        finally:
            ended.set()

    other = threading.Thread(target=act if learns_in_main else learn)
    other.start()
    (learn if learns_in_main else act)()
    other.join()


@pytest.mark.parametrize(
    ("fault", "code", "learns_in_main"),
    [
        ("", None, False),
        ("mask", "value.target", False),
        ("mask", "value.target", True),
        ("shape", "shape.broadcast", False),
        ("nan", "value.nan", False),
    ],
)
def test_a_learner_beside_an_actor_is_checked(watched, fault, code, learns_in_main):
    report = watched(act_and_learn, fault, learns_in_main)
    assert [found.code for found in report.findings] == [code] * bool(fault)
    assert all(f"# {fault}" in blamed(found) for found in report.findings)
    assert fault or "value.target" in report.checked


@pytest.mark.parametrize("broken", [False, True])
def test_several_learners_are_traced_in_turn(watched, broken):
    together = threading.Barrier(3)

    def learn(shape):
        critic = mlp(3, 1)

        def loss_of(step):
            together.wait()
            return (critic(torch.randn(8, 3)) - torch.randn(shape)).pow(2).mean()

        fit(loss_of, critic, steps=30)

    def script():
        shapes = (8, 1), (8, 1), 8 if broken else (8, 1)
        threads = [threading.Thread(target=learn, args=[shape]) for shape in shapes]
        for method in (threading.Thread.start, threading.Thread.join):
            list(map(method, threads))

    assert [found.code for found in watched(script).findings] == ["shape.broadcast"] * broken
