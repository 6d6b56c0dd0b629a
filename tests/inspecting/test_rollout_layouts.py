"""Rollouts whose time is the second axis, with masked tokens, or with rewards a row later."""

import numpy as np
import pytest

from tests.inspecting.rollouts import GAMMA, LAMBDA, SLIPS, collect, gae, later
from workbench.inspecting.rollouts.check import check_rollout

STATED = {"gamma": GAMMA, "gae_lambda": LAMBDA}


def slips(arrays):
    report = check_rollout(arrays)
    assert report.conclusive
    return [(f.severity, f.evidence["formula"]) for f in report.findings if f.severity != "note"]


@pytest.mark.parametrize("shape", [(12, 40), (20, 20), (40, 12)])
@pytest.mark.parametrize("last_values", [True, False])
def test_copies_first_in_any_proportion(shape, last_values):
    data = collect(0, *shape)

    def turned(advantages):
        arrays = data | {"advantages": advantages}
        return {n: a.T for n, a in arrays.items() if last_values or a.ndim > 1} | STATED

    assert slips(turned(gae(data))) == []
    assert slips(turned(gae(data, on_trace=GAMMA))) == [("error", "misplaced")]
    for slip in ("negated", "flags-ignored"):
        assert slips(turned(SLIPS[slip][1](data))) == [("error", slip)]


def test_copies_first_with_agents():
    data = collect(0, 16, 6)
    data["advantages"] = gae(data)
    last = data.pop("last_values").reshape(3, 2)
    arrays = {name: array.reshape(16, 3, 2).swapaxes(0, 1) for name, array in data.items()}
    assert slips(arrays | {"last_values": last}) == []


def answers(count, tokens, seed=0):
    """Returns a mask over a prompt, tool output and padding, with rewards and values."""
    rng, at = np.random.default_rng(seed), np.arange(tokens)
    length, tool = rng.integers(tokens - 6, tokens + 1, (count, 1)), rng.integers(5, 9, (count, 1))
    mask = (at >= tool % 3) & (at < length) & ((at < tool) | (at >= tool + 4))
    rewards = (at == length - 1) * rng.random((count, 1)) - mask * rng.random(mask.shape) / 50
    return mask, rewards, rng.normal(size=mask.shape)


def token_gae(mask, rewards, values, at_masked, gamma=GAMMA, lam=LAMBDA):
    result, carried, following = np.zeros_like(rewards), 0, 0
    for t in reversed(range(mask.shape[1])):
        own = rewards[:, t] + gamma * following - values[:, t] + gamma * lam * carried
        instead = {"skip": (carried, following), "cut": (0, 0), "through": (own, values[:, t])}
        carried, following = (
            np.where(mask[:, t], new, old)
            for new, old in zip((own, values[:, t]), instead[at_masked], strict=True)
        )
        result[:, t] = carried
    return result


def whitened(array, mask):
    return (array - array[mask].mean()) / array[mask].std() * mask


@pytest.mark.parametrize(("count", "stated"), [(10, STATED), (30, {})])
@pytest.mark.parametrize("at_masked", ["skip", "through", "cut"])
def test_credit_crosses_masked_tokens_but_does_not_stop_there(at_masked, stated, count):
    mask, rewards, values = answers(count, 24)
    expected = [("error", "mask-cuts")] * (at_masked == "cut")
    plain = token_gae(mask, rewards, 0 * values, at_masked, lam=1) * mask
    gamma = {name: value for name, value in stated.items() if name == "gamma"}
    assert slips({"rewards": rewards, "returns": plain, "mask": mask} | gamma) == expected
    values = values * (mask if at_masked == "through" else 1)
    advantages = token_gae(mask, rewards, values, at_masked)
    arrays = {"token_level_rewards": rewards, "values": values, "loss_mask": mask} | stated
    assert slips(arrays | {"advantages": advantages * mask}) == expected
    both = {"advantages": whitened(advantages, mask), "returns": advantages + values}
    assert slips(arrays | both) == expected


def test_slips_are_named_under_a_mask():
    mask, rewards, values = answers(30, 24)
    arrays = {"rewards": rewards, "values": values, "response_mask": mask} | STATED
    swapped = token_gae(mask, rewards, values, "skip", LAMBDA, GAMMA)
    assert slips(arrays | {"advantages": swapped * mask}) == [("error", "misplaced")]
    unmasked = token_gae(mask, rewards, values, "through")
    assert slips(arrays | {"advantages": unmasked}) == [("warning", "padding-leaks")]
    assert slips(arrays | {"advantages": unmasked * mask})[0][0] == "error"


def test_padding_is_recognised_without_a_mask():
    mask, rewards, values = answers(12, 24)
    arrays = {"rewards": rewards, "values": values * mask} | STATED
    for at_masked, expected in (("skip", []), ("cut", [("error", "mask-cuts")])):
        advantages = whitened(token_gae(mask, rewards, values, at_masked), mask)
        assert slips(arrays | {"advantages": advantages}) == expected


def test_a_reward_one_step_past_the_last_token():
    mask, rewards, values = answers(12, 24)
    mask = np.logical_or.accumulate(mask[:, ::-1], axis=1)[:, ::-1]
    values, shorter = values * mask, np.roll(mask, -1, axis=1) & (np.arange(24) < 23)
    advantages = token_gae(mask, rewards, values, "through")
    arrays = {"rewards": rewards, "values": values, "returns": advantages + values}
    assert slips(arrays | {"advantages": whitened(advantages, shorter), "mask": shorter}) == []


def test_a_mask_of_one_minus_done_is_no_mask_of_tokens():
    data = collect()
    ended = data["terminated"] | data["truncated"]
    arrays = {name: data[name] for name in ("rewards", "values")} | {"masks": 1.0 - ended}
    assert slips(arrays | {"advantages": gae(data, terminated=ended)}) == []


def test_one_advantage_for_each_sequence():
    mask, rewards, _ = answers(24, 24)
    scores = rewards.sum(1).reshape(6, 4)
    relative = (scores - scores.mean(1, keepdims=True)) / scores.std(1, keepdims=True)
    arrays = {"rewards": rewards, "completion_mask": mask}
    report = check_rollout(arrays | {"advantages": relative.reshape(-1, 1) * mask})
    assert (report.verdict, report.data["rollout"]["group_size"]) == ("pass", 4)
    report = check_rollout(arrays | {"advantages": -relative.reshape(-1, 1) * mask})
    assert report.verdict == "inconclusive"


def arrivals(data, advantages, flags, rows=slice(-1)):
    """Returns the rollout with each reward and flag beside the observation that it came with."""
    ended = data["terminated"] | data["truncated"]
    stored = {"rewards": data["rewards"]} | {name: data.get(name, ended) for name in flags}
    stored = {name: np.vstack([0 * array[:1], array]) for name, array in stored.items()}
    stored["values"] = np.vstack([data["values"], data["last_values"]])
    results = {"advantages": advantages[rows.start :]}
    return {name: array[rows] for name, array in stored.items()} | results | STATED


@pytest.mark.parametrize("rewards", ["dense", "sparse", "constant"])
@pytest.mark.parametrize("flags", [("terminated", "truncated"), ("dones",), ("is_terminal",)])
@pytest.mark.parametrize("rows", [slice(-1), slice(None), slice(5, -1)])
def test_rewards_and_flags_beside_the_next_observation(rewards, flags, rows):
    data = collect(rewards=rewards)
    data["truncated"][:] = False
    healthy = slips(arrivals(data, gae(data), flags, rows))
    # With equal rewards and no first row, only the flags are a step off, which is a known slip.
    alike = rewards == "constant" and rows.start and flags != ("dones",)
    assert healthy == [("error", "flags-early")] * bool(alike)


def test_slips_are_named_beside_the_next_observation():
    data = collect()
    data["truncated"][:] = False
    wrong = {
        "misplaced": gae(data, on_trace=GAMMA),
        "flags-ignored": SLIPS["flags-ignored"][1](data),
    }
    for slip, advantages in wrong.items():
        assert slips(arrivals(data, advantages, ("terminated", "truncated"))) == [("error", slip)]


def test_rewards_alone_beside_the_next_observation():
    data = collect()
    stored = data | {"rewards": later(data["rewards"]), "advantages": gae(data)}
    assert slips(stored) == []
    assert "came with its observation" in check_rollout(stored).findings[0].message


@pytest.mark.parametrize("rewards", ["sparse", "dense"])
def test_early_rewards_are_a_slip_in_cleanrls_layout(rewards):
    data = collect(rewards=rewards)
    ended = data["terminated"] | data["truncated"]
    arrays = {name: data[name] for name in ("rewards", "values", "last_values")}
    arrays |= {"dones": later(ended), "next_done": ended[-1]}
    early = gae(data, terminated=ended, rewards=later(data["rewards"], -1))
    assert slips(arrays | {"advantages": early}) == [("error", "rewards-early")]
