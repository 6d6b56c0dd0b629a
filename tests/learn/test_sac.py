"""`workbench.SAC`, driven as a simulation would drive it."""

import copy
import math
import re
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions

import workbench
from tests.support import SEEDED
from workbench import WorkbenchError
from workbench.cuda.devices import cpu_backend
from workbench.learn.sac.networks import SQUASHES, squashed_draw
from workbench.learn.sac.noise import UPDATING, Noise
from workbench.learn.sac.replay import Replay
from workbench.learn.sac.settings import AgentSettings

E, S, A = 40, 3, 2
LOW, HIGH = [0.9, -5.0], [1.1, 3.0]


def new_agent(**settings):
    small = {"seed": 0, "hidden": 16, "batch_size": 32, "min_buffer_size": 80, "buffer_size": 200}
    return workbench.SAC(S, A, LOW, HIGH, device="cpu", **small | settings)


def states_of(seed, agents=E):
    return np.random.default_rng(seed).normal([20, 2.5, 6], [4, 0.5, 0.6], (agents, S))


def drive(agent, steps, trains=True):
    for step in steps:
        states = states_of(step)
        actions = agent.explore(states)
        ended = np.arange(E) % 7 == step % 7
        agent.store(states, actions, states_of(step + 1), -abs(actions[:, 1]), ended, step == 3)
        if trains and agent.ready:
            agent.train()
    return agent


def good_step(**changes):
    step = {"states": states_of(0), "actions": np.ones((E, A)), "next_states": states_of(1)}
    return step | {"rewards": np.zeros(E), "terminated": np.zeros(E, bool)} | changes


@pytest.mark.parametrize(("name", "at_half"), [("tanh", -0.803710), ("softsign", -0.233008)])
def test_squashed_densities(name, at_half):
    def draw(u):
        return squashed_draw(SQUASHES[name], 0 * u.detach(), 0 * u.detach(), u)

    assert float(draw(torch.tensor([0.5]))[1]) == pytest.approx(at_half, abs=1e-6)
    u = torch.linspace(-6, 6, 4000, dtype=torch.float64)[:, None].requires_grad_()
    y, log_prob = draw(u)
    (slope,) = torch.autograd.grad(y.sum(), u)
    expected = distributions.Normal(0.0, 1.0).log_prob(u) - slope.log()
    torch.testing.assert_close(log_prob, expected[:, 0], atol=1e-9, rtol=0)
    assert torch.trapezoid(log_prob.exp(), y[:, 0]).item() == pytest.approx(1, abs=1e-4)
    assert draw(torch.tensor([[10.0], [-80.0]]))[1].isfinite().all()


def test_an_update_is_the_textbooks():
    """Against torch's own distributions, one critic at a time, and its plain Adam."""
    agent = drive(new_agent(gamma=0.8, rho=0.7, alpha=0.3, learning_rate=0.01), range(3), False)
    nets, noise = copy.deepcopy(agent._networks), Noise(cpu_backend(), 0, UPDATING)
    parts = [nets.log_alpha], nets.critics.parameters(), nets.actor.parameters()
    optimisers = [torch.optim.Adam(part, 0.01) for part in parts]

    def draw(states):
        mean, log_std = nets.actor.network(states)
        law = distributions.Normal(mean, log_std.clamp(-20, 2).exp())
        u = mean + law.scale * noise.normal(mean.shape)
        slope = distributions.TanhTransform().log_abs_det_jacobian(u, u.tanh())
        return u.tanh(), (law.log_prob(u) - slope).sum(1)

    def q(critics, which, states, y):
        x = torch.cat([states, y], 1)
        for depth, (weight, bias) in enumerate(zip(critics.weights, critics.biases, strict=True)):
            x = (x.relu() if depth else x) @ weight[which] + bias[which]
        return x[:, 0]

    def descend(optimiser, loss):
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        return loss.item()

    for _ in range(3):
        rows = agent._replay.state_dict()["rows"].flatten(0, 1)[noise.below(3 * E, 32)]
        s, stored, s2, r, d = rows[:, :3], rows[:, 3:5], rows[:, 5:8], rows[:, 8], rows[:, 9]
        torch.testing.assert_close(r, -abs(4 * stored[:, 1] - 1))  # So it is y that is stored.
        y, log_prob = draw(s)
        descend(optimisers[0], -nets.log_alpha * (log_prob.detach() - A).mean())
        alpha = nets.log_alpha.exp().item()
        with torch.no_grad():
            y2, log_prob2 = draw(s2)
            lowest = torch.minimum(*(q(nets.targets, c, s2, y2) for c in (0, 1)))
            target = r + 0.8 * (1 - d) * (lowest - alpha * log_prob2)
        errors = (
            torch.nn.functional.mse_loss(q(nets.critics, c, s, stored), target) for c in (0, 1)
        )
        critic_loss = descend(optimisers[1], sum(errors))
        lowest = torch.minimum(*(q(nets.critics, c, s, y) for c in (0, 1)))
        policy_loss = descend(optimisers[2], (alpha * log_prob - lowest).mean())
        for kept, learned in zip(nets.targets.parameters(), nets.critics.parameters(), strict=True):
            kept.copy_(0.7 * kept + 0.3 * learned.detach())
        got = agent.train()
        expected = pytest.approx((critic_loss, policy_loss, alpha), rel=1e-3)
        assert (got["critic_loss"], got["policy_loss"], got["alpha"]) == expected
    torch.testing.assert_close(agent._networks.state_dict(), nets.state_dict(), atol=1e-3, rtol=0)


@SEEDED
@given(
    st.integers(1, 5),
    st.sampled_from(["sum", "mean", "weighted_mean"]),
    st.lists(st.lists(st.sampled_from("...TLR"), min_size=2, max_size=2), min_size=1, max_size=14),
)
def test_n_step_returns_never_span_episodes(n, reduction, endings):
    """T terminates, L is a time limit, and R a reset that nobody flags."""
    values = {"nstep": n, "nstep_reward_reduction": reduction, "gamma": 0.5}
    settings = AgentSettings(**values, buffer_size=13, min_buffer_size=1)
    replay = Replay(cpu_backend(), 1, 1, settings)
    for t, row in enumerate(endings):
        states = torch.tensor([[t + 0.0], [t + 100.0]])
        terminated, truncated, reset = (torch.tensor([e == k for e in row]).float() for k in "TLR")
        following = states + 1 - 0.5 * reset[:, None]
        replay.add(states, 0 * states, following, states[:, 0] + 1, terminated, truncated)
    batch = replay.batch(torch.arange(replay.size), lambda rewards: rewards)
    starts = [divmod(int(state), 100) for state in batch.states]
    assert sorted(starts) == [(a, t) for a in (0, 1) for t in range(len(endings))[-6:]]
    for i, (agent, t) in enumerate(starts):
        last = t
        while last < min(t + n, len(endings)) - 1 and endings[last][agent] == ".":
            last += 1
        weights = 0.5 ** np.arange(last - t + 1)
        total = weights @ (np.arange(t, last + 1) + 100 * agent + 1)
        total /= {"sum": 1, "mean": len(weights), "weighted_mean": weights.sum()}[reduction]
        assert batch.rewards[i].item() == pytest.approx(total)
        assert batch.discounts[i] == 0.5 ** len(weights) * (endings[last][agent] != "T")
        assert math.ceil(batch.next_states[i]) == last + 1 + 100 * agent


def test_the_manuals_loop_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manual = (Path(__file__).parents[2] / "docs/training.md").read_text()
    names = {}
    exec(re.search("```python\n(.*?)```", manual, re.DOTALL)[1], names)
    env, total = workbench.make_env("wall", 1000, 9, "cpu"), 0
    obs, _ = env.reset()
    for _ in range(32):
        obs, rewards, *_ = env.step(names["agent"].predict(obs))
        total += rewards.mean()
    assert (total > -1.5, names["agent"].findings) == (True, [])


@pytest.mark.parametrize("squash", SQUASHES)
def test_results_come_back_as_the_states_came(squash):
    agent, states = new_agent(squash=squash), states_of(0)
    expected = agent.predict(states)
    assert (type(expected), expected.dtype, expected.shape) == (np.ndarray, np.float64, (E, A))
    frozen = states.copy()
    frozen.flags.writeable = False
    alike = [np.asfortranarray(states), states[::-1].copy()[::-1], states.astype(">f8"), frozen]
    for same in (*alike, states.tolist()):
        np.testing.assert_array_equal(agent.predict(same), expected)
    tensor = agent.predict(torch.tensor(states, dtype=torch.float32, requires_grad=True))
    assert (tensor.dtype, tensor.requires_grad) == (torch.float32, False)
    np.testing.assert_allclose(agent.predict(states[0]), expected[0], atol=1e-6)
    assert agent.value(states, expected).shape == (E,)
    extreme = agent.explore(1e15 * (states - states.mean(0)))
    assert ((extreme >= LOW) & (extreme <= HIGH)).all()
    assert len(np.unique(agent.explore(np.tile(states[0], (E, 1))), axis=0)) == E


def test_it_is_ready_from_the_floor_of_its_minimum_and_takes_a_single_agent():
    agent = new_agent(min_buffer_size=119)
    with pytest.raises(WorkbenchError, match="not ready"):
        agent.train()
    assert [drive(agent, [step], False).ready for step in range(3)] == [False, True, True]
    with pytest.raises(WorkbenchError, match=r"expected \[40, 3\]. Every step has the same 40"):
        agent.store(**good_step(states=states_of(0, 41)))
    with pytest.raises(WorkbenchError, match="buffer_size: must hold 1 × 40"):
        new_agent(buffer_size=39, min_buffer_size=1).store(**good_step())
    single = new_agent(min_buffer_size=1, alpha=0, learn_alpha=False)
    with torch.inference_mode():
        single.store(states_of(0)[0], single.explore(states_of(0)[0]), states_of(1)[0], -1, False)
        assert single.train()["alpha"] == 0


def spoilt(array, value):
    array = array.copy()
    array[7, ...] = value
    return array


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"states": states_of(0).T}, r"states has shape \[3, 40\]; .* looks transposed"),
        ({"actions": np.ones((A, E))}, r"expected \[40, 2\]. This looks transposed"),
        ({"states": states_of(0).T[None]}, r"states.swapaxes\(1, 2\).reshape\(-1, 3\)"),
        ({"next_states": states_of(0, 39)}, r"next_states has shape \[39, 3\]; expected \[40, 3\]"),
        ({"states": np.empty((0, S))}, r"shape \[0, 3\]"),
        ({"rewards": np.zeros((E, 1))}, r"rewards has shape \[40, 1\].* broadcast"),
        ({"rewards": 1.0}, "one for each agent"),
        ({"terminated": np.full(E, 0.5)}, r"terminated\[0\] is 0.5"),
        ({"states": states_of(0).astype(int)}, "states is int64; expected float32 or float64"),
        ({"states": None}, "it is a NoneType"),
        ({"states": [[1.0], [1.0, 2.0]]}, "states must be an array"),
        ({"states": spoilt(states_of(0), np.nan)}, r"NaN in 3 of 120 values, first at \[7, 0\]"),
        ({"rewards": spoilt(np.zeros(E), -np.inf)}, r"rewards is −∞ .* first at \[7\]"),
        ({"states": spoilt(states_of(0), 1e60)}, r"states\[7, 0\] is 1e\+60"),
        ({"actions": spoilt(np.ones((E, A)), 0)}, r"actions\[7, 0\] is 0; expected 0.9 to 1.1"),
        ({"states": states_of(0).view(np.float32).reshape(-1, S)[:E]}, "its bytes are float64"),
        ({"next_states": states_of(0).astype("f4").byteswap()}, "wrong byte order"),
    ],
)
def test_a_bad_step_says_what_was_expected_and_stores_nothing(changes, message):
    agent = new_agent(min_buffer_size=1)
    with pytest.raises(WorkbenchError, match=message):
        agent.store(**good_step(**changes))
    assert not agent.ready
    agent.store(**good_step())
    assert (agent.ready, agent.findings) == (True, [])


def test_column_major_memory_gets_one_warning():
    agent, scrambled = new_agent(), states_of(0, 500).T.reshape(500, S)
    with pytest.warns(UserWarning, match="looks column-major") as caught:
        [agent.predict(scrambled) for _ in range(4)]
    assert (len(caught), caught[0].filename) == (1, __file__)
    assert [finding.code for finding in agent.findings] == ["bytes.layout"]


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((0, 1), {}, "state_size must be from 1"),
        ((3, 1.0), {}, "action_size must be a whole number"),
        ((3, 2, 1, [2, 1]), {}, "for component 1 they are 1 and 1"),
        ((3, 2, -np.inf, 1), {}, "both finite"),
        ((3, 2, [0, 0, 0]), {}, "one number, or 2 of them"),
        ((3, 1), {"gama": 0.9}, "Did you mean 'gamma'"),
        ((3, 1), {"rho": 2}, "rho: must be a number from 0 to 1"),
        ((3, 1), {"alpha": 0}, "unless learn_alpha is false"),
        ((3, 1), {"hidden": 10**6}, "hidden: .* would need about"),
        ((3, 1), {"policy": torch.nn.ReLU()}, "no weights"),
    ],
)
def test_unusable_arguments_are_named(arguments, keywords, message):
    with pytest.raises(WorkbenchError, match=message):
        workbench.SAC(*arguments, device="cpu", **keywords)


def test_the_warm_up_normalises_and_is_then_frozen():
    agent, batches = new_agent(), [states_of(seed, 5 + seed) * [1, 1, 0] for seed in range(4)]
    for batch in batches:
        agent.warm_up(batch, batch[:, 0])
    everything = np.concatenate(batches)
    np.testing.assert_allclose(agent.policy.standardise.mean, everything.mean(0), rtol=1e-6)
    np.testing.assert_allclose(agent.policy.standardise.scale, [*everything.std(0)[:2], 1], 1e-5)
    rewards = agent._networks.standardise_rewards(torch.tensor(everything[:, 0]))
    assert (rewards.mean(), rewards.std(correction=0)) == pytest.approx((0, 1), abs=1e-5)
    with pytest.raises(WorkbenchError, match="frozen"):
        drive(agent, range(2)).warm_up(batches[0])


def test_a_loss_that_overflows_is_not_stepped_on():
    agent = new_agent(min_buffer_size=1)
    agent.store(**good_step(rewards=np.full(E, 1e30)))
    with pytest.raises(WorkbenchError, match="critic loss is inf at update 0"):
        agent.train()
    assert all(weight.isfinite().all() for weight in agent._networks.parameters())


@pytest.mark.parametrize("saved_at", [0, 1, 7])
def test_a_loaded_agent_carries_on_bit_for_bit(tmp_path, saved_at):
    agent = new_agent(nstep=3, squash="softsign")
    agent.warm_up(states_of(0), states_of(0)[:, 0])
    drive(agent, range(saved_at)).save(tmp_path / "new" / "agent.pt")
    loaded = workbench.SAC.load(tmp_path / "new" / "agent.pt", device="cpu")
    ours, theirs = (drive(each, range(saved_at, 11)) for each in (agent, loaded))
    assert ours.train() == theirs.train()
    np.testing.assert_array_equal(ours.explore(states_of(0)), theirs.explore(states_of(0)))


def test_weights_load_alone_and_bad_files_are_refused(tmp_path):
    path, trained = tmp_path / "agent.pt", drive(new_agent(), range(5))
    trained.save(path)
    fresh = new_agent(seed=1)
    fresh.load_weights(path)
    np.testing.assert_array_equal(fresh.predict(states_of(0)), trained.predict(states_of(0)))
    torch.testing.assert_close(
        *(n.state_dict() for n in (fresh._networks.targets, trained._networks.critics))
    )
    assert (fresh.ready, fresh.updates) == (False, 0)
    with pytest.raises(
        WorkbenchError, match=r"do not fit: .* is \[1, 16\] there, and \[1, 8\] here"
    ):
        new_agent(hidden=8).load_weights(path)
    with pytest.raises(WorkbenchError, match="There is no file"):
        workbench.SAC.load(tmp_path / "absent.pt")
    with pytest.raises(WorkbenchError, match="Cannot write"):
        trained.save(tmp_path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(WorkbenchError, match="damaged"):
        workbench.SAC.load(path)


def test_the_export_needs_only_torch(tmp_path):
    agent, states = new_agent(), states_of(0, 9).astype(np.float32)
    agent.warm_up(states)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        drive(agent, range(9)).export(tmp_path / "policy.pt")
    script = (
        "import sys, torch; sys.modules['workbench'] = None\n"
        f"print(*torch.jit.load('policy.pt')(torch.tensor({states.tolist()})).flatten().tolist())"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    actions = np.array(done.stdout.split(), float).reshape(9, A)
    np.testing.assert_allclose(actions, agent.predict(states), atol=1e-6)


class OwnPolicy(torch.nn.Module):
    def __init__(self, forgets=False):
        super().__init__()
        self.mean, self.log_std = torch.nn.Linear(S, A), torch.nn.Parameter(torch.zeros(A))
        self.forgets = forgets

    def forward(self, states):
        mean = self.mean(states)
        return mean if self.forgets else (mean, self.log_std.expand_as(mean))


def test_a_policy_of_ones_own_trains_saves_and_must_give_its_deviation(tmp_path):
    agent = drive(new_agent(policy=(policy := OwnPolicy())), range(4))
    assert policy.log_std.all()
    agent.save(tmp_path / "agent.pt")
    agent.export(tmp_path / "policy.pt")
    with pytest.raises(WorkbenchError, match="policy of your own"):
        workbench.SAC.load(tmp_path / "agent.pt")
    loaded = workbench.SAC.load(tmp_path / "agent.pt", device="cpu", policy=OwnPolicy())
    assert loaded.train() == agent.train()
    with pytest.raises(WorkbenchError, match=r"only \[2, 2\].* ln σ output seems to be missing"):
        new_agent(policy=OwnPolicy(forgets=True)).explore(states_of(0, 2))
    policy.mean.bias.data[0] = torch.nan
    with pytest.raises(WorkbenchError, match="The policy gave NaN for 40 of 40"):
        agent.predict(states_of(0))


def test_states_that_are_stepped_in_place_are_doubted():
    def findings(copied, terminated=False):
        agent, states = new_agent(), states_of(0)
        for step in range(1, 7):
            before, actions = states.copy() if copied else states, agent.explore(states)
            states[:] = states_of(step)
            agent.store(before, actions, states, np.zeros(E), terminated)
        return [finding.code for finding in agent.findings]

    assert findings(copied=True) == findings(copied=False, terminated=True) == []
    with pytest.warns(UserWarning, match="Copy the states") as caught:
        assert findings(copied=False) == ["dataset.aliased"]
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("ignore:.*torch.jit.load")
def test_saved_and_exported_files_in_other_hands(tmp_path):
    agent, states = new_agent(), torch.tensor(states_of(0))
    agent.save(tmp_path / "agent.pt")
    agent.export(tmp_path / "policy.pt")
    exported, wanted = torch.jit.load(tmp_path / "policy.pt"), agent.predict(states.float())
    assert torch.allclose(exported(states), wanted)
    assert torch.allclose(workbench.load_policy(tmp_path / "agent.pt")(states.float()), wanted)
    with pytest.raises(RuntimeError, match="invalid for input"):
        exported(states[:, :1])
    with pytest.raises(WorkbenchError, match="is an exported policy"):
        workbench.SAC.load(tmp_path / "policy.pt")


def test_plain_numbers_a_tuple_and_bounds_too_close():
    agent = workbench.SAC(1, 1, device="cpu", min_buffer_size=1)
    agent.store(0.5, agent.explore(0.5).item(), 0.6, 1, False)
    assert agent.ready
    with pytest.raises(WorkbenchError, match="Unpack it"):
        agent.explore((np.zeros(1), {}))
    with pytest.raises(WorkbenchError, match=r"101325 and 101325\.001, are equal in float32"):
        workbench.SAC(1, 1, 101325, 101325.001)
