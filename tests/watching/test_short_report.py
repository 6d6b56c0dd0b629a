"""A clean run ends with a few lines, which say only what matters to it."""

import runpy
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from scipy.signal import lfilter

import workbench
from benchmarks.mutations.cases import find_case
from tests.watching.parts import fit, mlp
from workbench.core.findings import Report
from workbench.watching.coverage import irrelevant_to_all
from workbench.watching.events import EpisodeEnd
from workbench.watching.returns import Returns


def gaps(report):
    return {code for codes, _ in report.summary().not_checked for code in codes.split(", ")}


def test_a_clean_ppo_takes_seven_short_lines(watched, capsys, monkeypatch, tmp_path):
    case = find_case("ppo_flat/healthy")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(case.script), *case.arguments])
    report = watched(lambda: runpy.run_path(str(case.script), run_name="__main__"))
    lines = capsys.readouterr().err.splitlines()
    starts = ["Like PPO", "Targets = GAE", "Return: ", "Page: http://", "  Start", "Verdict: pass"]
    assert [line[: len(start)] for line, start in zip(lines[1:], starts, strict=True)] == starts
    assert max(map(len, lines[1:])) <= 100
    assert {"target.stale", "watch.native"} <= report.not_checked.keys()


def test_a_critic_whose_rows_are_unknown_is_a_gap_and_a_policy_is_not(watched):
    critic = mlp(4, 2)

    def loss_of(step):
        states, rewards = torch.randn(2, 32, 4), torch.randn(32)
        target = rewards + 0.9 * critic(states[1]).amax(1).detach()
        chosen = critic(states[0]).gather(1, torch.randint(2, (32, 1)))[:, 0]
        return (chosen - target).pow(2).mean()

    assert gaps(watched(fit, loss_of, critic)) == {"value.target", "data.unreal", "target.stale"}


def test_in_a_joined_report_a_gap_matters_if_it_does_to_one():
    def made(unchecked, irrelevant):
        reasons = dict.fromkeys(unchecked, "why")
        return Report("watch", "", "cpu", not_checked=reasons, data={"irrelevant": [*irrelevant]})

    assert irrelevant_to_all([made("abc", "abc"), made("ab", "a")]) == ["a", "c"]


def trend_of(values):
    returns = Returns()
    for value in values:
        returns._see_episodes(EpisodeEnd(float(value)))
    return returns.figures(environments=1)


@pytest.mark.parametrize("count", [9, 30, 150, 3000])
def test_noise_is_seldom_taken_for_a_trend_and_a_rise_is_seen(count):
    noises = np.random.default_rng(count).exponential(10, (40, count))
    assert sum(trend_of(noise)["trend"] != "flat" for noise in noises) <= 1
    rise = np.linspace(0, 2000, count)
    assert {trend_of(noise + rise)["trend"] for noise in noises[:5]} == {"rose"}
    assert trend_of(noises[0] - rise)["trend"] == "fell"


def test_a_return_that_takes_off_only_at_the_end_has_risen():
    noise = np.random.default_rng(0).normal(10, 1, 300)
    figures = trend_of(noise + np.r_[np.zeros(200), np.geomspace(1, 400, 100)])
    assert figures["trend"] == "rose"
    assert figures["last_noise"] < figures["last"] / 2


def test_a_running_mean_of_noise_is_seldom_a_trend():
    noises = np.random.default_rng(0).normal(20, 10, (40, 400))
    means = lfilter(np.ones(20) / 20, 1, noises)[:, 20:]
    assert sum(trend_of(mean)["trend"] != "flat" for mean in means) <= 2


def test_a_peak_that_is_lost_is_told():
    figures = trend_of([10] * 40 + [100] * 40 + [10] * 20 + [float("nan")])
    assert (figures["trend"], figures["peak"], figures["count"]) == ("flat", 100, 100)
    assert trend_of([1, 2, 3]) == {
        "source": "environment",
        "count": 3,
        "mean": 2,
        "trend": "unknown",
    }


def test_short_episodes_that_end_first_are_no_rise(watched):
    def play():
        envs = gym.make_vec("CartPole-v1", 512, vectorization_mode="vector_entry_point")
        envs.reset(seed=0)
        for actions in np.random.default_rng(0).integers(2, size=(120, 512)):
            envs.step(actions)

    figures = watched(play).data["return"]
    assert (figures["trend"], figures["last"]) == ("flat", pytest.approx(22, abs=2))


def test_without_episodes_a_logged_return_serves(watched):
    def log():
        for step in range(20):
            values = {"reward_std": 9 - step, "reward": 1, "eval": {"episode_return": step}}
            workbench.log(values, step)

    trend = watched(log).summary().trend
    assert trend.startswith("Return (eval/episode_return): rose from 1.5 ± ")
