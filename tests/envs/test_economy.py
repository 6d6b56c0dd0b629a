import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

import workbench
from tests.envs import economy_reference
from tests.support import SEEDED
from workbench.envs.economy import Economy, raw_states

ODD = {
    "consumers": 7,
    "firms": 3,
    "interest": 0.1,
    "curvature": 1,
    "labour_floor": 600,
    "revenue_bonus": 1,
    "start_stock": 30,
    "episode_steps": 6,
    "digits": 4,
}


def make(copies, **options):
    return workbench.make_env("rbc", copies, 0, "cpu", **options)


def assign(env, **values):
    for name, value in values.items():
        env.state[name][:] = torch.tensor(value)


def test_the_worked_example():
    env = make(1, consumers=2, firms=1, exponents=[0.5], interest=0.1)
    env.reset()
    assign(
        env, wages=11, stocks=3, taxes=[0.2, 0.4], aversions=0.01, firm_budgets=1000, capital=1e4
    )
    actions = {"consumer": [[[4, 1, 0], [2, 0, 0]]], "firm": [[12]], "government": [[0]]}
    _, rewards, *_ = env.step(actions)
    found = env.state | rewards
    wanted = {
        "consumption": [1.5, 1.5],
        "consumer": [0.123454, 1.423454],
        "firm": [75.6],
        "budgets": [3409.131, 892.331],
        "firm_budgets": [1183.16],
        "capital": [10014],
        "stocks": [16.124516],
    }
    for name, values in wanted.items():
        assert found[name].flatten().tolist() == pytest.approx(values, rel=1e-6, abs=2e-6), name


@pytest.mark.parametrize(
    "options", [{}, ODD, {"consumers": 1500, "firms": 2, "export_market": False}]
)
def test_it_agrees_with_numpy_over_whole_episodes(options):
    env = make(4, **options)
    assign(env, dials=[0.6, 2.0, 3.0])
    model = economy_reference.Economy(4, env.options, kappa=0.6, multipliers=(2, 3))
    env.action_space.seed(0)
    first, _ = env.reset()
    for role, wanted in model.first_obs.items():
        np.testing.assert_allclose(first[role], wanted, atol=1e-6)
    debts, model.B[:] = 0, 500
    assign(env, firm_budgets=500)
    for _ in range(2 * env.options.episode_steps):
        actions = env.action_space.sample()
        obs, rewards, terminated, _, info = env.step(actions)
        _, final, wanted, done = model.step(actions)
        assert terminated.tolist() == [done] * 4
        debts += done and float(env.state["firm_debts"].sum())
        for role, seen in (info["final_obs"] if done else obs).items():
            scale = np.abs(wanted[role]).max() + 1
            np.testing.assert_allclose(rewards[role], wanted[role], atol=2e-5 * scale)
            # A float32 budget of 10⁷ has no last digit, so digits are compared as states are.
            plain = ["digit" not in name for name in env._roles[list(obs).index(role)].fields]
            np.testing.assert_allclose(seen[..., plain], final[role][..., plain], 2e-5, 1e-6)
        for name, value in {"budgets": model.b, "firm_budgets": model.B, "stocks": model.s}.items():
            np.testing.assert_allclose(env.state[name], value, atol=2e-5 * np.abs(value).max())
    assert debts > 0


def test_digits_keep_the_sign_and_every_column_has_its_place():
    env = make(1)
    first, _ = env.reset()
    assert {role: obs.shape[-1] for role, obs in first.items()} == {
        "consumer": 144,
        "firm": 155,
        "government": 133,
    }
    env.action_space.seed(1)
    assign(env, firm_budgets=500)
    for _ in range(7):
        obs, *_ = env.step(env.action_space.sample())
    model = economy_reference.Economy(1, env.options)
    names = "prices wages stocks shortages budgets firm_budgets capital".split()  # noqa: SIM905
    model.p, model.w, model.s, model.o, model.b, model.B, model.K = (
        env.state[name].double().numpy() for name in names
    )
    model.tau, model.sigma = env.state["taxes"].numpy().T[..., None]
    model.t = 7
    assert model.B.min() < 0
    for role, wanted in model.observe().items():
        np.testing.assert_allclose(obs[role], wanted, atol=1e-6, rtol=1e-6)
    assert model.digits(np.array(-1.0))[:2].tolist() == [-0.1, -0.01]
    widths = {role: states.shape[-1] for role, states in raw_states(env.state).items()}
    assert widths == {"consumer": 45, "firm": 56, "government": 43}


@settings(SEEDED, max_examples=25)
@given(st.integers(0, 2**32 - 1), st.floats(0, 1e4), st.floats(0, 1e7))
def test_invariants(seed, stock, budget):
    env, random = make(3), np.random.default_rng(seed)
    env.reset()
    assign(
        env, stocks=stock * random.random((3, 10)), budgets=budget * random.random((3, 100)) ** 8
    )
    env.action_space.seed(seed)
    for _ in range(9):
        old = {name: value.double().numpy().copy() for name, value in env.state.items()}
        actions = env.action_space.sample()
        obs, rewards, *_ = env.step(actions)
        new = {name: value.double().numpy() for name, value in env.state.items()}
        assert all(np.isfinite(value).all() for value in new.values())
        assert all(value.isfinite().all() for value in (*obs.values(), *rewards.values()))

        money = [state["budgets"].sum(1) + state["firm_budgets"].sum(1) for state in (old, new)]
        sold, exported = new["consumption"].sum(1), new["exports"]
        margin = old["prices"] * (sold + exported) - old["wages"] * new["labour"]
        inflow = (old["prices"] * exported - 0.1 * margin.clip(0)).sum(1) + 0.01 * 100
        balances = np.abs(new["firm_budgets"]).sum(1) + new["budgets"].sum(1)
        assert (np.abs(money[1] - money[0] - inflow) < 1e-6 * balances).all()

        made = 0.01 * old["capital"] ** (1 - old["exponents"]) * new["labour"] ** old["exponents"]
        np.testing.assert_allclose(
            new["stocks"], old["stocks"] + made - sold - exported, 1e-5, 1e-3
        )
        assert (sold + exported <= old["stocks"] * (1 + 1e-6) + 1e-30).all()
        orders, short = actions["consumer"][..., :10], new["shortages"] == 1
        assert ((new["consumption"] >= 0) & (new["consumption"] <= new["demand"])).all()
        assert (new["demand"] <= orders).all()
        np.testing.assert_allclose(sold[short], old["stocks"][short], 1e-5, 1e-30)
        assert not exported[short].any()

        assert (new["labour"].sum(1) == 260 * actions["consumer"][..., 10].sum(1)).all()
        taxes = old["taxes"][:, 0] * (old["wages"] * new["labour"]).sum(1) + new["firm_taxes"].sum(
            1
        )
        np.testing.assert_allclose(100 * new["transfer"], taxes, 1e-6)
        assert min(new["budgets"].min(), new["stocks"].min()) >= 0
        assert (new["capital"] >= old["capital"]).all()
        for role in ("consumer", "firm"):
            assert (obs[role][..., :133] == obs["government"]).all()


def test_copies_never_interact():
    many, one = make(3), make(1)
    many.reset(), one.reset(), many.action_space.seed(0)
    for _ in range(10):
        actions = many.action_space.sample()
        theirs, mine = many.step(actions), one.step({k: v[1:2] for k, v in actions.items()})
        assert all(torch.equal(theirs[0][role][1], mine[0][role][0]) for role in actions)


def test_a_negative_budget_buys_nothing():
    env = make(1)
    env.reset()
    assign(env, budgets=-50.0, stocks=100.0)
    env.action_space.seed(0)
    env.step(env.action_space.sample())
    assert not env.state["consumption"].any()


@pytest.fixture(scope="module")
def one_by_one(tmp_path_factory):
    """The economy as a GPU has it, without the functions for all consumers at once."""

    class OneByOne(Economy):
        source = tmp_path_factory.mktemp("economy") / "economy.cu"

    text = Economy.source.read_text()
    assert "#if defined(__AVX2__)" in text
    OneByOne.source.write_text(text.replace("#if defined(__AVX2__)", "#if 0"))
    return OneByOne


@pytest.mark.parametrize(
    "options", [ODD | {"consumers": 9, "firms": 5}, {"consumers": 21, "episode_steps": 3}]
)
@given(seed=st.integers(0, 2**32), odd=st.sampled_from([0.0, -1e4, 1e-40, 3e38, np.inf, np.nan]))
@settings(SEEDED, max_examples=20)
def test_all_consumers_at_once_get_exactly_what_each_would(one_by_one, options, seed, odd):
    def played(env):
        env.reset()
        random = torch.Generator().manual_seed(seed)
        for name in ("budgets", "prices", "stocks", "wages", "dials"):
            env.state[name].uniform_(-100, 3000, generator=random)
        env.state[("budgets", "prices", "stocks")[seed % 3]][1, seed % 5] = odd
        results = [x for _ in range(4) for x in tree_leaves(env.step(env.action_space.sample()))]
        return results, env.state_dict()

    fast, plain = make(3, **options), one_by_one(3, 0, "cpu", **options)
    for env in (fast, plain):
        env.action_space.seed(seed)
    torch.testing.assert_close(played(fast), played(plain), rtol=0, atol=0, equal_nan=True)
