"""The hooks at rest: what they still catch, what wakes them, and how often they wait for a GPU."""

import copy
import math
import sys
from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributions import Categorical, Normal

from workbench.envs.conventions import Outcome
from workbench.watching import session
from workbench.watching.backends.environments import values
from workbench.watching.backends.environments.episodes import Episodes
from workbench.watching.backends.torch import losses, schedule
from workbench.watching.context import Context
from workbench.watching.events import EpisodeEnd, Finishing, on
from workbench.watching.learning import reader
from workbench.watching.options import Options

LATE = 100
"""An optimiser step at which the hooks rest."""


@pytest.fixture(autouse=True)
def short_opening(monkeypatch):
    monkeypatch.setattr(schedule, "OPENING_OPS", 300)
    monkeypatch.setattr(reader, "OPENING_READINGS", 12)
    monkeypatch.setattr(reader, "UNBROKEN_STEPS", 100)


@pytest.fixture(params=["cpu", "as on a gpu"])
def device(request, monkeypatch):
    """The second has CPU tensors take the watcher's path for tensors that must be waited for."""
    if request.param != "cpu":
        monkeypatch.setattr(torch.Tensor, "is_xpu", True)
    return request.param


def rests():
    attention = session.current.context.attention
    return not attention.on_updates


def line_of(report):
    return report.findings[0].evidence["source"].rpartition("# ")[2]


class Momentum(torch.optim.Optimizer):
    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})
        self.factor = 1.0

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight -= self.factor * self.param_groups[0]["lr"] * weight.grad


def regress(fault, kept, make=torch.optim.Adam, steps=LATE + 20):
    net = nn.Linear(3, 1)
    optimiser = make(net.parameters(), lr=1e-2)
    kept.update(net=net, optimiser=optimiser)
    for step in range(steps):
        inputs, now = torch.randn(8, 3), fault if step == LATE else None
        if step == LATE:
            kept.update(rested=rests(), before=copy.deepcopy(net.state_dict()))
        errors = net(inputs)[:, 0] - inputs[:, 0]
        root = (errors * 0 + (now != "gradient")).sqrt()
        loss = (errors.pow(2) + root).mean() * (math.nan if now == "loss" else 1)
        optimiser.zero_grad()
        loss.backward()
        if now == "rate":
            optimiser.param_groups[0]["lr"] = math.nan
        elif now == "setting":
            optimiser.param_groups[0]["eps"] = math.nan
        elif now == "own step":
            optimiser.factor = math.nan
        elif now == "checkpoint":
            state = copy.deepcopy(optimiser.state_dict())
            state["state"][0]["exp_avg_sq"] -= 1e9
            optimiser.load_state_dict(state)
        optimiser.step()


@pytest.mark.parametrize("fault", ["loss", "gradient", "rate", "setting", "checkpoint", "own step"])
def test_a_nan_is_kept_from_the_weights(watched, device, fault):
    kept = {}
    report = watched(regress, fault, kept, Momentum if fault == "own step" else torch.optim.Adam)
    assert kept["rested"]
    assert (report.data["state"], report.data["steps"]) == ("stopped", LATE)
    assert [finding.code for finding in report.findings] == ["value.nan"]
    stage = {"loss": "forward", "gradient": "backward"}.get(fault, "optimizer")
    assert report.findings[0].evidence["stage"] == stage
    torch.testing.assert_close(kept["net"].state_dict(), kept["before"], rtol=0, atol=0)
    if fault in ("loss", "gradient"):
        states = kept["optimiser"].state.values()
        assert all(value.isfinite().all() for state in states for value in state.values())


@pytest.mark.parametrize("make", [torch.optim.Adam, torch.optim.RMSprop, Momentum])
def test_a_healthy_run_passes_with_the_same_weights_and_whole_curves(watched, device, make):
    kept, plain = {}, {}
    report = watched(regress, None, kept, make, 300)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(globals(), "rests", bool)
        torch.manual_seed(0)
        regress(None, plain, make, 300)
    assert (kept["rested"], report.findings, report.data["steps"]) == (True, [], 300)
    assert [series["count"] for series in report.data["series"].values()] == [300, 300]
    assert torch.equal(kept["net"].weight, plain["net"].weight)


def test_a_late_explosion_is_traced_to_its_line(watched, device):
    def train():
        net = nn.Linear(3, 1)
        optimiser = torch.optim.Adam(net.parameters())
        for step in range(2 * LATE):
            scale = torch.tensor(3.0 * max(0, step - LATE)).exp()  # birth
            optimiser.zero_grad()
            (net(torch.randn(8, 3)).pow(2).mean() + scale).backward()
            optimiser.step()

    found = {finding.code: finding for finding in watched(train).findings}
    assert found.keys() == {"value.growth", "value.inf"}
    assert found["value.inf"].evidence["source"].endswith("# birth")


@pytest.mark.parametrize("broken", [True, False])
def test_code_that_starts_to_run_late_is_traced_at_once(watched, broken):
    def train():
        net = nn.Linear(3, 1)
        optimiser = torch.optim.Adam(net.parameters())
        for step in range(LATE + 10):
            inputs = torch.randn(8, 3)
            loss = net(inputs).pow(2).mean()
            if step >= LATE:
                errors = net(inputs) - (inputs[:, 0] if broken else inputs[:, :1])  # late
                loss = loss + errors.pow(2).mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()

    report = watched(train)
    assert [finding.code for finding in report.findings] == ["shape.broadcast"] * broken
    assert not broken or line_of(report) == "late"


def test_the_gaps_between_windows_grow_to_a_limit(watched, monkeypatch):
    monkeypatch.setattr(schedule, "GAP_UPDATES", 10)
    monkeypatch.setattr(schedule, "LONGEST_GAP", 80)
    monkeypatch.setattr(schedule, "OPENING_OPS", 0)
    report = watched(regress, None, {}, torch.optim.SGD, 12 + 18 + 48 + 88 + 88 + 70)
    assert report.data["traced_backward_passes"] == 12 + 4 * 8


@pytest.mark.parametrize("floor", [0.0, 1e-12])
def test_a_rate_that_falls_to_zero_late_counts_all_its_steps(watched, floor):
    def train(until):
        net = nn.Linear(3, 1)
        optimiser = torch.optim.Adam(net.parameters())
        for step in range(330):
            optimiser.param_groups[0]["lr"] = 1e-2 if step < until else floor
            optimiser.zero_grad()
            net(torch.randn(8, 3)).pow(2).mean().backward()
            optimiser.step()

    (finding,) = watched(train, 150).findings
    assert (finding.code, finding.evidence["steps"], finding.evidence["zero"]) == (
        "optimizer.rate",
        330,
        180,
    )
    assert watched(train, 180).findings == []


@pytest.mark.parametrize("used_at", [LATE, None])
def test_a_weight_that_gets_its_one_gradient_late_is_not_missing(watched, used_at):
    def train():
        net, rare = nn.Linear(3, 1), nn.Parameter(torch.ones(1))
        optimiser = torch.optim.Adam([*net.parameters(), rare])
        for step in range(LATE + 40):
            optimiser.zero_grad()
            (net(torch.randn(8, 3)) * (rare if step == used_at else 1)).pow(2).mean().backward()
            optimiser.step()

    assert [f.code for f in watched(train).findings] == ["grad.missing"] * (used_at is None)


@pytest.mark.parametrize("by_hand", [False, True])
def test_gradients_that_are_no_longer_cleared_are_noticed(watched, by_hand):
    def train():
        net = nn.Linear(3, 1)
        optimiser = torch.optim.Adam(net.parameters())
        for step in range(LATE + 60):
            if step < LATE:
                optimiser.zero_grad()
            elif by_hand:
                net.weight.grad = net.bias.grad = None
            net(torch.randn(8, 3)).pow(2).mean().backward()
            optimiser.step()

    assert [f.code for f in watched(train).findings] == ["optimizer.loop"] * (not by_hand)


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize("stale_job", [0, 1, None])
def test_each_job_of_a_sweep_has_its_target_judged(watched, stale_job, bare):
    def job(copies):
        q = nn.Linear(3, 2)
        target = copy.deepcopy(q)
        frozen = {name: weight.detach() for name, weight in target.named_parameters()}
        optimiser = torch.optim.Adam(q.parameters(), 1e-2)
        for step in range(LATE + 40):
            with torch.no_grad():
                after = torch.randn(8, 3)
                values = nn.functional.linear(after, *frozen.values()) if bare else target(after)
                goal = torch.rand(8) + 0.9 * values.amax(1)
            optimiser.zero_grad()
            (q(torch.randn(8, 3))[:, 0] - goal).pow(2).mean().backward()
            optimiser.step()
            if copies and step % 10 == 9:
                target.load_state_dict(q.state_dict())

    report = watched(lambda: [job(number != stale_job) for number in range(2)])
    assert [f.code for f in report.findings] == ["target.stale"] * (stale_job is not None)


class Walk(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,))
    action_space = gym.spaces.Discrete(2)
    steps = 0

    def __init__(self, spoiled=None):
        self.spoiled = spoiled

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return np.zeros(3, np.float32), {}

    def step(self, action):
        self.steps, self.age = self.steps + 1, self.age + 1
        observation, now = np.ones(3, np.float32), self.spoiled if self.steps == 300 else None
        observation[2] = math.nan if now == "observation" else 1
        return observation, math.nan if now == "reward" else 1.0, self.steps % 31 == 0, False, {}


@pytest.mark.parametrize("spoiled", ["observation", "reward", None])
def test_a_resting_environment_is_still_checked_and_its_returns_added(watched, spoiled):
    lengths, rested = [0], []

    def train():
        regress(None, {})
        env = gym.wrappers.TimeLimit(Walk(spoiled), 20)
        env.reset()
        for _ in range(310):
            rested.append(not session.current.context.attention.on_environments)
            lengths[-1] += 1
            if any(env.step(0)[2:4]):
                lengths.append(0)
                env.reset()

    report = watched(train)
    assert (rested[299], report.data["env_steps"]) == (True, 310)
    if spoiled:
        evidence = report.findings[0].evidence
        assert (evidence["env_step"], evidence["environment"]) == (300, "Walk")
        assert (evidence["field"], evidence["columns"]) == (spoiled, [2] * (spoiled != "reward"))
    else:
        returns = report.data["series"]["episode_return@env"]
        assert (returns["count"], returns["last"]) == (len(lengths) - 1, lengths[-2])


class Robots:
    """Writes each step into the same tensors, as a simulator on a GPU does."""

    num_envs = 6

    def __init__(self, spoiled_at):
        self.spoiled_at, self.steps = spoiled_at, 0
        self.seen = {"policy": torch.randn(6, 4), "critic": torch.randn(6, 5)}

    def reset(self):
        return self.seen, {}

    def step(self, action):
        self.steps += 1
        for part in self.seen.values():
            part.normal_()
        if self.steps == self.spoiled_at:
            self.seen["critic"][4, 1] = math.nan
        ended = torch.full((6,), self.steps % 5 == 0)
        return self.seen, torch.ones(6), ended, torch.zeros(6, dtype=torch.bool), {}


class Outer:
    num_envs = 6

    def __init__(self, env):
        self.env = env

    def reset(self):
        return self.env.reset()

    def step(self, action):
        return self.env.step(action)


def drive(spoiled_at=None, at=lambda place, update: None):
    env, actor, critic = Outer(Robots(spoiled_at)), nn.Linear(4, 2), nn.Linear(5, 1)
    optimiser = torch.optim.Adam([*actor.parameters(), *critic.parameters()])
    seen, _ = env.reset()
    for update in range(LATE + 27):
        at("rollout", update)
        rows = []
        for _ in range(4):
            with torch.no_grad():
                seen = env.step(Normal(actor(seen["policy"]), 1.0).sample())[0]
            rows.append([part.clone() for part in seen.values()])
        at("update", update)
        own, whole = map(torch.cat, zip(*rows, strict=True))
        optimiser.zero_grad()
        (actor(own).pow(2).mean() + critic(whole).pow(2).mean()).backward()
        optimiser.step()
    at("end", 0)


@pytest.mark.parametrize("step", [3, 4 * LATE + 2])
def test_a_simulators_nan_gets_its_step_row_and_column(watched, device, step):
    (finding,) = watched(drive, step).findings
    evidence = finding.evidence
    assert (finding.code, evidence["stage"], evidence["env_step"]) == ("value.nan", "env", step)
    assert (evidence["field"], evidence["environment"]) == ("observation['critic']", "Robots")
    assert (evidence["copies"], evidence["columns"]) == ([4], [1])


@pytest.mark.parametrize("device", ["as on a gpu"], indirect=True)
def test_past_its_memory_only_the_row_is_known(watched, device, monkeypatch):
    monkeypatch.setattr(values, "KEPT_BYTES", 0)
    evidence = watched(drive, 4 * LATE + 2).findings[0].evidence
    assert (evidence["copies"], evidence["columns"]) == ([4], [])


@pytest.mark.parametrize("device", ["as on a gpu"], indirect=True)
def test_it_waits_once_for_an_update_and_never_for_an_environment(watched, device, monkeypatch):
    waits, now = Counter(), []

    def counted(real):
        def wait(*arguments):
            caller = sys._getframe(1).f_globals["__name__"]
            # The tally is given the host's copy.
            if caller.startswith("workbench") and not caller.endswith((".tally", "draw_sums")):
                waits[now[-1] if now else None] += 1
            return real(*arguments)

        return wait

    for name in ("item", "tolist", "cpu", "__float__", "__bool__", "__int__", "nonzero"):
        monkeypatch.setattr(torch.Tensor, name, counted(getattr(torch.Tensor, name)))
    monkeypatch.setattr(torch, "equal", counted(torch.equal))
    report = watched(drive, None, lambda *place: now.append(place))
    rested = range(70, LATE + 27)
    assert {waits["rollout", update] for update in rested} == {0}
    assert {waits["update", update] for update in rested} == {1}
    assert report.data["series"]["episode_return@env"]["last"] == 5
    assert [finding.code for finding in report.findings if finding.severity == "error"] == []


class Drift:
    """Its episodes end by a time limit only from step `limited_from` on."""

    num_envs, falls = 8, 0.1

    def __init__(self, limited_from):
        self.limited_from, self.steps = limited_from, 0

    def reset(self):
        self.state = torch.randn(8, 3)
        return self.state, {}

    def step(self, action):
        self.steps += 1
        reward = 1 + self.state[:, 0] * (action - 0.5)
        terminated = torch.rand(8) < self.falls
        truncated = ~terminated & (torch.rand(8) < 0.2 * (self.steps >= self.limited_from))
        final, self.state = torch.randn(8, 3), torch.randn(8, 3)
        final = torch.where((terminated | truncated)[:, None], final, self.state)
        return self.state, reward, terminated, truncated, {"final_obs": final}


@pytest.mark.parametrize("broken", [True, False])
def test_a_time_limit_that_comes_only_after_a_gap_in_the_log_is_judged(
    watched, monkeypatch, broken
):
    monkeypatch.setattr(schedule, "GAP_UPDATES", 70)
    logged = []

    def train():
        env, actor, critic = Drift(limited_from=400), nn.Linear(3, 2), nn.Linear(3, 1)
        nn.init.constant_(critic.bias, 3.0)
        optimiser = torch.optim.Adam([*actor.parameters(), *critic.parameters()])
        seen, _ = env.reset()
        for _ in range(125):
            logged.append(bool(session.current.context.attention.on_environments))
            rows = []
            with torch.no_grad():
                for _ in range(8):
                    action = Categorical(logits=actor(seen)).sample()
                    after, reward, terminated, truncated, info = env.step(action)
                    ended = terminated | truncated
                    goes_on = ~ended if broken else ~terminated
                    value = critic(seen)[:, 0]
                    delta = reward + 0.9 * goes_on * critic(info["final_obs"])[:, 0] - value
                    rows.append((seen, action, value, delta, ended))
                    seen = after
                states, actions, old, deltas, ends = map(torch.stack, zip(*rows, strict=True))
                advantages, running = torch.zeros(8, 8), 0.0
                for t in reversed(range(8)):
                    advantages[t] = running = deltas[t] + 0.9 * 0.8 * ~ends[t] * running
            gain = Categorical(logits=actor(states)).log_prob(actions) * advantages
            loss = (critic(states)[..., 0] - (advantages + old)).pow(2).mean() - gain.mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()

    report = watched(train)
    assert not any(logged[45:55])
    assert "time limits" in str(report.data["learning"]) or broken
    assert [finding.code for finding in report.findings] == ["rollout.boundary"] * broken


def test_a_first_end_in_the_second_long_rollout_is_judged(watched, monkeypatch):
    monkeypatch.setattr(losses, "_ENTRIES_PER_UPDATE", 50)  # as if the rollouts were far longer

    def train():
        env, actor, critic = Drift(limited_from=33), nn.Linear(3, 2), nn.Linear(3, 1)
        env.falls = 0.0
        nn.init.constant_(critic.bias, 3.0)
        optimiser = torch.optim.Adam([*actor.parameters(), *critic.parameters()])
        seen, _ = env.reset()
        for _ in range(3):
            rows = []
            with torch.no_grad():
                for _ in range(32):
                    action, value = Categorical(logits=actor(seen)).sample(), critic(seen)[:, 0]
                    after, reward, _, ended, _ = env.step(action)
                    delta = reward + 0.9 * ~ended * critic(after)[:, 0] - value
                    rows.append((seen, action, value, delta, ended))
                    seen = after
                states, actions, old, deltas, ends = map(torch.stack, zip(*rows, strict=True))
                gains, running = torch.zeros(32, 8), 0.0
                for t in reversed(range(32)):
                    gains[t] = running = deltas[t] + 0.9 * 0.8 * ~ends[t] * running
            batch = [part.flatten(0, 1) for part in (states, actions, gains, gains + old)]
            for chosen in torch.randperm(256).chunk(4):
                state, action, gain, target = (part[chosen] for part in batch)
                logp = Categorical(logits=actor(state)).log_prob(action)
                optimiser.zero_grad()
                ((critic(state)[:, 0] - target).pow(2).mean() - (logp * gain).mean()).backward()
                optimiser.step()

    assert [finding.code for finding in watched(train).findings] == ["rollout.boundary"]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 99), st.integers(1, 80), st.booleans())
def test_returns_are_the_same_however_many_steps_are_added_at_once(seed, steps, as_tensors):
    random = np.random.default_rng(seed)
    rewards, ends = random.normal(size=(steps, 3)), random.random((2, steps, 3)) < 0.1
    expected, totals = [], np.zeros(3)
    for reward, ended in zip(rewards, ends.any(0), strict=True):
        totals += reward
        expected += totals[ended].tolist()
        totals[ended] = 0

    class Returns(list):
        @on(EpisodeEnd)
        def see(self, end):
            self.extend(end.returns)

    for closely in (True, False):
        context, returns = Context(Options()), Returns()
        context.attention.ask(None, environments=closely)
        context.events.subscribe(returns)
        episodes = Episodes(context)
        for parts in zip(rewards, *ends, strict=True):
            episodes.add(
                context, Outcome(None, *(map(torch.tensor, parts) if as_tensors else parts))
            )
        context.events.emit(Finishing())
        assert returns == pytest.approx(expected)


@pytest.mark.parametrize(
    "later", ["stops", "goes on", "pauses", "accumulates", "by hand", "skips the pass"]
)
def test_an_optimiser_that_stops_stepping_late_is_noticed(watched, device, later):
    def train():
        nets = [nn.Linear(3, 1), nn.Linear(3, 1)]
        first, second = (torch.optim.SGD(net.parameters(), lr=1e-2) for net in nets)
        for t in range(520):
            inputs, is_late = torch.randn(8, 3), t >= LATE
            first.zero_grad()
            (nets[0](inputs)[:, 0] - inputs[:, 0]).pow(2).mean().backward()
            first.step()
            if is_late and later == "skips the pass":
                continue
            (nets[1](inputs)[:, 0] - inputs[:, 1]).pow(2).mean().backward()  # second
            if is_late and later == "accumulates" and t % 100:
                continue
            if is_late and later == "by hand":
                with torch.no_grad():
                    for weight in nets[1].parameters():
                        weight -= 1e-3 * weight.grad * (1 + t % 2) + 1e-4 * (-1) ** (t // 7)
            elif (
                not is_late or later in ("goes on", "accumulates") or (later, t) == ("pauses", 519)
            ):
                second.step()
            second.zero_grad()

    report = watched(train)
    found = [f for f in report.findings if f.code == "optimizer.loop"]
    assert [f.severity for f in found] == ["warning"] * (later == "stops")
    assert all(f.evidence["source"].endswith("# second") for f in found)
