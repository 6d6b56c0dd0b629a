"""The user's sampler or environment is raced fairly, and spoils no other's time."""

import json
import re
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from workbench.core.errors import InputError
from workbench.core.job import start_job
from workbench.cuda.devices import cpu_backend
from workbench.timing import settings as timing_settings
from workbench.timing.contest import job as contest_job
from workbench.timing.contest.answer import NOISY, SAME, judged
from workbench.timing.contest.environments import Player
from workbench.timing.contest.samplers import sampler_rivals
from workbench.timing.contest.standing import Standing
from workbench.timing.results import CaseResult, Timing, validation_remark
from workbench.timing.settings import BenchSettings, TimingSettings

USERS_FILE = """
import ctypes, sys, time
import gymnasium, torch

def good(probs):
    return torch.multinomial(probs.flatten(0, 1), 1).view(probs.shape[:2])

def is_third_size(probs):
    return probs.shape == (10, 100, 4)

def sleepy(probs):
    time.sleep(0.02 * (probs.shape == (10, 10, 4)))
    return good(probs)

def greedy(probs):
    return probs.argmax(-1)

def in_place(probs):
    if is_third_size(probs):
        probs.cumsum_(-1)
    return good(probs)

def raises(probs):
    assert not is_third_size(probs), "too many"
    return good(probs)

def overruns(probs):
    return good(probs) + 4 * is_third_size(probs)

def crashes(probs):
    if is_third_size(probs):
        ctypes.string_at(0)
    return good(probs)

def hangs(probs):
    while probs.shape == (10, 100, 4): pass
    return good(probs)

callers = set()
def spy(probs):
    callers.add(sys._getframe(1).f_code.co_name)
    return good(probs)

def gaussian(mean, log_std):
    return torch.normal(mean, log_std.exp())

def make(num_envs):
    return gymnasium.make_vec("CartPole-v1", num_envs)

class Slow(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))

    def step(self, action):
        time.sleep(0.02)
        return super().step(action)
"""
QUICK = {"rounds": 3, "threads": 1, "device": "cpu", "max_elements": 4000}


@pytest.fixture
def mine(tmp_path, monkeypatch):
    (tmp_path / "my.py").write_text(USERS_FILE)
    monkeypatch.setattr(timing_settings, "QUICK_AUDIT_SECONDS", 0.3)
    monkeypatch.setattr("sys.argv", [""])
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path / "my.py"


def raced(target, start=contest_job.ContestJob, **values):
    """Returns the final standing. By default, even the user's code runs in this process."""
    with closing(start(TimingSettings.of_target(target, QUICK | values))) as job:
        while not job.finished:
            job.advance()
        snapshot = job.snapshot()
    rivals = {"workbench", "Gymnasium" if snapshot.standing.kind == "environment" else "torch"}
    for result in snapshot.results:  # Whatever the subject does, the others are timed.
        assert rivals <= {each.contender.split()[0] for each in result.timings if each.median > 0}
    return snapshot.standing, snapshot.report


def timing(name, median, spread=0.02):
    return Timing(name, "CPU", median, median * (1 - spread), median * (1 + spread), median)


@pytest.mark.parametrize(
    ("ratios", "words"),
    [
        ([1, 1.05, 2.3, 2.3], "is 2.3 times slower than torch's cumulative sum from 1,000 to 10,000 rows of 4 actions, and about the same from 10 to 100 rows"),  # noqa: E501
        ([0.5, 0.25, 0.1], "is 2.0 to 10 times faster than torch's cumulative sum from 10 to 1,000 rows of 4 actions"),  # noqa: E501
        ([3, 0.95], "is about the same speed as torch's cumulative sum at 100 rows of 4 actions, and 3.0 times slower at 10 rows"),  # noqa: E501
    ],
)  # fmt: skip
def test_the_answer_is_one_sentence_about_the_measurements(ratios, words):
    standing = Standing("my.py:f", "f", "categorical")
    for power, ratio in enumerate(ratios):
        case = standing.case((10**power, 10, 4))
        timings = timing("f", ratio), timing("torch cumsum", 1)
        standing.results.append(CaseResult(case.work, case.sweeps, timings, size=case.size))
    assert standing.answer == f"f {words}."


@given(*[st.floats(1e-6, 1)] * 2, *[st.floats(0, 0.9)] * 2)
def test_a_difference_is_claimed_only_beyond_the_noise(own, other, spread, other_spread):
    own, other = timing("", own, spread), timing("", other, other_spread)
    word, ratio = judged(own, other)
    assert ratio == pytest.approx(max(own.median / other.median, other.median / own.median))
    holds = {
        "faster": own.high < other.low and ratio > 1.1,
        "slower": other.high < own.low and ratio > 1.1,
        SAME: ratio < 1.5,
        NOISY: max(own.low, other.low) <= min(own.high, other.high),
    }
    assert holds[word]


@pytest.mark.parametrize(("unchecked", "said"), [(0.3, "70% in small"), (0.6, "")])
def test_a_baseline_that_mostly_validates_is_named(unchecked, said):
    timings = timing("Categorical", 1), timing("Categorical, no checks", unchecked)
    remark = validation_remark([CaseResult("small", {}, timings)])
    assert (said in remark, bool(remark)) == (True, bool(said))


@pytest.mark.parametrize("options", [{}, {"logits": True}, {"logits": True, "mask": True}])
def test_the_rivals_do_the_subjects_work(options):
    settings = TimingSettings.from_values({"own": "my.py:f", **options})
    for rival in sampler_rivals((100, 100, 5), settings, cpu_backend()):
        shares = np.bincount(np.asarray(rival.call()).ravel(), minlength=5)[:5] / 10_000
        np.testing.assert_allclose(shares, 0.2, atol=0.02, err_msg=rival.name)


def test_the_users_own_call_is_on_the_clock(mine):
    standing, report = raced(f"{mine}:spy")
    assert "batch" in __import__("audited_my").callers
    assert [result.timings[0].contender for result in standing.results] == ["my.py:spy"] * 3
    assert (report.verdict, report.data["wrong"]) == ("pass", False)
    assert report.data["answer"].startswith("my.py:spy is ")


@pytest.mark.parametrize(
    ("name", "code", "why"),
    [
        ("in_place", "sampler.changes-input", "it changes its input"),
        ("raises", "kernel.crash", "it raised AssertionError: too many"),
        ("overruns", "sampler.out-of-range", "it returned an action that does not exist"),
    ],
)
def test_a_fault_at_one_size_costs_only_that_size(mine, name, code, why):
    standing, report = raced(f"{mine}:{name}")
    assert [result.untimed for result in standing.results] == ["", "", why]
    assert (report.findings[0].code, report.findings[0].where.file) == (code, str(mine))


def test_a_slow_sampler_is_spared_the_larger_sizes(mine, monkeypatch):
    monkeypatch.setattr(contest_job, "SLOW_SECONDS", 0.015)
    standing, report = raced(f"{mine}:sleepy")
    assert re.fullmatch(r"too slow, with .* for a call at 10×10×4", standing.results[2].untimed)
    assert report.verdict == "pass"


@pytest.mark.parametrize("target", ["{}:greedy", "softmax-twice", "unchecked"])
def test_a_wrong_sampler_is_marked(mine, target):
    standing, report = raced(target.format(mine))
    assert standing.results[0].timings[0].contender.endswith(" (wrong)")
    assert (" is wrong (" in report.data["answer"], report.verdict != "pass") == (True, True)


def test_an_emulated_kernel_has_no_time():
    standing, report = raced("skips-a-write")
    assert all("emulated" in result.untimed for result in standing.results)
    assert "skips-a-write" not in json.dumps(report.data["results"])
    assert "was not timed: without a GPU" in report.data["answer"]


def test_host_code_is_audited_but_has_no_time():
    standing, report = raced("tests/auditing/hosted/cuda_c_kernels/constant_table.py:sample")
    assert "stream.frozen" in report.checked
    assert all("emulated" in result.untimed for result in standing.results)
    with pytest.raises(InputError, match="cannot be timed without one"):
        raced("tests/inspecting/numba_walk.py:Walk")


def test_a_continuous_sampler_races_torchs_normal(mine):
    standing, _ = raced(f"{mine}:gaussian", kind="gaussian", shape="8,4,2")
    assert "torch's randn at 32 rows of 2 components" in standing.answer


def test_an_environment_is_timed_at_the_sizes_that_it_takes(mine):
    standing, _ = raced(f"{mine}:make")
    assert [result.sweeps for result in standing.results] == [
        {"environments": n} for n in (16, 256)
    ]
    standing, report = raced(f"{mine}:Slow")
    assert standing.results[0].timings[0].median > 0.02
    assert "slower than Gymnasium's CartPole at 1 environment." in report.data["answer"]


def test_only_an_environments_step_is_on_the_clock(monkeypatch):
    import gymnasium

    player, now = Player(env := gymnasium.make("CartPole-v1"), 0), [0.0]
    step, read = env.step, player.foreign.mask_reader.read
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    env.step = lambda action: now.append(now.pop() + 1) or step(action)
    player.foreign.mask_reader.read = lambda *given: now.append(now.pop() + 100) or read(*given)
    assert player.contender("", cpu_backend()).per_call(50) == 1


@pytest.mark.parametrize(
    ("name", "code", "line"), [("crashes", "crash", 32), ("hangs", "hang", 36)]
)
def test_the_others_are_timed_after_it_ends_its_process(mine, name, code, line):
    standing, report = raced(f"{mine}:{name}", start_job, timeout=8, max_elements=20_000)
    assert [bool(result.untimed) for result in standing.results] == [False, False, True, True]
    assert (report.findings[0].code, report.findings[0].where.line) == (f"kernel.{code}", line)


def test_the_command_answers_and_writes_its_plots(cli, mine):
    files = "--json", "r.json", "--html", "r.html"
    done = cli("bench", "my.py:greedy", "--set", "max_elements=400", "--set", "rounds=3", *files)
    answer = json.loads(mine.with_name("r.json").read_text())["data"]["answer"]
    assert (done.returncode, answer in done.stdout) == (1, True)
    page = mine.with_name("r.html").read_text()
    assert ("my.py:greedy (wrong) on CPU" in page, page.count('<div class="plot"')) == (True, 1)


@pytest.mark.parametrize(
    ("target", "words"),
    [("softmax-twic", "Did you mean"), ("nothing", "no environment"), ("{}:absent", "It defines")],
)
def test_a_wrong_target_is_refused(mine, target, words):
    with pytest.raises(InputError, match=words):
        contest_job.ContestJob(BenchSettings.of_target(target.format(mine), {}))
