"""Datasets, rollouts and recorded draws take their arrays' names from one table."""

import numpy as np
import pytest

from workbench.formats.datasets.flat import roles_in
from workbench.formats.draws import read_recording
from workbench.inspecting.rollouts.arrays import factor_of, role_of


@pytest.mark.parametrize(
    ("name", "role"),
    [
        ("buffer/b_Rewards", "rewards"),
        ("rew_buf", "rewards"),
        ("token_level_rewards", "rewards"),
        ("isTerminal", "terminated"),
        ("terms", "terminated"),
        ("trunc", "truncated"),
        ("episode-starts", "episode_starts"),
        ("done_float", "dones"),
    ],
)
def test_a_name_means_the_same_in_both(name, role):
    assert role_of(name) == role
    assert roles_in([name]) == {role: [name]}


@pytest.mark.parametrize("name", ["reward_scale", "mean_reward", "dt", "gammas", "ab", "lambda2"])
def test_a_similar_name_has_no_role(name):
    assert (role_of(name), factor_of(name), roles_in([name])) == (None, None, {})


def test_a_vague_name_needs_other_evidence():
    """`watch` asks for the roles of a script's variables, where `r` may be anything."""
    assert (role_of("r"), role_of("discount"), factor_of("args.discount")) == (None, None, "gamma")
    assert roles_in(["r"]) == {"rewards": ["r"]}
    assert roles_in(["r", "b_rewards", "rewards"]) == {"rewards": ["rewards"]}


def test_recorded_draws_use_the_same_names(tmp_path):
    others = {"a": [9, 9], "targets": [5.0, 7.0]}
    np.savez(tmp_path / "a.npz", b_actions=[0, 1], logits=[0, 0], actionLogProbs=[-1, -2], **others)
    recording = read_recording(tmp_path / "a.npz")
    assert recording.actions.ravel().tolist() == [0, 1]
    assert recording.probs.ravel().tolist() == [0.5, 0.5]
    assert recording.log_probs.ravel().tolist() == [-1, -2]
    (tmp_path / "a.csv").write_text("draw,action,p0,p1\n2,1,0.5,0.5\n1,0,0.5,0.5\n")
    assert read_recording(tmp_path / "a.csv").actions.ravel().tolist() == [0, 1]
