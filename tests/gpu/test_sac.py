"""The wall model and SAC, on the GPU against the CPU."""

from itertools import pairwise

import numpy as np
import pytest
import torch

import workbench
from workbench.learn.job import TrainingJob
from workbench.learn.sac.settings import WallSettings

pytestmark = pytest.mark.gpu


def test_the_wall_model_agrees_bit_for_bit_and_reports_a_nan_late():
    cpu, gpu = (workbench.make_env("wall", 300, 5, d, max_episode_steps=3) for d in ("cpu", "cuda"))
    assert torch.equal(cpu.reset()[0], gpu.reset()[0].cpu())
    for actions in 0.8 + 0.4 * torch.rand(5, 300, 1, generator=torch.Generator().manual_seed(0)):
        for ours, theirs in zip(cpu.step(actions)[:4], gpu.step(actions)[:4], strict=True):
            assert torch.equal(ours, theirs.cpu())
    actions[17] = torch.nan
    gpu.step(actions)
    with pytest.raises(workbench.WorkbenchError, match="Environment 17"):
        gpu.check()


def test_sac_takes_the_same_first_steps_and_moves_between_devices(tmp_path):
    states = np.random.default_rng(0).normal(size=(5, 300, 3))
    agents, losses = {}, {}
    for device in ("cpu", "cuda"):
        agent = agents[device] = workbench.SAC(3, 2, -2, 1, seed=0, device=device, nstep=2)
        agent.warm_up(states[0], states[0, :, 0])
        for now, then in pairwise(states):
            actions = agent.explore(now)
            agent.store(now, actions, then, -abs(actions[:, 0]), now[:, 0] > 1)
            losses[device] = agent.train()
    assert losses["cuda"] == pytest.approx(losses["cpu"], rel=0.01, abs=0.01)
    for saved, device in (("cuda", "cpu"), ("cpu", "cuda")):
        agents[saved].save(tmp_path / "agent.pt")
        loaded = workbench.SAC.load(tmp_path / "agent.pt", device=device)
        assert loaded.train() == pytest.approx(agents[saved].train(), rel=0.01, abs=0.01)
    agents["cuda"].export(tmp_path / "policy.pt")
    given = torch.tensor(states[0], dtype=torch.float32)
    exported = torch.jit.load(tmp_path / "policy.pt")(given)
    torch.testing.assert_close(exported, agents["cuda"].predict(given), atol=1e-3, rtol=0)


@pytest.mark.parametrize("pitfall", ["none", "broadcast"])
def test_wall_sac(double, pitfall):
    """The double is slow, so there it only starts."""
    whole = not double and pitfall == "none"
    short = {"num_envs": 300, "warm_up_steps": 1, "total_steps": 900, "eval_episodes": 10}
    values = {"device": "cuda", "pitfall": pitfall} | ({} if whole else short)
    job = TrainingJob(WallSettings.from_values(values))
    while not job.finished:
        job.advance()
    job.close()
    report = job.snapshot().report
    expected = ["shape.broadcast"] * (pitfall != "none") + ["train.unsolved"] * (not whole)
    assert (report.device, [finding.code for finding in report.findings]) == ("cuda", expected)
