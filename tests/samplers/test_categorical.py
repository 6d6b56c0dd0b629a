import copy
import dataclasses
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import special, stats

import workbench
from tests import references
from tests.support import SEEDED
from workbench.cuda.cpu import cpu_threads
from workbench.cuda.devices import cpu_backend
from workbench.cuda.launch import Control, Launch
from workbench.cuda.signature import Array
from workbench.samplers.categorical import categorical_kernel

WIDTHS = [1, 2, 3, 4, 5, 18, 64, 65, 1000, 65_536]
ODD_VALUES = [0.5, 0.0, -0.0, -1.0, 1e-30, 1e-44, 3e38, -3e38, np.inf, -np.inf, np.nan, -np.nan]


def sampler(seed=0):
    return workbench.Sampler(seed, "cpu")


def sparse_rows(rows, width, seed=0):
    """Zeros anywhere, weights of many sizes, and no row that sums to 1."""
    random = np.random.default_rng(seed)
    weights = random.random((rows, width)) ** 4 * (random.random((rows, width)) < 0.6)
    weights[np.arange(rows), random.integers(width, size=rows)] += 0.1
    return torch.from_numpy(weights).float()


def choose(rows, words, logits=False):
    width = rows.shape[-1]
    product = categorical_kernel(width, logits=logits)
    kernel = dataclasses.replace(
        product,
        source=Path(__file__).with_name("chosen_word.cu"),
        function="choose",
        arguments=(*product.arguments[1:3], Array("words", torch.int32), product.arguments[-1]),
        faults=False,
        shortcut=None,
    )
    actions = torch.empty(len(rows), dtype=torch.int32)
    signed = torch.from_numpy(np.asarray(words, dtype=np.uint32).view(np.int32))
    Launch(kernel, cpu_backend(), [len(rows)], width=width)(rows.contiguous(), signed, actions)
    return actions


@pytest.mark.parametrize("width", WIDTHS)
def test_each_draw_is_the_inverse_cdf_of_its_own_philox_word(width):
    probs = sparse_rows(min(3000, 2_000_000 // width), width)
    ours = sampler(11)
    for launch in range(3):
        actions = ours.sample(probs)
        assert actions.dtype == torch.int32
        references.assert_inverse_cdf(actions, probs, references.words(len(probs), 11, launch))


def test_seeded_results_never_change():
    ours = sampler(2024)
    narrow = ours.sample(torch.tensor([0.1, 0.2, 0.3, 0.4]).expand(12, 4))
    wide = ours.sample(logits=torch.linspace(0, 3, 1000).expand(6, 1000))
    assert [narrow.tolist(), wide.tolist()] == [
        [3, 1, 3, 0, 2, 2, 3, 2, 2, 0, 3, 0],
        [633, 856, 752, 498, 633, 42],
    ]


@pytest.mark.parametrize("width", [4, 100])
@pytest.mark.parametrize("temperature", [1.0, 0.3, 5.0])
@pytest.mark.parametrize("name", ["probs", "logits"])
def test_logits_mask_and_temperature(width, temperature, name):
    probs = sparse_rows(2000, width)
    mask = (sparse_rows(2000, width, seed=1) > 0) | (probs == probs.amax(-1, keepdim=True))
    values = probs if name == "probs" else probs.log() + 7
    actions = sampler().sample(**{name: values}, mask=mask, temperature=temperature)
    wanted = probs.double() ** (1 / temperature) * mask
    references.assert_inverse_cdf(actions, wanted, references.words(2000, 0))


@pytest.mark.parametrize("logits", [False, True])
@pytest.mark.parametrize("width", [2, 4, 18, 64, 65, 1000])
def test_no_word_at_any_end_or_boundary_gives_an_impossible_action(width, logits):
    probs = sparse_rows(40, width)
    probs[0], probs[1], probs[2] = 0.333, 0, 0
    probs[0, -1], probs[1, 0], probs[2, -1] = 0, 1, 1e-42
    ends = (probs.double().cumsum(-1) / probs.double().sum(-1, keepdim=True)).numpy() * 2**32
    edges = np.pad(ends[:, :: 1 + width // 20], ((0, 0), (1, 1)), constant_values=(0, 2**32))
    words = np.clip(edges[..., None] + [-300, -17, -2, -1, 0, 1, 2, 17, 300], 0, 2**32 - 1)
    rows = probs.repeat_interleave(words[0].size, 0)
    actions = choose(rows.log() if logits else rows, words.ravel(), logits)
    references.assert_inverse_cdf(actions, rows, words.ravel())


@SEEDED
@given(
    arrays(np.float32, (3, 5), elements=st.floats(0, 2.0**127, width=32)).filter(
        lambda rows: rows.any(-1).all()
    ),
    st.lists(st.sampled_from([0, 2**32 - 1]) | st.integers(0, 2**32 - 1), min_size=3, max_size=3),
)
def test_any_finite_row_and_any_word(rows, words):
    references.assert_inverse_cdf(choose(torch.from_numpy(rows), words), rows, words)


def test_thousands_of_rare_actions_keep_their_share_behind_a_likely_one():
    # A float32 running sum would absorb each of these without a trace.
    row = torch.full((65_536,), 1e-8)
    row[0] = 1
    middles = (1 + (np.arange(0, 65_535, 4000) + 0.5) * 1e-8) / (1 + 65_535e-8)
    actions = choose(row.expand(len(middles), -1), middles * 2**32)
    assert actions.tolist() == list(range(1, 65_536, 4000))


def test_frequencies_fit_with_more_than_1024_agents():
    probs = torch.tensor([0.333, 0.333, 0.333, 0]).expand(100, 5000, 4)
    counts = torch.bincount(sampler().sample(probs).flatten(), minlength=4)
    assert counts[3] == 0
    assert stats.chisquare(counts[:3]).pvalue > 0.001


@pytest.mark.parametrize("width", [4, 100])
def test_argmax_takes_the_first_allowed_peak_and_draws_nothing(width):
    logits = -(sparse_rows(500, width) * 8).round()
    mask = sparse_rows(500, width, seed=1) > 0
    ours = sampler()
    wanted = logits.masked_fill(~mask, -torch.inf).argmax(-1)
    assert torch.equal(ours.sample(logits=logits, mask=mask, argmax=True).long(), wanted)
    assert ours.state_dict()["counter"] == 0


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (7,), (2, 3, 4, 5)])
def test_any_leading_shape(shape):
    probs = sparse_rows(int(np.prod(shape)), 4).reshape(*shape, 4)
    actions = sampler().sample(probs)
    assert actions.shape == shape
    assert torch.equal(actions.flatten(), sampler().sample(probs.reshape(-1, 4)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_float_types(dtype):
    probs = sparse_rows(1000, 4).to(dtype)
    references.assert_inverse_cdf(
        sampler().sample(probs), probs.double(), references.words(1000, 0)
    )


@pytest.mark.parametrize("width", [4, 100])
def test_float64_beyond_the_range_and_precision_of_float32(width):
    probs, words = sparse_rows(300, width).double(), references.words(300, 0)
    for scale in (1e-310, 1e-60, 1e300):
        references.assert_inverse_cdf(sampler().sample(probs * scale), probs * scale, words)
    actions = sampler().sample(logits=probs * 5 + 1e9)
    references.assert_inverse_cdf(actions, special.softmax(probs.numpy() * 5, -1), words)


def test_views_arrays_lists_and_gradients_read_like_the_plain_tensor():
    probs = sparse_rows(60, 4).reshape(6, 10, 4)
    wanted = sampler().sample(probs)
    forms = [
        probs.permute(2, 1, 0).contiguous().permute(2, 1, 0),
        probs.repeat_interleave(2, -1)[..., ::2],
        probs.clone().requires_grad_() * 1,
        probs.numpy()[::-1].copy()[::-1],
        probs.numpy().astype(">f4"),
        probs.tolist(),
    ]
    assert all(torch.equal(sampler().sample(form), wanted) for form in forms)


def test_results_do_not_depend_on_the_number_of_threads():
    probs = sparse_rows(100_003, 4)
    with cpu_threads(3):
        several = sampler().sample(probs)
        probs[[90_000, 50_001]] = 0
        with pytest.raises(ValueError, match="row 50001 "):
            sampler().sample(probs)
    assert torch.equal(several, sampler().sample(sparse_rows(100_003, 4)))


def test_results_are_the_callers_unless_out_is_given():
    ours, probs = sampler(), torch.ones(200, 4)
    first = ours.sample(probs)
    kept = first.clone()
    assert not torch.equal(ours.sample(probs), kept)
    assert torch.equal(first, kept)
    for out in (torch.zeros(200).int(), torch.zeros(200).long(), torch.zeros(200, 2).int()[:, 0]):
        version = out._version
        assert sampler().sample(probs, out=out) is out
        assert torch.equal(out.int(), kept)
        assert out._version > version


def test_a_copy_carries_on_from_the_same_place():
    ours, probs = sampler(2**64 - 1), torch.ones(200, 4)
    with torch.inference_mode():
        ours.sample(probs)
    restored = workbench.Sampler(device="cpu")
    restored.load_state_dict(ours.state_dict())
    copies = [restored, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))]
    wanted = ours.sample(probs)
    assert all(torch.equal(other.sample(probs), wanted) for other in copies)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("width", [4, 100])
@pytest.mark.parametrize(
    ("name", "where", "value", "problem"),
    [
        ("probs", 1, np.nan, "holds NaN"),
        ("probs", -1, -np.nan, "holds NaN"),
        ("probs", 0, -1e-20, r"holds a negative probability \(-1e-20\)"),
        ("probs", 2, np.inf, "holds an infinite"),
        ("probs", slice(None), 0, "allows no action"),
        ("logits", 3, -np.nan, "holds NaN"),
        ("logits", 0, np.inf, "holds an infinite"),
        ("logits", slice(None), -np.inf, "allows no action"),
    ],
)
def test_an_invalid_row_is_named(dtype, width, name, where, value, problem):
    values = torch.ones(3, 100, width, dtype=dtype)
    values[0, 0, 0] = -0.0
    ours = sampler()
    ours.sample(**{name: values})
    values[1, 42, where] = values[2, 9, where] = value
    with pytest.raises(ValueError, match=rf"In {name}, row 142 \(index \[1, 42\]\) {problem}"):
        ours.sample(**{name: values})
    assert ours.sample(torch.eye(width)[2]) == 2


def test_masks_broadcast_and_hide_whatever_they_cover():
    logits = torch.tensor([torch.nan, 0, torch.inf, -1e30]).expand(5, 7, 4)
    assert (sampler().sample(logits=logits, mask=[0, 1, 0, 0]) == 1).all()
    with pytest.raises(ValueError, match=r"row 0 .* allows no action"):
        sampler().sample(logits=logits, mask=torch.zeros(4, dtype=torch.bool))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"probs": None}, "either probs or logits"),
        ({"logits": torch.ones(2, 4)}, "either probs or logits"),
        ({"probs": torch.ones(2, 4, dtype=torch.int64)}, "must hold floats"),
        ({"probs": torch.tensor(1.0)}, "last axis"),
        ({"probs": torch.ones(2, 0)}, "last axis"),
        ({"probs": torch.ones(65_537)}, "from 1 to 65,536"),
        ({"probs": [[1, 2], [3]]}, "array of numbers"),
        ({"probs": torch.ones(2, 4, device="meta")}, "probs is on meta"),
        ({"probs": torch.ones(1).expand(2**30, 65_536)}, r"would need about 281,475.0 GB"),
        ({"mask": torch.ones(3, dtype=torch.bool)}, r"does not broadcast to \[2, 4\]"),
        ({"mask": torch.tensor([0, -torch.inf, 0, 0])}, "expected bool"),
        ({"probs": torch.ones(2, 4).to_sparse()}, "to_dense"),
        ({"out": torch.zeros(1, dtype=torch.int32).expand(2)}, "expanded view"),
        ({"temperature": 0}, "argmax=True"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"temperature": "hot"}, "temperature must be"),
        ({"out": torch.zeros(2)}, "out must be a torch.int32"),
        ({"out": torch.zeros(3, dtype=torch.int32)}, r"out has shape \[3\]; expected \[2\]"),
    ],
)
def test_a_wrong_argument_is_named(arguments, message):
    with pytest.raises(workbench.WorkbenchError, match=message):
        sampler().sample(**{"probs": torch.ones(2, 4), **arguments})


@pytest.mark.parametrize(
    "mask",
    [
        [0, 0, -(10**9), -(10**9)],
        torch.tensor([0, -1, 0, 0], dtype=torch.int8),
        torch.tensor([[1, 1, 1, 1], [0, 0, 0, -(2**63)]]),
        np.uint32([0, 0, 10**9, 10**9]),
    ],
)
def test_an_additive_integer_mask_is_refused_before_any_draw(mask):
    ours = sampler()
    with pytest.raises(workbench.WorkbenchError, match="added to the logits, pass `mask == 0`"):
        ours.sample(logits=torch.zeros(2, 4), mask=mask)
    assert ours.state_dict()["counter"] == 0


@SEEDED
@given(
    st.lists(st.integers(0, 127), min_size=4, max_size=4).filter(any),
    st.sampled_from(["i1", "u1", "i2", "u2", "i4", "u8", "i8"]),
)
def test_counts_in_any_integer_type_mask_as_booleans_do(counts, dtype):
    logits, mask = torch.zeros(50, 4), np.array(counts, dtype)
    wanted = sampler().sample(logits=logits, mask=mask != 0)
    assert torch.equal(sampler().sample(logits=logits, mask=mask), wanted)


@pytest.mark.parametrize("seed", [-1, 2**64, 1.5, "1"])
def test_a_wrong_seed_is_refused(seed):
    with pytest.raises(ValueError, match="seed must be"):
        sampler(seed)


def with_and_without_shortcut(kernel, seed, values, *others):
    """The fault and the actions of each."""
    results = []
    for built in (kernel, dataclasses.replace(kernel, shortcut=None)):
        control = Control(cpu_backend(), seed, 0)
        launch = Launch(built, cpu_backend(), [len(values)], control, width=values.shape[1])
        fault, actions = launch.with_new_outputs(values, *others)
        results.append((fault, actions.tolist()))
    return results


@pytest.mark.parametrize("width", [3, 18])
@pytest.mark.parametrize("variant", [{}, {"logits": True, "masked": True}, {"tempered": True}])
@given(rows=st.integers(1, 600), seed=st.integers(0, 2**32), odd=st.sampled_from(ODD_VALUES))
@SEEDED
def test_the_shortcut_gives_exactly_the_plain_kernels_result(width, variant, rows, seed, odd):
    values = sparse_rows(rows, width, seed)
    values[seed % rows, : 1 + seed % width] = odd
    masks = [values != 0] if "masked" in variant else []
    kernel = categorical_kernel(width, **variant)
    fast, plain = with_and_without_shortcut(kernel, seed, values, *masks, 1.3)
    assert fast == plain


# Each way of cutting a row, from both sides of where it begins.
LONG_WIDTHS = st.integers(65, 700) | st.sampled_from(
    [18, 64, 128, 129, 512, 513, 2048, 2049, 8192, 8193, 32_768, 32_769, 65_536]
)


@given(
    width=LONG_WIDTHS,
    rows=st.integers(1, 300),
    seed=st.integers(0, 2**32),
    odd=st.sampled_from(ODD_VALUES),
    scale=st.sampled_from([1, 1e-42, 1e-20, 1e-12, 1e28, 1e38]),
)
@SEEDED
def test_the_search_of_long_rows_gives_exactly_the_plain_result(width, rows, seed, odd, scale):
    values = sparse_rows(min(rows, 1_200_000 // width), width, seed) * scale
    values[seed % len(values), seed % width] = odd
    fast, plain = with_and_without_shortcut(categorical_kernel(width), seed, values, 1.0)
    assert fast == plain


@given(width=LONG_WIDTHS, seed=st.integers(0, 2**32), flat=st.booleans())
@SEEDED
def test_the_search_is_exact_where_each_rows_point_is_at_an_end_of_an_action(width, seed, flat):
    """Float sums alone would get many of these wrong. Equal weights all round the same way."""
    rows, random = max(16, min(400, 200_000 // width)), np.random.default_rng(seed)
    values = np.ones((rows, width)) if flat else sparse_rows(rows, width, seed).double().numpy()
    before = np.arange(width) < random.integers(1, width, (rows, 1))
    apart = random.choice([-1, 1], rows) * 2 ** random.uniform(-27, -15, rows)
    share = np.clip(references.words(rows, seed) / 2**32 + apart, 0, 1)[:, None]
    parts = [(values + 1e-9) * side for side in (before, ~before)]
    left, right = (part / part.sum(1, keepdims=True) for part in parts)
    values = torch.from_numpy(share * left + (1 - share) * right).float()
    fast, plain = with_and_without_shortcut(categorical_kernel(width), seed, values, 1.0)
    assert fast == plain


CALLS = st.tuples(
    st.sampled_from(["probs", "logits"]),
    st.sampled_from([(2, 3), (2, 3), (1, 2, 3), (0, 3), (2, 4)]),
    st.sampled_from(
        [torch.clone, torch.Tensor.double, torch.Tensor.neg, lambda x: x.mT.clone().mT]
    ),
    st.sampled_from([{}, {}, {"argmax": True}, {"temperature": 0.5}, {"mask": [True]}]),
)


@given(st.lists(st.tuples(CALLS, st.integers(1, 3)), max_size=6))
@SEEDED
def test_a_call_like_the_last_gives_what_a_new_sampler_would(calls):
    """A new sampler's first call goes the general way."""

    def outcome(subject, **arguments):
        try:
            return subject.sample(**arguments).tolist()
        except workbench.WorkbenchError as error:
            return str(error)

    ours = sampler()
    for (name, shape, change, options), times in calls:
        values = change(torch.linspace(0.5, 1, int(np.prod(shape))).view(shape))
        for _ in range(times):
            new = copy.deepcopy(ours)
            arguments = {name: values, **options}
            assert outcome(ours, **arguments) == outcome(new, **arguments)
            assert ours.state_dict() == new.state_dict()
