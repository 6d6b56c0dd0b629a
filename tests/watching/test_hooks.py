"""The hooks, among the less usual things that torch and Gymnasium let a script do."""

import math
import sys
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.distributions import Normal
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import workbench
from tests.watching.parts import blamed, fit, mlp
from workbench.watching import session
from workbench.watching.backends.torch import tracing
from workbench.watching.instances import instances_of
from workbench.watching.rules.ratio.rule import uses_tf32


def in_a_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def test_each_new_thread_is_traced_and_leaves_no_mode_behind(watched):
    def train(shape):
        critic = mlp(3, 1)
        fit(lambda _: (critic(torch.randn(8, 3)) - torch.randn(shape)).pow(2).mean(), critic)

    report = watched(lambda: [in_a_thread(lambda s=s: train(s)) for s in ((8, 1), (8, 1), 8)])
    assert [finding.code for finding in report.findings] == ["shape.broadcast"]
    assert not is_in_torch_dispatch_mode()


def test_the_compiler_sees_the_same_graphs_watched_or_not(watched):
    def graphs():
        torch.compiler.reset()
        policy, seen = mlp(3, 2), []

        @torch.compile(backend=lambda graph, inputs: seen.append(graph.code) or graph)
        def update(obs, given):
            action = Normal(policy(obs), 1.0).rsample() + given.sample()
            action.pow(2).mean().backward()

        for _ in range(3):
            update(torch.randn(8, 3), Normal(0.0, 1.0))
        found.append(seen)

    found = []
    graphs()
    assert watched(graphs).findings == []
    assert found[0] == found[1] != []


def test_weights_that_replace_others_in_an_optimiser_are_followed(watched):
    def train():
        optimiser = torch.optim.SGD((critic := mlp(3, 1)).parameters())
        for step in range(6):
            if step == 2:
                optimiser.param_groups[0]["params"] = list((critic := mlp(3, 1)).parameters())
            (critic(torch.randn(8, 3)).abs() * (step != 4)).sqrt().mean().backward()  # blame
            optimiser.step()

    (finding,) = watched(train).findings
    assert (finding.evidence["stage"], "# blame" in blamed(finding)) == ("backward", True)


@pytest.mark.parametrize(
    ("spoiled", "by_scaler", "severity"),
    [
        ([2, 7], False, "warning"),
        ([2, 7], True, "warning"),
        ([11], False, "error"),
        (range(3, 12), False, "error"),
    ],
)
def test_a_skipped_loss_is_a_warning_if_training_recovers(watched, spoiled, by_scaler, severity):
    def train():
        critic, scaler = mlp(3, 1), torch.amp.GradScaler("cpu", enabled=by_scaler)
        optimiser = torch.optim.Adam(critic.parameters())
        for step in range(12):
            optimiser.zero_grad()
            weight = torch.tensor(-1.0 if step in spoiled else 2.0).log()  # blame
            scaler.scale(weight * critic(torch.randn(8, 3)).pow(2).mean()).backward()
            if by_scaler or torch.nn.utils.clip_grad_norm_(critic.parameters(), 1).isfinite():
                scaler.step(optimiser)
                scaler.update()

    (finding,) = watched(train).findings
    assert (finding.code, finding.severity) == ("value.nan", severity)
    assert "# blame" in blamed(finding)


def test_an_infinite_loss_that_is_stepped_on_stays_an_error(watched):
    critic = mlp(3, 1)

    def loss(step):
        return critic(torch.randn(8, 3)).mean() + torch.tensor(float(step != 2)).log()

    assert watched(lambda: fit(loss, critic)).verdict == "fail"


def returns_of(report):
    series = report.data["series"]["episode_return@env"]
    return series["count"], series["last"]


def test_an_episode_that_a_wrapper_ends_has_its_return():
    with workbench.watch() as report:
        env = gym.make("MountainCar-v0", max_episode_steps=7)
        env.reset(seed=0)
        for _ in range(24):
            if env.step(0)[3]:
                env.reset()
    assert returns_of(report) == (3, -7)


class Staggered(gym.vector.VectorEnv):
    """Its copies end after 2 and 5 steps."""

    num_envs = 2

    def __init__(self, resets_itself):
        self.clock, self.resets_itself = np.zeros(2), resets_itself

    def reset(self, *, seed=None, options=None):
        self.clock[options.pop("reset_mask") if options else ...] = 0
        return self.clock.copy(), {}

    def step(self, actions):
        self.clock += 1
        ended = self.clock == (2, 5)
        if self.resets_itself:
            self.reset(options={"reset_mask": ended})
        return self.clock.copy(), np.ones(2), ended, np.zeros(2, bool), {}


@pytest.mark.parametrize("resets_itself", [False, True])
def test_resetting_some_copies_keeps_the_returns_of_the_others(resets_itself):
    with workbench.watch() as report:
        env = Staggered(resets_itself)
        env.reset()
        for _ in range(5):
            ended = env.step(np.zeros(2, int))[2]
            if not resets_itself:
                env.reset(options={"reset_mask": ended})
    assert returns_of(report) == (3, 5)


def test_no_value_is_read_while_a_cuda_graph_is_captured(monkeypatch):
    with workbench.watch() as report:
        env = gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda _: math.nan)
        env.reset(seed=0)
        monkeypatch.setattr(tracing, "capturing", lambda: True)
        env.step(0)
        assert session.current.context.clock.env_steps == 0
    assert report.findings == []


def test_tf32_is_known_from_the_backend_that_the_network_uses():
    assert (uses_tf32({"addmm"}), uses_tf32({"addmm", "convolution"})) == (False, True)
    matmul, is_new = torch.backends.cuda.matmul, hasattr(torch.backends.cudnn, "conv")
    switch, on = ("fp32_precision", "tf32") if is_new else ("allow_tf32", True)
    before = getattr(matmul, switch)
    setattr(matmul, switch, on)
    try:
        assert uses_tf32({"addmm"})
    finally:
        setattr(matmul, switch, before)


def test_the_documented_exceptions_to_bit_identity_stay_within_rounding(watched):
    """docs/watch.md names them. Their neighbours, in ordinary autograd and training, are exact."""

    def compute():
        torch.manual_seed(0)
        x = torch.rand(64, 33) + 0.5
        layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
        tokens, leaf = torch.randn(4, 9, 16), x.clone().requires_grad_()

        def products(x):
            return x.prod(1).sum() + x.cumprod(1).sum()

        products(leaf).backward()
        exact = [leaf.grad, layer(tokens).detach()]
        with torch.no_grad():
            evaluated = layer.eval()(tokens)
        results.append((exact, [torch.func.grad(products)(x), evaluated]))

    results = []
    compute()
    assert watched(compute, trace=True).data["traced_operations"] > 0
    (exact, close), (watched_exact, watched_close) = results
    assert all(map(torch.equal, exact, watched_exact))
    torch.testing.assert_close(watched_close, close, rtol=1e-5, atol=1e-6)


def test_a_search_of_all_objects_lets_another_thread_finish_its_tuple():
    done, errors, interval = threading.Event(), [], sys.getswitchinterval()

    def build():
        while not done.is_set():
            try:
                tuple(number for number in range(500))
            except SystemError as error:
                errors.append(error)

    thread = threading.Thread(target=build)
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        assert all(thread in instances_of({threading.Thread}) for _ in range(100))
    finally:
        done.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert errors == []
