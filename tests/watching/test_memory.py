"""A recurrent state must be cleared where episodes end, and only there."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributions import Categorical

from workbench.watching.context import Context
from workbench.watching.learning.recurrence import Move, Pass, Recurrence, Turn, TurnsTaken
from workbench.watching.options import Options
from workbench.watching.rules.learning.memory import MEMORY, Memory
from workbench.watching.sites import Site

WIDTH, LENGTH = 8, 10


class Drift:
    """Batched. Each episode ends by chance, and the next starts in the same step."""

    def __init__(self, count, cells=0):
        self.num_envs, self.cells = count, cells

    def look(self):
        if self.cells:
            return torch.eye(3)[torch.randint(self.cells, (self.num_envs,))]
        return torch.randn(self.num_envs, 3)

    def reset(self):
        return self.look(), {}

    def step(self, action):
        chance = torch.rand(self.num_envs)
        return self.look(), 1.0 + action, chance < 0.08, chance > 0.95, {}


class Walk(gym.Env):
    observation_space, action_space = gym.spaces.Box(-9, 9, (3,)), gym.spaces.Discrete(2)

    def look(self):
        return self.np_random.uniform(-1, 1, 3).astype(np.float32)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(3, 9)
        return self.look(), {}

    def step(self, action):
        self.left -= 1
        return self.look(), 1.0 + action, bool(self.left == 0), False, {}


def batched(count=6, cells=0):
    env = Drift(count, cells)
    return env.reset()[0], lambda action: env.step(action)[:4]


def vector(mode):
    env = gym.vector.SyncVectorEnv([Walk] * 4, autoreset_mode=mode)
    first = torch.tensor(env.reset(seed=0)[0])
    return first, lambda action: map(torch.tensor, env.step(action.numpy())[:4])


def listed(count=4, order=list):
    envs = [Walk() for _ in range(count)]

    def step(action):
        results = {i: list(envs[i].step(int(action[i]))[:4]) for i in order(range(count))}
        for i, result in results.items():
            result[0] = envs[i].reset()[0] if result[2] else result[0]
        columns = zip(*(results[i] for i in range(count)), strict=True)
        return [torch.tensor(np.array(column)) for column in columns]

    return torch.tensor(np.array([env.reset(seed=i)[0] for i, env in enumerate(envs)])), step


ENVS = {
    "batched": batched,
    "large": lambda: batched(300),
    "grid": lambda: batched(cells=3),
    "same step": lambda: vector("SameStep"),
    "next step": lambda: vector("NextStep"),
    "list": listed,
    "list, backwards": lambda: listed(order=reversed),
    "single": lambda: listed(1),
}


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(3 + WIDTH, 2 * WIDTH)

    def forward(self, seen, state):
        gate, news = self.mix(torch.cat([seen, state], 1)).chunk(2, 1)
        return gate.sigmoid() * state + news.tanh()


class MaskedInside(Gated):
    def forward(self, seen, state, keep):
        return super().forward(seen, state * keep)


class Policy(nn.Module):
    """Whatever its core, it keeps the state as [rows, parts, width]."""

    def __init__(self, kind):
        super().__init__()
        self.core, self.parts = {
            "GRUCell": lambda: (nn.GRUCell(3, WIDTH), 1),
            "LSTMCell": lambda: (nn.LSTMCell(3, WIDTH), 2),
            "GRU": lambda: (nn.GRU(3, WIDTH, 2, batch_first=True), 2),
            "LSTM": lambda: (nn.LSTM(3, WIDTH), 2),
            "own": lambda: (Gated(), 1),
        }[kind]()
        self.kind, self.head = kind, nn.Linear(WIDTH, 2)
        self.start = nn.Parameter(torch.randn(self.parts, WIDTH), requires_grad=False)

    def forward(self, seen, state):
        if self.kind == "GRU":
            state = self.core(seen[:, None], hx=state.transpose(0, 1))[1].transpose(0, 1)
        elif self.kind == "LSTM":
            _, pair = self.core(seen[None], (state[None, :, 0], state[None, :, 1]))
            state = torch.cat(pair).transpose(0, 1)
        elif self.kind == "LSTMCell":
            state = torch.stack(self.core(seen, state.unbind(1)), 1)
        else:
            state = self.core(seen, state[:, 0])[:, None]
        return self.head(state[:, -1]), state


class Ends:
    """All that a way of clearing may go by."""

    def __init__(self, terminated, truncated, before, start):
        self.terminated, self.done, self.start = terminated, terminated | truncated, start
        self.before = before.done if before else torch.zeros_like(terminated)


def zeroed(state, rows):
    state = state.clone()
    state[rows] = 0
    return state


# Each has a line of its own.
def right(state, ends): return state * ~ends.done[:, None, None]  # fmt: skip


def learned(state, ends): return ends.start.where(ends.done[:, None, None], state)  # fmt: skip


def never(state, ends): return state  # fmt: skip


def living(state, ends): return state * ends.done[:, None, None]  # fmt: skip


def everyone(state, ends): return torch.zeros_like(state) if ends.done.any() else state  # fmt: skip


def late(state, ends): return state.masked_fill(ends.before[:, None, None], 0)  # fmt: skip


def shifted(state, ends): return state * ~ends.done.roll(1)[:, None, None]  # fmt: skip


def by_number(state, ends): return state.index_fill(0, ends.done.long(), 0)  # fmt: skip


def only_falls(state, ends): return state * ~ends.terminated[:, None, None]  # fmt: skip


def by_index(state, ends): return zeroed(state, ends.done)  # fmt: skip


def only_h(state, ends): return zeroed(state, (ends.done, 0))  # fmt: skip


def train(env, kind, clear, replayed=None, start="first", wipes=False, rollouts=3):
    """PPO, whose update clears the state as the rollout does unless given `replayed`."""
    (seen, step), policy = ENVS[env](), Policy(kind)
    optimiser = torch.optim.SGD(policy.parameters(), lr=0.01)
    state, ends = torch.zeros(len(seen), policy.parts, WIDTH), None
    for _ in range(rollouts):
        state = torch.zeros_like(state) if wipes else state
        starts, rows = {"first": state, "zeros": torch.zeros_like(state)}, []
        with torch.no_grad():
            for _ in range(LENGTH):
                logits, state = policy(seen, state)
                starts.setdefault("second", state)
                law = Categorical(logits=logits)
                action = law.sample()
                following, reward, *flags = step(action)
                if flags[1].any():
                    policy(following, state)  # as for the value of a final observation
                ends = Ends(*flags, ends, policy.start)
                rows.append((seen, action, law.log_prob(action), reward, ends))
                seen, state = following, clear(state, ends)
        again, loss = (starts | {"last": state})[start], 0
        for old, action, log_prob, reward, its_ends in rows:
            logits, again = policy(old, again)
            ratio = (Categorical(logits=logits).log_prob(action) - log_prob).exp()
            gain = reward.float() - 1.5
            loss = loss - torch.min(ratio * gain, ratio.clamp(0.8, 1.2) * gain).mean()
            again = (replayed or clear)(again, its_ends)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return nn.utils.parameters_to_vector(policy.parameters())


def test_the_first_steps_rows_are_not_taken_for_those_of_a_whole_loop(watched):
    report = watched(lambda: train("batched", "GRU", right, rollouts=6))
    assert [finding for finding in report.findings if finding.severity != "note"] == []


def memory_finding(report):
    """The ratio's finding must be folded into it, and a cell's gates not taken for a policy."""
    found = [
        f for f in report.findings if f.code in ("acting.memory", "ppo.ratio", "policy.density")
    ]
    assert [f.code for f in found] in ([], ["acting.memory"])
    return found[0] if found else None


@pytest.mark.parametrize(
    ("env", "kind", "clear", "slip", "severity", "source"),
    [
        ("batched", "GRUCell", by_number, "integer-index", "error", "def by_number"),
        ("same step", "GRU", shifted, "wrong-rows", "error", "def shifted"),
        ("next step", "LSTMCell", living, "living", "error", "def living"),
        ("next step", "GRU", everyone, "all", "error", "def everyone"),
        ("single", "GRUCell", late, "late", "error", "def late"),
        ("batched", "LSTM", only_h, "part", "error", "state[rows] = 0"),
        ("grid", "GRU", only_h, "part", "error", "state[rows] = 0"),
        ("batched", "GRUCell", only_falls, "time-limit", "warning", "def only_falls"),
        ("next step", "own", never, "never", "warning", "logits, state = policy(seen"),
    ],
)
def test_a_wrong_clearing_is_named_at_its_line(watched, env, kind, clear, slip, severity, source):
    found = memory_finding(watched(train, env, kind, clear))
    assert (found.evidence["slip"], found.severity) == (slip, severity)
    assert found.evidence["source"].startswith(source)


@pytest.mark.parametrize(
    ("kind", "clear", "options", "slip", "source"),
    [
        ("GRUCell", right, {"replayed": never}, "replay-not-cleared", "state = self.core("),
        ("LSTM", right, {"replayed": late}, "replay-not-cleared", "def late"),
        ("GRU", right, {"start": "last"}, "replay-start", "logits, again = policy("),
        ("own", right, {"start": "second"}, "replay-start", "logits, again = policy("),
        ("LSTMCell", right, {"start": "zeros"}, "replay-start", "logits, again = policy("),
        ("GRUCell", never, {"replayed": right}, "never", "logits, state = policy("),
    ],
)
def test_a_replay_must_repeat_the_rollout(watched, kind, clear, options, slip, source):
    found = memory_finding(watched(lambda: train("batched", kind, clear, **options)))
    severity = "warning" if options.get("start") == "zeros" else "error"
    assert (found.evidence["slip"], found.severity) == (slip, severity)
    assert found.evidence["source"].startswith(source)


@pytest.mark.parametrize(
    ("env", "kind", "clear", "wipes", "is_checked"),
    [
        ("large", "LSTM", by_index, True, True),
        ("grid", "GRU", right, False, True),
        ("same step", "own", learned, False, True),
        ("next step", "LSTMCell", right, False, True),
        ("single", "LSTM", learned, True, True),
        ("list", "GRUCell", by_index, False, True),
        ("list, backwards", "GRUCell", right, False, False),
    ],
)
def test_a_healthy_memory_is_left_alone(watched, env, kind, clear, wipes, is_checked):
    report = watched(lambda: train(env, kind, clear, wipes=wipes))
    assert memory_finding(report) is None
    assert ("acting.memory" in report.checked) == is_checked


def act_and_learn(forward, parameters, first_episodes_only=False):
    """REINFORCE, with the graph kept from acting."""
    env, head = Drift(6), nn.Linear(WIDTH, 2)
    optimiser = torch.optim.SGD([*parameters, *head.parameters()], lr=0.01)
    seen, state, keep = env.reset()[0], torch.zeros(6, WIDTH), torch.ones(6, 1)
    for _ in range(4):
        if first_episodes_only:
            seen, state = env.reset()[0], torch.zeros(6, WIDTH)
        state, loss, alive = state.detach(), 0, torch.ones(6)
        for _ in range(LENGTH):
            state = forward(seen, state, keep)
            law = Categorical(logits=head(state))
            seen, reward, terminated, truncated, _ = env.step(action := law.sample())
            loss = loss - (alive * law.log_prob(action) * reward).mean()
            keep = ~(terminated | truncated)[:, None] * 1.0
            alive = alive * keep[:, 0] if first_episodes_only else alive
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()


def test_a_cell_may_clear_its_own_state(watched):
    cell = MaskedInside()
    assert memory_finding(watched(act_and_learn, cell, cell.parameters())) is None


def test_a_state_that_is_never_cleared_is_blamed_in_the_networks_own_loop(watched):
    cell = nn.GRUCell(3, WIDTH)

    def unroll(frames, state):
        for frame in frames:
            state = cell(frame, state)
        return state

    report = watched(act_and_learn, lambda seen, state, _: unroll([seen], state), cell.parameters())
    assert memory_finding(report).evidence["source"] == "state = cell(frame, state)"


def test_steps_after_a_first_episode_may_be_ignored(watched):
    cell = nn.GRUCell(3, WIDTH)
    report = watched(
        act_and_learn, lambda seen, state, _: cell(seen, state), cell.parameters(), True
    )
    assert memory_finding(report) is None


def test_a_whole_sequence_must_not_run_through_an_end(watched):
    def script():
        (seen, step), gru, state = batched(), nn.GRU(3, WIDTH), torch.zeros(1, 6, WIDTH)
        optimiser = torch.optim.SGD(gru.parameters(), lr=0.01)
        for _ in range(3):
            first, rows = state, []
            for _ in range(LENGTH):
                rows.append(seen)
                with torch.no_grad():
                    _, state = gru(seen[None], state)
                seen, _, terminated, truncated = step(torch.zeros(6))
                state[:, terminated | truncated] = 0
            optimiser.zero_grad()
            gru(torch.stack(rows), first)[0].square().mean().backward()
            optimiser.step()

    found = memory_finding(watched(script))
    assert found.evidence["slip"] == "replay-not-cleared"
    assert found.evidence["source"].startswith("gru(torch.stack(rows)")


def count_hooks():
    hooks = nn.modules.module._global_forward_hooks.values()
    return sum(isinstance(getattr(hook, "__self__", None), Recurrence) for hook in hooks)


def test_it_changes_no_weight_and_rests_once_it_has_seen_enough(watched):
    torch.manual_seed(0)
    plain, seen = train("batched", "GRU", right, rollouts=6), []
    watched(lambda: seen.extend([train("batched", "GRU", right, rollouts=6), count_hooks()]))
    assert torch.equal(seen[0], plain)
    assert seen[1] == 0


def test_without_recurrence_its_hook_soon_comes_off(watched):
    layer, seen = nn.Linear(3, WIDTH), []

    def script():
        act_and_learn(lambda seen, *_: layer(seen), layer.parameters())
        seen.append(count_hooks())

    assert "acting.memory" not in watched(script).checked
    assert seen == [0]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 10**6),
    count=st.sampled_from([1, 2, 3, 8, 64]),
    chance=st.sampled_from([0.02, 0.1, 0.3, 0.6]),
    rollout=st.sampled_from([1, 2, 5, 16]),
    wipe_every=st.sampled_from([1, 2, 5, 16, 1000]),
    lags=st.sampled_from([None, (0,), (1,), (0, 1)]),
    initial=st.sampled_from([0.0, 0.5]),
)
def test_clearing_at_each_end_is_never_accused(
    seed, count, chance, rollout, wipe_every, lags, initial
):
    """With `lags`, the step after an end only resets. Clearing comes before it or after it."""
    rng, context, turns = np.random.default_rng(seed), Context(Options()), []
    rule, state = Memory(context), np.full((count, 1, 4), initial)
    done, flags = np.zeros(count, bool), []
    for t in range(96):
        before = np.full_like(state, initial) if t % wipe_every == 0 else state
        after, idle = rng.normal(size=state.shape), done & bool(lags)
        done = (rng.random(count) < chance) & ~idle
        flags = [*flags[-1:], [done, np.zeros(1), 1.0 - idle]]
        call = Pass(
            0, count, rng.normal(size=(1, count, 4)), before, after, False, Site(), (), None
        )
        turns.append(Turn({0: call}, (), t // rollout, {0: Move(count, t, flags, False, "")}))
        cleared = np.any([(done, idle)[lag] for lag in lags or (0,)], axis=0)
        state = np.where(cleared[:, None, None], initial, after)
        if t % 16 == 15:
            rule.see_turns(TurnsTaken(turns, [], (), False))
            turns = []
            assert context.findings.get(MEMORY) is None
