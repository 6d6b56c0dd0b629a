"""PPO, SAC, `record_dataset` and `check_env` take the same environments and the same masks."""

from pathlib import Path

import numpy as np
import pytest

import workbench
from tests.envs.conventions import (
    BOX,
    CONVENTIONS,
    DISCRETE,
    FORMS,
    RETURN,
    MaskedWalk,
    Walk,
    allowed_at,
)
from tests.learn.support import finish, job_for, resume, train
from workbench.learn.checkpoint import read_checkpoint
from workbench.learn.ppo import rollout
from workbench.learn.sac import environments

PPO = {"env": "own.py:make", "num_envs": 4, "total_steps": 128, "rollout_steps": 32}
PPO |= {"epochs": 1, "minibatches": 1, "eval_episodes": 4}
SAC = {"preset": "pendulum-sac", "env": "own.py:make", "num_envs": 4, "total_steps": 120}
SAC |= {"warm_up_steps": 28, "batch_size": 16, "eval_episodes": 4, "watch": False}
MASKS = [
    *(("single", "info", form) for form in FORMS),
    *(("next-step", "info", form) for form in FORMS),
    *((name, "info", "int8") for name in ("same-step", "no autoreset", "Stable-Baselines3")),
    *((name, "obs", "float") for name in ("single", "next-step", "same-step", "Stable-Baselines3")),
    *((name, "method", "list") for name in ("single", "next-step", "Stable-Baselines3")),
    ("wrapped batch", "info", "bool"),
]


@pytest.fixture
def named(monkeypatch):
    """Makes a factory of one task in one convention, which is also what own.py:make names."""

    def name(convention, task):
        def factory():
            return CONVENTIONS[convention](task)

        for module in (rollout, environments):
            monkeypatch.setattr(module, "named_factory", lambda _: factory)
        return factory

    return name


def require_whole_steps(ages, next_ages, terminated, truncated):
    """No transition spans a reset, and each kind of end is told from the other."""
    assert np.array_equal(next_ages, ages + 1)
    assert set(next_ages[terminated].tolist()) == {3}
    assert np.array_equal(truncated, next_ages == 6)
    assert truncated.any()


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_every_consumer_takes_every_convention(named, tmp_path, convention):
    factory = named(convention, lambda: Walk(DISCRETE))
    report = workbench.check_env(factory, steps=60)
    assert (report.findings, report.not_checked) == ([], {})

    logs = workbench.record_dataset(factory, episodes=12)
    ages = logs.observations[:, 0], logs.next_observations[:, 0]
    require_whole_steps(*ages, logs.terminated, logs.truncated)
    assert logs.rewards.sum() == 12 * RETURN

    report = train(tmp_path, **PPO)
    assert (report.findings, report.data["final_return"]) == ([], RETURN)

    named(convention, lambda: Walk(BOX))
    report = train(tmp_path, **SAC)
    assert (report.findings, report.data["final_return"]) == ([], RETURN)
    rows = read_checkpoint(Path(report.data["run"], "checkpoint.pt"))["agent"]["sac"]["replay"][
        "rows"
    ]
    age, _, _, next_age, _, _, terminated, ended = rows.flatten(0, 1).numpy().T
    require_whole_steps(age, next_age, terminated > 0, ended > terminated)


@pytest.mark.parametrize(("convention", "where", "form"), MASKS)
def test_every_consumer_obeys_every_mask(named, tmp_path, convention, where, form):
    factory = named(convention, lambda: MaskedWalk(where, FORMS[form]))
    report = workbench.check_env(factory, steps=30)
    assert (report.findings, "env.mask" in report.checked) == ([], True)

    logs = workbench.record_dataset(factory, episodes=9)
    assert logs.masks.tolist() == [allowed_at(age) for age in logs.observations[:, -2]]

    report = train(tmp_path, **PPO)
    assert (report.findings, report.data["final_return"]) == ([], RETURN)


@pytest.mark.parametrize(
    ("form", "said"),
    [
        (lambda mask: np.array([*mask, True]), r"has 4 entries, but Discrete\(3\) has 3 choices"),
        (lambda mask: np.where(mask, 0, -1e9), "added to the logits"),
    ],
)
def test_an_unreadable_mask_is_refused_or_named_by_every_consumer(named, tmp_path, form, said):
    class Lenient(MaskedWalk):
        step = Walk.step

    factory = named("single", lambda: Lenient("info", form))
    report = workbench.check_env(factory, steps=30)
    assert (report.findings, list(report.not_checked)) == ([], ["env.mask"])
    with pytest.raises(workbench.WorkbenchError, match=said):
        workbench.record_dataset(factory)
    with pytest.raises(workbench.WorkbenchError, match=said):
        train(tmp_path, **PPO)


def test_a_mask_of_floats_that_is_empty_from_the_start_stops_a_run(named, tmp_path):
    class Stuck(Walk):
        def results(self):
            return super().results()[0], {"action_mask": np.zeros(3)}

    named("single", lambda: Stuck(DISCRETE))
    assert [finding.code for finding in train(tmp_path, **PPO).findings] == ["env.mask"]


@pytest.mark.parametrize(
    ("convention", "codes"), [("old Gym", []), ("same-step", ["train.restarted"])]
)
def test_a_resumed_sac_run_says_if_its_episodes_are_new(named, tmp_path, convention, codes):
    named(convention, lambda: Walk(BOX))
    report = resume(finish(job_for(tmp_path, **SAC)), total_steps=132)
    assert [finding.code for finding in report.findings] == codes
    assert report.data["final_return"] == RETURN
