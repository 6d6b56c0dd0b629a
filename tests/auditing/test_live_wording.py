"""The live views describe a fault in the terms of the sampler that has it."""

from contextlib import closing

import pytest

from workbench.auditing.live import RandomnessJob, SamplerJob
from workbench.core.errors import SettingError
from workbench.samplers.settings import RandomnessSettings, SamplerSettings

CODE = """\
import torch

def wide(mean, log_std):
    return mean + 3 * log_std.exp() * torch.randn_like(mean)

def broken(mean, log_std):
    return mean * torch.nan

def greedy(probs):
    return probs.argmax(-1)
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "mine.py").write_text(CODE)
    return tmp_path / "mine.py"


def first_fault(job):
    with closing(job):
        while (report := job.snapshot().report).verdict != "fail":
            assert job.draws < 20_000
            job.advance()
    return f"{report.findings[0].message} {report.findings[0].fix}"


@pytest.mark.parametrize(
    ("kind", "settings"), [(SamplerJob, SamplerSettings), (RandomnessJob, RandomnessSettings)]
)
@pytest.mark.parametrize(
    ("name", "words"), [("wide", "log_std, not std"), ("broken", "are not finite")]
)
def test_a_continuous_sampler_is_not_told_of_bins(script, kind, settings, name, words):
    assert words in first_fault(kind(settings(own=f"{script}:{name}", kind="gaussian")))


def test_a_sampler_that_never_varies_is_not_told_of_logits(script):
    assert "an argmax" in first_fault(SamplerJob(SamplerSettings(own=f"{script}:greedy")))


@pytest.mark.parametrize("option", [{"kind": "gaussian"}, {"mask": True}])
def test_an_option_left_from_another_function_is_refused_and_is_no_fault(script, option):
    with pytest.raises(SettingError, match="takes one argument") as refusal:
        SamplerJob(SamplerSettings(own=f"{script}:greedy", **option))
    assert refusal.value.setting in option


def test_the_first_draws_claim_no_bound_on_correlation():
    with closing(RandomnessJob(RandomnessSettings())) as job:
        job.advance()
        assert job.snapshot().summary.endswith("any correlation could still be chance.")
