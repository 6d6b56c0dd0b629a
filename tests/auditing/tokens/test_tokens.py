"""Audits of samplers of tokens, and their live draws."""

import pickle
from functools import partial
from pathlib import Path

import pytest
import torch

import workbench
from tests.auditing.kernels.support import audit_here, errors
from tests.auditing.tokens import zoo
from workbench.auditing.live import RandomnessJob
from workbench.auditing.tokens.live import sampler_job
from workbench.core.errors import InputError, SettingError
from workbench.cuda.devices import choose_device
from workbench.samplers.settings import RandomnessSettings, SamplerSettings
from workbench.timing.contest.entrant import UntimedError
from workbench.timing.contest.samplers import SamplerEntrant
from workbench.timing.settings import TimingSettings

HERE = Path(__file__).parent
HF = {"temperature": 0.7, "top_k": 50, "top_p": 0.9}
NUCLEUS = {"top_p": 0.95}


def audit(sampler, **options):
    return workbench.audit(sampler, **{"draws": 300_000, "device": "cpu", "logits": True} | options)


def account(report):
    assert report.verdict == "pass", str(report)
    return next(found.evidence for found in report.findings if found.code == "sampler.tokens")


@pytest.mark.parametrize("cause", zoo.FAULTS)
def test_each_fault_fails_with_its_cause(cause):
    right, wrong, options = zoo.FAULTS[cause]
    report = audit(zoo.made(options, right, wrong), **options)
    assert len(errors(report)) == 1
    assert report.findings[0].evidence["cause"] == cause


@pytest.mark.parametrize("cause", ["top-k-long", "top-k-short", "top-p-long", "top-p-short"])
def test_bfloat16_does_not_excuse_a_cut_off_that_is_off_by_one(cause):
    right, wrong, options = zoo.FAULTS[cause]
    report = audit(zoo.made(options, right, wrong), dtype="bfloat16", **options)
    assert report.findings[0].evidence["cause"] == cause


@pytest.mark.parametrize(
    ("written", "order"),
    [
        ("keep_min(keep_p(keep_k", ["top-k", "top-p", "min-p"]),
        ("keep_p(keep_k(keep_min", ["top-k", "min-p", "top-p"]),
        ("keep_k(keep_min(keep_p", ["top-p", "top-k", "min-p"]),
    ],
)
def test_any_order_of_the_filters_passes_and_is_named(written, order):
    report = audit(zoo.made(zoo.USUAL, "keep_min(keep_p(keep_k", written), **zoo.USUAL)
    seen = account(report)
    assert (seen["orders"], seen["vocabulary"], seen["not_ruled_out"]) == ([order], 262_144, [])
    assert {"sampler.log-prob", "sampler.chosen-uniforms", "stream.duplicate"} <= {*report.checked}


@pytest.mark.parametrize(
    ("filters", "options"),
    [
        (HF, {"dtype": "bfloat16", "shape": (1, 4, 262_144)}),
        (HF, {}),
        ({"temperature": 1.5, "top_k": 0, "top_p": 1, "min_p": 0.1}, {"dtype": "float16"}),
        ({"temperature": 1, "top_k": 0, "top_p": 0.95}, {"dtype": "bfloat16"}),
        ({"temperature": 1, "top_k": 2, "top_p": 0.6}, {}),
    ],
)
def test_hugging_faces_processors_pass(filters, options):
    report = audit(partial(zoo.hugging_face, **filters), **filters, **options)
    assert account(report)["vocabulary"] == 262_144


def test_probabilities_masks_and_greedy_draws_pass():
    def masked(logits, mask):
        return zoo.hugging_face(logits.masked_fill(~mask, -torch.inf), top_k=5)

    account(audit(zoo.joint_numpy, logits=False, numpy=True, temperature=0.8, top_k=5, top_p=0.7))
    account(audit(masked, mask=True, **HF | {"top_k": 5}))
    greedy = audit(lambda logits: logits.argmax(-1), temperature=0, top_k=-1)
    assert account(greedy)
    assert "stream.frozen" in greedy.not_checked


@pytest.mark.parametrize(
    ("right", "wrong", "code", "words"),
    [
        ("sums = probs.cumsum(-1)", "sums = probs.cumsum(-1).bfloat16()", "sampler.tail", "coarse"),
        ("1)) * sums", "1, dtype=torch.bfloat16)) * sums", "sampler.tail", "coarse"),
        ("(1 - torch.rand", "(torch.rand", "sampler.impossible-action", "returns 0.0"),
        ("rand(*logits.shape[:-1], 1)", "rand(1)", "stream.duplicate", "same actions"),
        ("return tokens,", "return tokens.short(),", "sampler.out-of-range", "262,143"),
    ],
)
def test_the_other_probes_work_under_truncation(right, wrong, code, words):
    report = audit(zoo.made(NUCLEUS, right, wrong), **NUCLEUS)
    assert errors(report) == [code]
    assert words in report.findings[0].message


def test_a_log_probability_needs_the_temperature_but_not_the_filters():
    account(audit(zoo.made(HF, "kept.log_softmax", "tempered.log_softmax"), **HF))
    report = audit(zoo.made(HF, "kept.log_softmax", "logits.log_softmax"), **HF)
    assert errors(report) == ["sampler.log-prob"]
    assert "the temperature is missing" in report.findings[0].message


def test_a_sampler_of_limited_shapes_is_judged_at_those():
    def within(most, least=0):
        def sample(logits):
            assert least <= logits.shape[-1] <= most
            return zoo.hugging_face(logits)

        return sample

    assert account(audit(within(10_000), **HF))["vocabulary"] == 8192
    report = audit(within(1000, 1000), **HF, shape=(4, 8, 1000), draws=5000)
    assert (report.verdict, errors(report)) == ("inconclusive", [])
    assert report.data["enough"]["draws"] > 100_000


def test_kernels_are_audited_as_samplers_of_tokens():
    kernel = {"own": f"{HERE}/top_k.cu:sample", "shape": "32,32,16", "temperature": 0.8}
    account(audit_here(**kernel, top_k=5))
    assert audit_here(**kernel, top_k=4).findings[0].evidence["cause"] == "top-k-long"
    fused = {"own": f"{HERE}/gumbel_triton.py:sample", "logits": True, "dtype": "bfloat16"}
    account(audit_here(**fused, temperature=0.8, min_p=0.1))


@pytest.mark.parametrize(
    ("subject", "options", "words"),
    [
        (zoo.hugging_face, {"top_p": 0}, "would keep no token"),
        (zoo.hugging_face, {"top_p": 90}, "from 0 to 1"),
        (zoo.hugging_face, {"top_k": 0.5}, "whole number"),
        (zoo.hugging_face, {"temperature": -1}, "from 0 to 100"),
        (zoo.hugging_face, {"shape": (1, 1, 262_145)}, "to 262,144"),
        (zoo.hugging_face, {"top_k": 5, "kind": "gaussian"}, "categorical function or kernel"),
        ("workbench", {"min_p": 0.1}, "of your own"),
        ("workbench", {"shape": (1, 1, 65_537)}, "your own sampler of tokens"),
    ],
)
def test_a_bad_option_is_refused_by_name(subject, options, words):
    with pytest.raises(SettingError, match=words):
        workbench.audit(subject, **options)


def saved(folder, options, *edit):
    (file := folder / f"sampler{len(edit)}.py").write_text(zoo.edited(options, *edit))
    return {"own": f"{file}:sample", "logits": True, "device": "cpu", **options}


def after(draws, job):
    while job.draws < draws:
        job.advance()
    return job.snapshot()


def test_live_draws_are_judged_by_rank_in_small_snapshots(tmp_path):
    healthy, broken = saved(tmp_path, HF), saved(tmp_path, HF, *zoo.FAULTS["top-p-long"][:2])
    sizes = {"vocabulary": 64, "agents": 1024}
    assert after(200, sampler_job(SamplerSettings(**healthy, **sizes))).report.verdict == "pass"
    failed = after(8, sampler_job(SamplerSettings(**broken, **sizes))).report
    assert "one token too many" in failed.findings[0].message
    large = after(3, sampler_job(SamplerSettings(**healthy, vocabulary=262_144)))
    assert (large.report.verdict, large.bins.edges[-1]) == ("inconclusive", 262_144)
    assert len(pickle.dumps(large)) < 20_000


def test_the_randomness_view_draws_tokens_that_are_sure_to_be_kept(tmp_path):
    options = saved(tmp_path, {"top_k": 3, "top_p": 0.9})
    snapshot = after(500, RandomnessJob(RandomnessSettings(**options)))
    assert (snapshot.shape[2], snapshot.report.findings) == (3, [])
    with pytest.raises(InputError, match="no stream"):
        RandomnessJob(RandomnessSettings(**options | {"top_k": 1}))


def test_a_race_gives_no_row_that_is_shorter_than_top_k(tmp_path):
    settings = TimingSettings(**saved(tmp_path, {"top_k": 100}))
    entrant = SamplerEntrant(settings, choose_device("cpu"), None, None)
    with pytest.raises(UntimedError, match="top-k"):
        entrant.enter(entrant.sizes[0], "mine")
    assert entrant.enter(entrant.sizes[1], "mine")[0].name == "mine"
