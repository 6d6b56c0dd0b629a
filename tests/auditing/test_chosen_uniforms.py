import linecache
import random
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import workbench
from tests.auditing import rare_faults as rare
from tests.auditing import zoo
from workbench.auditing.chosen_uniforms.search import try_chosen_uniforms
from workbench.auditing.evidence import Evidence
from workbench.auditing.settings import AuditSettings
from workbench.auditing.subjects.base import MisbehavedError
from workbench.auditing.subjects.generators import Generators
from workbench.auditing.subjects.numbers import WORDS, Chosen, RandomNumbers
from workbench.auditing.subjects.opening import open_subject
from workbench.cuda.devices import choose_device
from workbench.cuda.seeds import seeded

CODE = "sampler.chosen-uniforms"


def search(function, size=(2, 4, 5), draws=10**8, seed=0, device="cpu", **options):
    """Makes the search alone, after one ordinary call as in an audit."""
    values = {"own": "a function", "draws": draws, "seed": seed, "device": device, **options}
    settings, evidence = AuditSettings.from_values(values), Evidence()
    with seeded(seed):
        subject = open_subject(settings, choose_device(device), function)
        subject.check_log_probs(*size)
        list(try_chosen_uniforms(subject, size, settings, evidence))
    return evidence


def line_of(finding):
    return linecache.getline(finding.where.file, finding.where.line)


@pytest.mark.parametrize("name", rare.UNIFORMS)
def test_a_fault_at_zero_is_found_with_every_generator_and_its_twin_is_left_alone(name):
    uniforms = rare.UNIFORMS[name]
    found = search(partial(rare.stops_at_zero, uniforms=uniforms), draws=1).rare
    assert found.code == "sampler.impossible-action"
    assert f"when {name.partition(',')[0]} returns 0.0" in found.message
    assert (found.evidence["uniform"], found.evidence["row"][0]) == (0, 0)
    assert found.where.file == rare.__file__
    assert "can return exactly 0" in found.fix
    twin = search(partial(rare.passes_zero, uniforms=uniforms), draws=400_000)
    assert (twin.rare, twin.checked) == (None, [CODE])


@pytest.mark.parametrize("seed", range(3))
def test_an_audit_fails_it_on_every_seed_and_says_where_and_how_often(seed):
    report = workbench.audit(rare.stops_at_zero, draws=1, seed=seed, device="cpu")
    finding = report.findings[0]
    assert (report.verdict, finding.code) == ("fail", "sampler.impossible-action")
    assert "uniforms(shape)" in line_of(finding)
    assert "once in 17,000,000" in finding.message


@pytest.mark.parametrize(
    ("name", "bits"), [("torch.rand, float16", 11), ("Generator.random", 24), ("random.random", 53)]
)
def test_the_chance_is_that_of_the_generator(name, bits):
    found = search(partial(rare.stops_at_zero, uniforms=rare.UNIFORMS[name])).rare
    assert found.evidence["chance"] == 2**-bits


@pytest.mark.parametrize(
    ("function", "code", "line", "advice"),
    [
        (rare.falls_back_on_the_first, "sampler.impossible-action", "torch.rand", "own sum"),
        (rare.rounds_up_to_one, "sampler.out-of-range", "astype", "narrower type"),
        (
            partial(rare.passes_zero, uniforms=lambda shape: 1 - torch.rand(shape)),
            "sampler.out-of-range",
            "1 - torch.rand",
            "fall back on the last action",
        ),
        (rare.open_intervals, "sampler.out-of-range", "torch.rand", "one end of its interval"),
        (rare.reads_past_the_end, "kernel.crash", "gather", "exactly 0"),
        (
            partial(rare.race, exponentials=lambda p: p.new_empty(p.shape).half().exponential_()),
            "sampler.impossible-action",
            "exponential_",
            "exactly 0",
        ),
        (
            partial(
                rare.race, exponentials=lambda p: rare.at_import.standard_exponential(p.shape, "f")
            ),
            "sampler.impossible-action",
            "standard_exponential",
            "exactly 0",
        ),
    ],
)
def test_other_faults_come_with_their_line_and_advice_that_fits(function, code, line, advice):
    found = search(function).rare
    assert found.code == code
    assert line in line_of(found)
    assert advice in found.fix


def test_a_hang_is_reported_with_its_number(monkeypatch):
    monkeypatch.setattr("workbench.auditing.subjects.function_trials._HANG_SECONDS", 0.3)
    found = search(rare.never_leaves_zero).rare
    assert (found.code, found.evidence["uniform"]) == ("kernel.hang", 0)


@pytest.mark.parametrize("function", rare.HEALTHY)
def test_healthy_samplers_survive_the_ends(function):
    evidence = search(function, (2, 2, 5), 1_000_000)
    assert (evidence.rare, evidence.checked) == (None, [CODE])


def test_with_two_actions_gumbel_max_still_passes_and_a_search_is_still_caught():
    assert search(rare.gumbel_max, (2, 4, 2)).rare is None
    assert search(rare.stops_at_zero, (2, 4, 2)).rare


def test_a_fault_that_comes_by_chance_is_not_blamed_on_a_number():
    def now_and_then(probs):
        strays = torch.randint(500, probs.shape[:2]) == 0
        return torch.where(strays, -1, rare.passes_zero(probs))

    assert not any(search(now_and_then, (8, 16, 5), 400_000, seed).rare for seed in range(3))


def test_a_sampler_that_always_goes_wrong_is_left_to_the_statistics():
    evidence = search(lambda probs: rare.passes_zero(probs) + 5)
    assert (evidence.rare, evidence.not_checked) == (None, {CODE: "it goes wrong without them."})


def test_a_changed_input_is_not_blamed_on_a_number():
    with pytest.raises(MisbehavedError, match="changes its input"):
        search(lambda probs: (probs.cumsum_(-1) <= torch.rand(2, 4, 1) * probs[..., -1:]).sum(-1))


def test_the_logarithm_of_zero_in_box_muller_is_found():
    report = workbench.audit(rare.box_muller, kind="gaussian", draws=1, device="cpu")
    assert report.findings[0].code == "sampler.out-of-range"
    assert "torch.rand_like returns 0.0" in report.findings[0].message
    assert search(rare.box_muller_without_zero, kind="gaussian").rare is None


def test_a_number_that_spoils_the_state_for_good_ends_the_audit():
    noise = torch.zeros(2, 4, 3)

    def drifting(mean, log_std):
        return mean + noise.mul_(0.85).add_(rare.box_muller(0 * mean, log_std))

    with pytest.raises(MisbehavedError, match=r"returns 0\.0.*Every later call"):
        search(drifting, (2, 4, 3), kind="ou")


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_where_no_number_can_be_chosen_the_report_says_so():
    @torch.jit.script
    def scripted(probs):
        return (probs / torch.empty_like(probs).exponential_()).argmax(-1)

    for function in (scripted, zoo.categorical):
        assert "no number that can be chosen" in search(function).not_checked[CODE]


def test_a_compiled_sampler_is_searched_and_stays_compiled():
    graphs, runs = [], []

    def backend(graph, _):
        graphs.append(graph)
        return lambda *inputs: runs.append(1) or graph(*inputs)

    compiled = torch.compile(rare.stops_at_zero, backend=backend)
    assert search(compiled).rare
    compiled(torch.full((2, 4, 5), 0.2))
    assert (len(graphs), len(runs)) == (1, 2)


def test_the_search_leaves_no_trace():
    def traces():
        methods = np.random.rand, np.random.Generator.random, random.Random.random, random.random
        return torch.rand(1).item(), np.random.random(), random.random(), *methods

    def after(searches):
        settings = AuditSettings.from_values({"own": "a function", "draws": 1, "device": "cpu"})
        with seeded(0):
            for uniforms in searches:
                function = partial(rare.stops_at_zero, uniforms=uniforms)
                subject = open_subject(settings, choose_device("cpu"), function)
                list(try_chosen_uniforms(subject, (2, 2, 5), settings, Evidence()))
            return traces()

    names = "torch.rand", "np.random.rand", "random.random"
    assert after([]) == after([rare.UNIFORMS[name] for name in names])


@given(
    word=st.integers(0, WORDS - 1) | st.just(WORDS - 1),
    number=st.integers(0, 11),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32, torch.float64]),
)
def test_just_one_number_is_replaced_and_stays_in_its_range(word, number, dtype):
    def draw():
        with seeded(1):
            return torch.cat([torch.empty(6, dtype=dtype).uniform_(1, 2) for _ in range(2)])

    generators, usual = Generators(RandomNumbers(), for_card=False), draw()
    with generators.choosing(Chosen(number, word)):
        drawn = draw()
    assert 1 <= drawn[number] == generators.numbers.replaced.value < 2
    usual[number] = drawn[number]
    assert torch.equal(drawn, usual)


@pytest.mark.gpu
def test_a_gpus_uniforms_are_chosen_too():
    uniforms = partial(torch.rand, device="cuda")
    assert search(partial(rare.stops_at_zero, uniforms=uniforms), device="cuda").rare
    assert not search(partial(rare.passes_zero, uniforms=uniforms), device="cuda").rare
