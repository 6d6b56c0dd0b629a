"""Watching does no harm: it stops only a lost run, ends it whole, and holds little memory."""

import concurrent.futures
import contextlib
import copy
import gc
import math
import queue
import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim.optimizer import register_optimizer_step_post_hook

import workbench
from tests import forked
from tests.watching.parts import blamed, fit, mlp, serious
from workbench.watching import stopping
from workbench.watching.backends.torch import backward, compiler, optimisers, tape, tracer


def weights_of(optimiser):
    return [weight for group in optimiser.param_groups for weight in group["params"]]


def train(make, bad=(5,), steps=12, closure=False, width=3):
    """At the `bad` steps the loss is finite and a gradient is NaN."""
    critic = nn.Linear(width, 1)
    optimiser = make(critic.parameters())
    for step in range(steps):

        def compute(step=step):
            optimiser.zero_grad()
            loss = critic(torch.randn(8, width)).pow(2).mean()
            loss = loss + (0 * critic.weight.sum() + (step not in bad)).sqrt()  # blame
            loss.backward()
            return loss

        optimiser.step(compute) if closure else (compute(), optimiser.step())
    return critic


class Skipping(torch.optim.Adam):
    def step(self, closure=None):
        if closure:
            closure()
        if all(weight.grad.isfinite().all() for weight in weights_of(self)):
            super().step()
        self.zero_grad()


class Mending(torch.optim.SGD):
    def step(self):
        super().step()
        for weight in weights_of(self):
            weight.data.nan_to_num_(0)


class RollingBack(torch.optim.Optimizer):
    def __init__(self, weights):
        self.inner = torch.optim.SGD(weights)
        super().__init__(self.inner.param_groups, {})

    def step(self):
        before = [weight.detach().clone() for weight in weights_of(self)]
        self.inner.step()
        for weight, old in zip(weights_of(self), before, strict=True):
            weight.data.copy_(weight.where(weight.isfinite(), old))


def cleaning(weights):
    def clean(optimiser, args, kwargs):
        for weight in weights_of(optimiser):
            weight.grad = weight.grad.nan_to_num(0, 0, 0)

    optimiser = torch.optim.RMSprop(weights)
    optimiser.register_step_pre_hook(clean)
    return optimiser


def mended_by_a_global_hook():
    def mend(optimiser, args, kwargs):
        for weight in weights_of(optimiser):
            weight.data.nan_to_num_(0)

    with register_optimizer_step_post_hook(mend):
        return train(torch.optim.SGD)


def pruned(in_a_hook, size=4):
    policy = nn.ParameterList([torch.zeros(size)])
    optimiser = torch.optim.AdamW(policy.parameters(), 0.1)

    def prune(*_):
        if step in (3, 6):
            policy[0].data[step // 3] = -math.inf

    if in_a_hook:
        optimiser.register_step_post_hook(prune)
    for step in range(10):  # noqa: B007
        in_a_hook or prune()
        optimiser.zero_grad()
        (-policy[0].log_softmax(0)[0]).backward()
        optimiser.step()
    return policy


RECOVERING = {
    "a subclass skips": lambda: train(Skipping),
    "it skips its closure's": lambda: train(Skipping, closure=True),
    "it skips for long, then learns": lambda: train(Skipping, range(20), 30),
    "a subclass mends": lambda: train(Mending),
    "a wrapper rolls back": lambda: train(RollingBack),
    "a hook cleans": lambda: train(cleaning),
    "a hook cleans large weights": lambda: train(cleaning, width=20_000),
    "a global hook mends": mended_by_a_global_hook,
    "pruned between steps": lambda: pruned(False),
    "large and pruned": lambda: pruned(False, 20_000),
    "pruned in a hook": lambda: pruned(True),
}


@pytest.mark.parametrize("name", RECOVERING)
def test_a_run_that_recovers_passes_with_the_same_weights(watched, name):
    torch.optim.Adam([torch.ones(1)]), torch.optim.SGD([torch.ones(1)])  # Parents get hooks too.
    torch.manual_seed(0)
    plain, trained = RECOVERING[name](), []
    report = watched(lambda: trained.append(RECOVERING[name]()))
    assert (serious(report), report.verdict) == ([], "pass")
    torch.testing.assert_close(trained[0].state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "width", "limit", "closure"),
    [
        (torch.optim.Adam, 3, None, False),
        (torch.optim.Adam, 20_000, None, False),
        (torch.optim.Adam, 20_000, 1000, False),
        (torch.optim.SGD, 3, None, True),
    ],
)
def test_a_step_that_spoils_is_taken_back_whole(watched, monkeypatch, kind, width, limit, closure):
    monkeypatch.setattr(optimisers, "MAX_BACKUP_BYTES", limit or optimisers.MAX_BACKUP_BYTES)
    made = []

    def make(weights):
        made.append(kind(weights))
        return made[-1]

    torch.manual_seed(0)
    train(make, steps=5, width=width)
    report = watched(lambda: train(make, closure=closure, width=width))
    (finding,) = report.findings
    assert (report.data["state"], "# blame" in blamed(finding)) == ("stopped", True)
    want, got = ([weights_of(each), each.state_dict()["state"]] for each in made)
    torch.testing.assert_close(got, want, rtol=0, atol=0)


class Signs(torch.optim.Optimizer):
    """The sign of NaN is 0, so its weights freeze for good and stay finite."""

    def __init__(self, weights):
        super().__init__(weights, {})

    def step(self):
        for weight in weights_of(self):
            mean = self.state[weight].setdefault("mean", torch.zeros_like(weight))
            weight.data -= 0.01 * mean.lerp_(weight.grad, 0.1).sign()


@pytest.mark.parametrize(
    ("script", "says"),
    [
        (lambda: train(Signs), "the optimiser's state (mean)"),
        (lambda: train(Skipping, range(4, 30), 30), "last 26 steps, which were all skipped"),
    ],
)
def test_finite_weights_that_no_longer_learn_fail_without_a_stop(watched, script, says):
    report = watched(script)
    (finding,) = report.findings
    assert (report.verdict, report.data["state"]) == ("fail", "finished")
    assert says in finding.message
    assert "# blame" in blamed(finding)


def test_decay_of_a_masked_weight_is_named(watched):
    policy = nn.ParameterList([torch.tensor([0, 0, -math.inf])])
    optimiser = torch.optim.SGD(policy.parameters(), weight_decay=0.1)
    report = watched(lambda: (policy[0].log_softmax(0)[0].backward(), optimiser.step()))
    assert "held an infinity" in report.findings[0].message
    assert policy[0].tolist() == [0, 0, -math.inf]


def test_a_step_after_one_that_raised_is_still_checked(watched):
    class Flaky(torch.optim.SGD):
        calls = 0

        def step(self):
            self.calls += 1
            if self.calls == 1:
                raise OSError
            super().step()

    def make(weights):
        optimiser = Flaky(weights)
        with contextlib.suppress(OSError):
            optimiser.step()
        return optimiser

    assert watched(lambda: train(make)).data["state"] == "stopped"


class Normalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp(3, 1, nn.BatchNorm1d(16), nn.utils.spectral_norm(nn.Linear(16, 16)))
        self.register_buffer("mask", torch.tensor([0, -math.inf]))
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, obs):
        self.mean = self.mean.lerp(obs.mean(0), 0.1)
        return self.body(obs)

    def get_extra_state(self):
        return {"version": 2}

    def set_extra_state(self, state):
        assert state == {"version": 2}


@pytest.mark.parametrize(("at", "keep_going"), [(4, False), (4, True), (0, False)])
def test_the_saved_weights_load_with_their_buffers(watched, at, keep_going):
    last = []

    def script():
        model = Normalised()
        wrapper = nn.Sequential(model)

        def loss(step):
            if step == at:
                last.append(copy.deepcopy(model.state_dict()))
            return wrapper(torch.randn(8, 3) * (math.nan if step == at else 1)).pow(2).mean()

        fit(loss, model, steps=7)

    report = watched(script, keep_going=keep_going)
    loaded = Normalised()
    loaded.load_state_dict(torch.load(report.data["recorder"]["weights"])["model"])
    for name, value in loaded.state_dict().items():
        if torch.is_tensor(value) and not name.endswith(("tracked", "_u", "_v")):
            assert torch.equal(value, last[0][name]), name
    assert ("fresh statistics" in report.findings[0].message) == (at == 0)


def test_the_weights_are_those_of_the_stop_and_not_of_an_earlier_skip(watched):
    critic = mlp(3, 1)

    def script():
        optimiser = torch.optim.SGD(critic.parameters())
        for step in range(9):
            optimiser.zero_grad()
            (critic(torch.ones(3)).sum() * (math.nan if step in (1, 7) else 1)).backward()
            step == 1 or optimiser.step()

    saved = torch.load(watched(script).data["recorder"]["weights"])["critic"]
    torch.testing.assert_close(saved, critic.state_dict(), rtol=0, atol=0)


def test_a_nan_that_the_script_writes_into_an_unused_weight_fails_without_a_stop(watched):
    table = nn.Embedding(3, 2)

    def loss(step):
        if step == 3:
            table.weight.data[2] = math.nan  # blame
        return table(torch.arange(2)).sum()

    report = watched(lambda: fit(loss, table))
    assert (report.data["state"], "# blame" in blamed(report.findings[0])) == ("finished", True)
    assert torch.load(report.data["recorder"]["weights"])["table"]["weight"].isfinite().all()


def learner():
    train(torch.optim.SGD)


def started(function, daemon=True):
    thread = threading.Thread(target=function, daemon=daemon)
    thread.start()
    return thread


def in_a_pool():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(learner)
        threading.Event().wait(60)


def swallowing():
    started(learner)
    with contextlib.suppress(BaseException):
        threading.Event().wait(60)
    threading.Event().wait(60)


def waiting_again():
    started(learner)
    try:
        threading.Event().wait(60)
    finally:
        threading.Event().wait(60)


WAITS = {
    "event": lambda: (started(learner), threading.Event().wait(60)),
    "join": lambda: started(learner, daemon=False).join(),
    "queue": lambda: (started(learner), queue.SimpleQueue().get(timeout=60)),
    "pool": in_a_pool,
    "swallowed once": swallowing,
    "in the clean-up too": waiting_again,
}


@pytest.mark.parametrize("name", WAITS)
def test_a_stop_in_a_thread_ends_the_block(monkeypatch, name):
    monkeypatch.setattr(stopping, "PATIENCE_SECONDS", 0.1)
    ended = []
    with pytest.raises(workbench.TrainingStoppedError) as stop, workbench.watch():
        ended.append(WAITS[name]())
    assert ended == []
    assert [finding.code for finding in stop.value.report.findings] == ["value.nan"]


STUCK = """
import queue, threading, torch
from workbench.watching import stopping
stopping.PATIENCE_SECONDS = 0.1
def learn():
    weight = torch.ones(1, requires_grad=True)
    optimiser = torch.optim.SGD([weight])
    (weight - 1).sqrt().backward()
    optimiser.step()
def main():
    threading.Thread(target=queue.Queue().get).start()
    threading.Thread(target=learn).start()
"""


def test_threads_that_wait_for_a_stopped_learner_do_not_keep_python_alive(tmp_path):
    block = "import workbench\nwith workbench.watch():\n    main(), threading.Event().wait()"
    done = forked.run("-c", STUCK + block, cwd=tmp_path, seconds=100)
    assert (done.returncode, "TrainingStoppedError" in done.stderr) == (1, True)
    (tmp_path / "train.py").write_text(f"{STUCK}main()")
    done = forked.run("watch", "train.py", cwd=tmp_path, seconds=200)
    assert (done.returncode, "error value.inf" in done.stderr) == (1, True)
    assert "Traceback" not in done.stderr


def held_at_most(use, count=40):
    """In bytes, of the storages that `use` returns and the script then drops."""
    storages, most = [], 0
    with workbench.watch(trace=True) as report:
        for _ in range(count):
            storage = use().untyped_storage()
            storages.append((StorageWeakRef(storage), storage.nbytes()))
            del storage
            most = max(most, sum(size for weak, size in storages if not weak.expired()))
    assert report.findings == []
    return most


def outside(size):
    return torch.from_dlpack(np.zeros(size))


def read(buffer):
    buffer[:2].sum()
    return buffer


def differentiated(buffer, rows=None):
    (buffer[:rows] * torch.ones(1, requires_grad=True)).sum().tanh()
    return buffer


def run(network):
    network(torch.ones(network.in_features))
    return network.weight


USES = {
    "a slice of an outside buffer": lambda size: read(outside(size)),
    "an unwritten one": lambda size: torch.empty(size, dtype=torch.float64),
    "a view": lambda size: outside(size)[:1],
    "in place": lambda size: outside(size).add_(1),
    "in a list": lambda size: (torch.cat([buffer := outside(size)]), buffer)[1],
    "resized by out=": lambda size: torch.add(outside(size), 1, out=torch.empty(0).double()),
    "a bare storage": lambda size: torch.empty(0).set_(torch.UntypedStorage(8 * size)),
    "saved by a graph": lambda size: differentiated(outside(size)),
    "a slice saved by a graph": lambda size: differentiated(outside(size), 2),
    "a dropped network": lambda size: run(nn.Linear(2 * size, 1)),
}


@pytest.mark.parametrize("name", USES)
@settings(max_examples=4, derandomize=True, deadline=None)
@given(st.sampled_from([6000, 20_000, 100_000]))
def test_the_tape_holds_no_more_than_it_states(name, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tape, "KEPT_BYTES", 1_000_000)
        assert held_at_most(lambda: USES[name](size)) <= 1_000_000


def test_a_buffer_larger_than_the_tape_does_not_hide_a_fault(watched, monkeypatch):
    monkeypatch.setattr(tape, "KEPT_BYTES", 1_000_000)
    critic, replay = mlp(3, 1), torch.randn(200_000, 4)

    def loss(_):
        values = critic(replay[:8, :3])
        return (values - replay[torch.arange(8), 3]).pow(2).mean()  # blame

    (finding,) = watched(lambda: fit(loss, critic, steps=2)).findings
    assert (finding.code, "# blame" in blamed(finding)) == ("shape.broadcast", True)


def test_no_buffer_of_compiled_code_is_kept_alive(watched):
    """Only products and views, so that Inductor needs no C++ compiler."""
    made, matrix = [], torch.randn(4, 4)

    @torch.library.custom_op("harm::noted", mutates_args=())
    def noted(x: torch.Tensor) -> torch.Tensor:
        made.append(StorageWeakRef(x.untyped_storage()))
        return x.clone()

    noted.register_fake(torch.empty_like)
    compiled = torch.compile(lambda x: noted(x @ matrix) @ matrix)

    def script():
        critic = mlp(4, 1)

        def loss(_):
            features = compiled(torch.randn(8, 4))
            made.append(StorageWeakRef(features.untyped_storage()))
            targets = features[:, 0].mul_(2) + 1
            return (critic(torch.randn(8, 4)) - targets).pow(2).mean()  # blame

        fit(loss, critic, steps=3)
        gc.collect()
        assert [weak.expired() for weak in made] == [True] * 6

    report = watched(script)
    (finding,) = report.findings
    assert (finding.code, "# blame" in blamed(finding)) == ("shape.broadcast", True)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (compiler, "_hide"),
        (backward, "dense"),
        (backward.BackwardTrace, "close"),
        (optimisers.OptimiserRecord, "back_up"),
        (tracer.Tape, "trim"),
    ],
)
def test_a_failing_hook_never_reaches_the_script(watched, monkeypatch, owner, name):
    monkeypatch.delenv("WORKBENCH_WATCH_RAISE")
    monkeypatch.setattr(owner, name, lambda *_, **__: 1 / 0)
    torch.manual_seed(0)
    plain, trained = train(torch.optim.Adam, ()), []
    report = watched(lambda: trained.append(train(torch.optim.Adam, ())))
    assert {finding.code for finding in report.findings} == {"watch.fault"}
    assert torch.equal(trained[0].weight, plain.weight)
    assert report.conclusive == (name != "back_up")


def test_a_subclass_of_tensor_can_be_made_from_one(watched):
    def script():
        class Tagged(torch.Tensor):
            def __new__(cls, values, tag):
                return super().__new__(cls, values)

        assert type(Tagged(torch.ones(2), "a")) is Tagged
        assert torch.Tensor([1.0, 2.0]).sum() == 3

    assert watched(script).findings == []
    script()
