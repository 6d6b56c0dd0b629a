"""The formula behind a token batch, when its rewards and values are among several candidates."""

import numpy as np
import pytest

from tests.inspecting.test_rollout_layouts import answers, token_gae, whitened
from workbench.inspecting.rollouts.measured_tokens import explain_tokens


def explained(advantages, mask, rewards, values, are_targets):
    theirs = advantages + values if are_targets else whitened(advantages, mask)
    decoy = np.sin(100 * rewards)
    found = explain_tokens(theirs.astype(np.float32), mask, are_targets, [decoy, rewards], [values])
    assert (found.rewards, found.values) == (1, 0)
    return found.explanation


@pytest.mark.parametrize("are_targets", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_padding_and_masked_tokens(seed, are_targets):
    mask, rewards, values = answers(12, 24, seed)
    for at_masked, used, formula in (
        ("skip", values, "gae"),
        ("through", values * mask, "gae"),
        ("through", values, "padding-leaks"),
        ("cut", values, "mask-cuts"),
    ):
        advantages = token_gae(mask, rewards, used, at_masked, 1.0, 0.95)
        found = explained(advantages, mask, rewards, used, are_targets)
        assert (found.formula, found.gamma, found.gae_lambda) == (formula, 1.0, 0.95)
        for finding in found.findings:
            assert "on average" in finding.message
            assert found.offending[finding.where.index]


def test_cut_returns_are_recomputed():
    mask, rewards, values = answers(12, 24)
    cut, right = (token_gae(mask, rewards, values, how) for how in ("cut", "skip"))
    found = explained(cut, mask, rewards, values, are_targets=True)
    assert np.allclose(found.recomputed[mask], (right + values)[mask], atol=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_tokens_that_are_left_out_of_the_loss_are_not_padding(seed):
    mask, rewards, values = answers(12, 24, seed)
    advantages = token_gae(mask, rewards, values * mask, "through")
    trained = mask & (np.random.default_rng(seed).random(mask.shape) < 0.6)
    assert not explained(advantages, trained, rewards, values * mask, False).findings


def test_a_score_one_place_after_the_last_token():
    mask, rewards, values = answers(12, 24)
    advantages = token_gae(mask, rewards, values * mask, "through")
    shorter = mask & np.roll(mask, -1, axis=1) & (np.arange(24) < 23)
    assert not explained(advantages, shorter, rewards, values * mask, False).findings


def test_packed_answers_end_at_their_masked_prompts():
    mask, rewards, values = answers(12, 24)
    rewards = rewards + (mask & ~np.roll(mask, -1, axis=1)) * np.abs(values)
    advantages = token_gae(mask, rewards, values, "cut")
    assert not explained(advantages, mask, rewards, values, True).findings
