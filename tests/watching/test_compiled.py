"""torch.compile hides no fault, and compiled code runs under watch just as it does unwatched."""

import copy
import gc
import logging
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import workbench
from tests.watching.parts import blamed, fit, mlp, serious
from tests.watching.zoo_compiled import ppo
from workbench.watching.backends.torch import private, schedule
from workbench.watching.learning import reader

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def nothing_compiled(monkeypatch):
    # Otherwise pytest listens to this log, and torch then spends a third of its time on it.
    monkeypatch.setattr(log := logging.getLogger("torch.__trace"), "handlers", [])
    monkeypatch.setattr(log, "addHandler", lambda handler: None)
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", False)  # as it does
    torch.compiler.reset()


@pytest.fixture
def short_windows(monkeypatch):
    """Only the first few updates are traced."""
    monkeypatch.setattr(schedule, "OPENING_OPS", 50)
    monkeypatch.setattr(schedule, "OPENING_UPDATES", 2)
    monkeypatch.setattr(reader, "OPENING_READINGS", 2)


def compiler(backend="eager", **options):
    return lambda code: torch.compile(code, backend=backend, **options)


def in_place(module):
    module.compile(backend="eager")
    return module


def other_draws(graph, inputs):
    """A back end that, like Inductor, only seeds a generator of its own from torch's."""

    def run(*args):
        seed = int(torch.randint(2**31, ()))
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            return graph(*args)

    return run if "rand" in graph.code else graph


def count_graphs():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def assert_unchanged(watched, script):
    """Runs it unwatched and watched. It returns tensors, which must be the same to the last bit."""
    found = []

    def run():
        torch.compiler.reset()
        before = count_graphs()
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always", UserWarning)
            tensors = script()
        texts = [str(each.message) for each in said if "hook" in str(each.message)]
        found.append((tensors, count_graphs() - before, texts))

    torch.manual_seed(0)
    run()
    report = watched(run)
    (plain, *plain_rest), (seen, *seen_rest) = found
    assert seen_rest == plain_rest
    assert all(torch.equal(one, other) for one, other in zip(plain, seen, strict=True))
    return report


def assert_passes(report):
    assert (serious(report), report.reason, report.verdict) == ([], "", "pass")
    assert "shape.broadcast" in report.checked
    assert not {"watch.compiled", "watch.cuda-graph"} & report.not_checked.keys()


LEAN = {"policy": compiler(other_draws), "gae": compiler(fullgraph=True), "update": compiler()}
STYLES = {
    "policy, advantages and update": LEAN,
    "loss and step": {"loss": compiler("aot_eager", fullgraph=True), "step": compiler()},
    "module": {"agent": compiler("aot_eager", dynamic=True)},
    "module in place": {"agent": in_place},
}


@pytest.mark.parametrize("style", STYLES)
def test_a_healthy_run_is_understood_and_unchanged(watched, style):
    report = assert_unchanged(watched, lambda: ppo(STYLES[style]))
    assert_passes(report)
    assert (report.data["steps"], report.data["backward_passes"]) == (18, 18)
    learning = report.data["learning"]
    assert learning["rows"]["matched"] == learning["rows"]["rows"]
    found = learning["advantages"]
    assert (found["gamma"], found["gae_lambda"]) == pytest.approx((0.9, 0.8), abs=0.01)
    assert {"policy.direction", "ppo.ratio"} <= set(report.checked)


FAULTS = {
    "broadcast": "shape.broadcast",
    "sign": "policy.direction",
    "ratio": "policy.direction",
    "mask": "rollout.",
    "zero_grad": "optimizer.",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_compiled_code_gets_its_line(watched, fault):
    finding = watched(ppo, LEAN, fault, 5).findings[0]
    assert finding.code.startswith(FAULTS[fault])
    assert blamed(finding).endswith(f"# {fault}\n")


def regress(backend, stage, at, kept):
    critic = mlp(3, 1)
    kept.append(critic)

    @torch.compile(backend=backend)
    def loss(obs, floor):
        value = critic(obs)
        if stage == "forward":
            return (value.abs() + floor).sqrt().mean()  # forward
        return (value.pow(2) * (floor > 0)).sqrt().mean()  # backward

    fit(
        lambda step: loss(torch.randn(8, 3), torch.tensor(-9.0 if step == at else 1.0)),
        critic,
        steps=40,
    )


@pytest.mark.parametrize("at", [1, 30])
@pytest.mark.parametrize("stage", ["forward", "backward"])
def test_a_nan_gets_its_line_early_or_late(watched, short_windows, stage, at):
    kept = []
    report = watched(regress, "aot_eager", stage, at, kept)
    (finding,) = report.findings
    assert (finding.code, finding.evidence["stage"], finding.where.step) == ("value.nan", stage, at)
    assert blamed(finding).endswith(f"# {stage}\n")
    assert report.data["traced_backward_passes"] < 20
    assert all(weight.isfinite().all() for weight in kept[0].parameters())


def test_a_late_nan_is_not_blamed_on_a_mask_or_a_logged_number(watched, short_windows):
    actor = mlp(3, 2)

    @torch.compile(backend="eager")
    def scores(obs):
        odds = actor(obs).softmax(1).detach() * torch.tensor([0.0, 1.0])
        return actor(obs), odds.log(), odds[:, 0].sum() / odds[:, 0].sum()

    def loss(step):
        return scores(torch.randn(8, 3))[0].mean() * torch.tensor(29.0 - step).sqrt()

    (finding,) = watched(lambda: fit(loss, actor, steps=32)).findings
    assert (finding.code, finding.evidence["located"]) == ("value.nan", False)


def test_a_failure_in_compiled_code_is_followed_to_its_nan(watched, short_windows):
    actor = mlp(3, 2)

    @torch.compile(backend="aot_eager")
    def choose(obs, scale):
        logits = actor(obs) * scale.sqrt()  # blame
        return torch.multinomial(logits.softmax(1), 1)

    def script():
        choose(torch.randn(8, 3), torch.tensor(1.0))
        fit(lambda _: actor(torch.randn(8, 3)).pow(2).mean(), actor, steps=30)
        choose(torch.randn(8, 3), torch.tensor(-1.0))

    (finding,) = watched(script).findings
    assert (finding.code, "# blame" in blamed(finding)) == ("value.nan", True)


def test_shapes_that_the_compiler_refuses_get_their_line():
    critic = nn.Linear(3, 2)

    @torch.compile(backend="eager")
    def loss(obs):
        return (critic(obs) - obs).pow(2).mean()  # blame

    with pytest.raises(RuntimeError), workbench.watch() as report:
        loss(torch.randn(8, 3))
    (finding,) = report.findings
    assert (finding.code, "# blame" in blamed(finding)) == ("shape.mismatch", True)


class Descent(torch.optim.Optimizer):
    """Unlike torch's own, its step does not break the graph."""

    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.sub_(weight.grad * self.param_groups[0]["lr"])


@pytest.mark.parametrize("kind", [torch.optim.SGD, Descent])
def test_a_compiled_step_that_spoils_the_weights_is_taken_back(watched, kind):
    critic, before = nn.Linear(3, 1), []
    optimiser = kind(critic.parameters(), lr=0.1)
    step = torch.compile(lambda: optimiser.step(), backend="aot_eager")

    def script():
        for i in range(9):
            before.append(critic.weight.detach().clone())
            optimiser.zero_grad()
            (critic(torch.randn(8, 3)).mean() * torch.tensor(4.0 - i).sqrt()).backward()  # blame
            step()

    report = watched(script)
    (finding,) = report.findings
    assert (finding.code, "# blame" in blamed(finding)) == ("value.nan", True)
    assert (report.data["state"], report.data["steps"]) == ("stopped", 5)
    assert torch.equal(critic.weight, before[-1])


def test_compiled_clipping_that_comes_after_the_step_is_named(watched):
    critic = nn.Linear(3, 1)
    optimiser = torch.optim.SGD(critic.parameters())

    @torch.compile(backend="eager")
    def update(obs):
        optimiser.zero_grad()
        critic(obs).pow(2).mean().backward()
        optimiser.step()
        nn.utils.clip_grad_norm_(critic.parameters(), 0.1)  # blame

    (finding,) = watched(lambda: [update(torch.randn(8, 3)) for _ in range(9)]).findings
    assert (finding.code, "# blame" in blamed(finding)) == ("optimizer.loop", True)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        return 2 * value

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def test_what_compiled_code_changes_is_changed_once(watched, capsys):
    def script():
        critic = mlp(3, 1, nn.BatchNorm1d(16), nn.Dropout(0.1))
        target, seen, noted = copy.deepcopy(critic).eval(), torch.zeros(3), []

        @torch.compile(backend="aot_eager")
        def loss(obs):
            seen.add_(obs.sum(0))
            for follower, weight in zip(target.parameters(), critic.parameters(), strict=True):
                follower.data.lerp_(weight.data, 0.1)
            target[0].bias.data = 0.5 * target[0].bias.data
            hidden = checkpoint(critic[:2], obs, use_reentrant=False)
            value = Doubled.apply(critic[2:](hidden))[:, 0]
            print("a graph break")
            noted.append(1)
            return (value.mul_(0.5) - obs[:, 0]).pow(2).mean()

        def mixed(_):
            with torch.autocast("cpu"):
                return loss(obs := torch.randn(8, 3)) + critic(obs).float().mean() / 9

        fit(mixed, critic, steps=4)
        states = [*critic.state_dict().values(), *target.state_dict().values()]
        return [*states, seen, torch.tensor(len(noted)), torch.get_rng_state()]

    assert_passes(assert_unchanged(watched, script))
    assert capsys.readouterr().out.count("a graph break") == 8


def test_inductors_own_rounding_and_draws_are_kept(watched):
    def script():
        critic = nn.Linear(3, 1)

        @torch.compile(mode="reduce-overhead")
        def loss(obs):
            return (critic(obs + torch.randn_like(obs)) - obs[:, 0]).pow(2).mean()  # blame

        fit(lambda _: loss(torch.randn(8, 3)), critic, steps=4)
        return [*critic.parameters(), torch.get_rng_state()]

    (finding,) = assert_unchanged(watched, script).findings
    assert (finding.code, "# blame" in blamed(finding)) == ("shape.broadcast", True)


def test_code_that_was_compiled_earlier_is_seen_without_compiling_again(watched):
    critic = nn.Linear(3, 1)

    @torch.compile(backend="aot_eager")
    def loss(obs):
        return (critic(obs) - obs[:, 0]).pow(2).mean()  # blame

    loss(torch.randn(8, 3)).backward()
    before = count_graphs()
    for _ in range(2):
        (finding,) = watched(lambda: fit(lambda _: loss(torch.randn(8, 3)), critic)).findings
        assert (finding.code, "# blame" in blamed(finding)) == ("shape.broadcast", True)
    assert count_graphs() == before


def test_a_graph_that_cannot_be_repeated_is_no_pass(watched):
    critic, calls = nn.Linear(3, 1), []

    @torch.library.custom_op("compiled::simulate", mutates_args=())
    def simulate(state: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return state + 1

    simulate.register_fake(torch.empty_like)
    loss = torch.compile(lambda obs: critic(simulate(obs)).pow(2).mean(), backend="aot_eager")
    report = watched(lambda: fit(lambda _: loss(torch.randn(8, 3)), critic, steps=3))
    assert (report.verdict, len(calls)) == ("inconclusive", 3)
    assert "compiled.simulate" in report.reason == report.not_checked["watch.compiled"]
    assert not [code for code in report.checked if code.startswith("shape.")]


def test_a_loss_that_the_compiler_gives_up_on_is_no_pass(watched):
    """A graph break in a loop makes it run the whole function eagerly."""
    critic = nn.Linear(3, 1)
    optimiser = torch.optim.SGD(critic.parameters())

    @torch.compile(backend="eager")
    def epochs(obs):
        for _ in range(3):
            optimiser.zero_grad()
            (critic(obs) - obs[:, 0]).pow(2).mean().backward()  # blame
            optimiser.step()

    report = watched(epochs, torch.randn(8, 3))
    if private.COMPILES_UNDER_MODES:
        assert "# blame" in blamed(report.findings[0])
    else:
        assert (report.verdict, "outside its graphs" in report.reason) == ("inconclusive", True)


def test_windows_may_open_and_close_inside_a_compiled_update(watched, short_windows, monkeypatch):
    monkeypatch.setattr(schedule, "GAP_UPDATES", 16)

    def script():
        critic = nn.Linear(3, 1)
        optimiser = torch.optim.SGD(critic.parameters())

        @torch.compile(backend="eager")
        def update(obs):
            optimiser.zero_grad()
            critic(obs).pow(2).mean().backward()
            optimiser.step()

        for _ in range(160):
            update(torch.randn(8, 3))
        return list(critic.parameters())

    report = assert_unchanged(watched, script)
    assert_passes(report)
    assert 16 < report.data["traced_backward_passes"] < 80


def test_no_argument_is_kept_beyond_its_step(watched, short_windows):
    critic = nn.Linear(3, 1)
    model = torch.compile(critic, backend="eager")

    def script():
        given = []

        def loss(_):
            given.append(weakref.ref(obs := torch.randn(8, 3)))
            return model(obs).pow(2).mean()

        fit(loss, critic, steps=20)
        gc.collect()
        assert [reference() for reference in given] == [None] * 20

    assert_passes(watched(script))
