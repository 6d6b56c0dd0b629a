"""Catch, and learning from its logs, on the GPU against the CPU."""

import numpy as np
import pytest
import torch

import workbench
from workbench.envs.catch import optimal_actions
from workbench.learn.offline.dqn import DQN
from workbench.learn.offline.settings import CatchSettings

pytestmark = pytest.mark.gpu


def test_catch_records_the_same_dataset():
    cpu, gpu = (
        workbench.record_dataset(
            workbench.make_env("catch", 300, 0, device, noise=0.3),
            optimal_actions,
            episodes=700,
            epsilon=0.5,
        )
        for device in ("cpu", "cuda")
    )
    for name in ("observations", "actions", "rewards", "next_observations", "terminated"):
        assert np.array_equal(getattr(cpu, name), getattr(gpu, name)), name


def test_dqn_follows_the_cpu_and_learns(double):
    if double:
        pytest.skip("needs torch's own CUDA side")
    cpu, gpu = (DQN(CatchSettings.from_values({"device": device})) for device in ("cpu", "cuda"))
    torch.testing.assert_close(gpu.update().cpu(), cpu.update(), rtol=1e-2, atol=1e-4)
    while gpu.step < gpu.settings.total_steps:
        gpu.iterate()
    assert gpu.evaluate() >= 0.95
    assert gpu.results()["estimates"]["weighted_dr"]["value"] == pytest.approx(0.99**8, abs=0.1)

    logs = workbench.record_dataset("cartpole", episodes=200)
    report = workbench.evaluate_offline(
        lambda obs: torch.full((len(obs), 2), 0.5),
        logs,
        estimate_behaviour=True,
        env="cartpole",
        updates=300,
        device="cuda",
    )
    true = report.data["true"]["episode"]["value"]
    assert report.data["estimates"]["weighted_dr"]["value"] == pytest.approx(true, rel=0.15)
