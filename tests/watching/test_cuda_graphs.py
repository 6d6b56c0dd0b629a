"""A CUDA graph hides no fault. Here a double replays it; tests/gpu runs the same tests on a GPU."""

import pytest
import torch
from torch import nn

from tests.watching import graph_double
from tests.watching.parts import blamed, fit, mlp
from tests.watching.test_compiled import (  # noqa: F401
    FAULTS,
    assert_passes,
    assert_unchanged,
    compiler,
    nothing_compiled,
    short_windows,
)
from tests.watching.zoo_compiled import ppo
from workbench.watching import deferred


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    graph_double.install(monkeypatch)


def captured(function, warm_up=1):
    """Runs the function eagerly at first, and from then on as a graph with static inputs."""
    graph, stream, calls, static, results = torch.cuda.CUDAGraph(), torch.cuda.Stream(), [], [], []

    def call(*inputs):
        calls.append(1)
        if len(calls) <= warm_up:
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                result = function(*inputs)
            torch.cuda.current_stream().wait_stream(stream)
            return result
        if not results:
            static.extend(tensor.clone() for tensor in inputs)
            with torch.cuda.graph(graph):
                results.append(function(*static))
        for buffer, tensor in zip(static, inputs, strict=True):
            buffer.copy_(tensor)
        graph.replay()
        return results[0]

    return call


ALL = dict.fromkeys(("policy", "gae", "update"), captured)
STYLES = {"eager": ALL, "compiled": ALL | {"loss": compiler()}}


@pytest.mark.parametrize("style", STYLES)
def test_a_healthy_run_is_understood_and_unchanged(watched, style):
    report = assert_unchanged(watched, lambda: ppo(STYLES[style], kind=torch.optim.SGD))
    assert_passes(report)
    assert (report.data["steps"], report.data["backward_passes"]) == (18, 18)
    found = report.data["learning"]["advantages"]
    assert (found["gamma"], found["gae_lambda"]) == pytest.approx((0.9, 0.8), abs=0.01)
    assert {"policy.direction", "ppo.ratio"} <= set(report.checked)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_a_graph_gets_its_line(watched, fault):
    finding = watched(ppo, ALL, fault, 5, torch.optim.SGD).findings[0]
    assert finding.code.startswith(FAULTS[fault])
    assert blamed(finding).endswith(f"# {fault}\n")


def test_a_default_device_hides_no_fault_in_a_graph(watched):
    with torch.device("cpu"):
        test_a_fault_in_a_graph_gets_its_line(watched, "ratio")


def regress(stage, at, weights, steps=40, clears_inside=True):
    critic = mlp(3, 1)
    optimiser = torch.optim.SGD(critic.parameters(), 0.01, momentum=0.5)

    @captured
    def update(obs, floor):
        if clears_inside:
            optimiser.zero_grad()
        if stage == "forward":
            loss = (critic(obs).abs() + floor).sqrt().mean()  # forward
        else:
            loss = (critic(obs).pow(2) * (floor > 0)).sqrt().mean()  # backward
        loss.backward()
        optimiser.step()

    for step in range(steps):
        weights[:] = critic[0].weight, critic[0].weight.detach().clone()
        if not clears_inside:
            optimiser.zero_grad(set_to_none=False)
        update(torch.randn(8, 3), torch.tensor(-9.0 if step == at else 1.0))


@pytest.mark.parametrize("at", [2, 30])
@pytest.mark.parametrize("stage", ["forward", "backward"])
@pytest.mark.usefixtures("short_windows")
def test_a_nan_gets_its_line_and_its_replay_is_taken_back(watched, stage, at):
    weights = []
    report = watched(regress, stage, at, weights)
    (finding,) = report.findings
    assert (finding.code, finding.evidence["stage"], finding.where.step) == ("value.nan", stage, at)
    assert blamed(finding).endswith(f"# {stage}\n")
    assert report.data["state"] == "stopped"
    assert torch.equal(*weights)


@pytest.mark.usefixtures("short_windows")
def test_between_windows_a_replay_has_one_wait(watched, monkeypatch):
    waits, to_host = [], deferred._to_host
    monkeypatch.setattr(deferred, "on_gpu", torch.is_tensor)
    monkeypatch.setattr(
        deferred, "_to_host", lambda tensors: waits.append(len(tensors)) or to_host(tensors)
    )
    report = watched(regress, "forward", None, [], 100, False)
    assert_passes(report)
    assert [count for count in waits if count][-30:] == [2] * 30  # its loss and its weights
    assert (report.data["steps"], report.data["traced_backward_passes"] < 20) == (100, True)


class Loss(nn.Module):
    def __init__(self, is_broken):
        super().__init__()
        self.critic, self.is_broken = mlp(3, 1), is_broken

    def forward(self, obs, floor):
        value = (self.critic(obs).abs() + floor).sqrt()  # nan
        return ((value if self.is_broken else value[:, 0]) - obs[:, 0]).pow(2).mean()  # broadcast


def with_graphed_callable(fault):
    sample = torch.randn(8, 3), torch.tensor(1.0)
    loss = torch.cuda.make_graphed_callables(Loss(fault == "broadcast"), sample)
    floors = [-9.0 if fault == "nan" and step == 30 else 1.0 for step in range(32)]
    fit(lambda step: loss(torch.randn(8, 3), torch.tensor(floors[step])), loss, steps=32)
    return list(loss.parameters())


@pytest.mark.usefixtures("short_windows")
def test_a_graphed_callable_is_looked_into(watched):
    assert_passes(assert_unchanged(watched, lambda: with_graphed_callable("")))
    for fault, code in (("broadcast", "shape.broadcast"), ("nan", "value.nan")):
        (finding,) = watched(with_graphed_callable, fault).findings
        assert (finding.code, blamed(finding).endswith(f"# {fault}\n")) == (code, True)


def test_a_graph_that_was_captured_unseen_is_no_pass(watched):
    critic, doubled = mlp(3, 1), captured(lambda obs: 2 * obs, warm_up=0)
    doubled(torch.randn(8, 3))
    report = watched(lambda: fit(lambda _: critic(doubled(torch.randn(8, 3))).mean(), critic))
    assert report.verdict == "inconclusive"
    assert "before the watch began" in report.not_checked["watch.cuda-graph"]
    assert "shape.broadcast" not in report.checked
