import numpy as np
import pytest
import torch

from workbench.auditing.counting import StreamSums
from workbench.auditing.statistics.streams import LAGS, scores
from workbench.cuda.devices import cpu_backend

SHAPE = (3000, 6, 8)


def healthy(seed=0, width=4):
    return np.random.default_rng(seed).integers(width, size=SHAPE)


def watch(actions, width=4, alpha=0.001):
    """Yields the state after each of many uneven slices, as the page would see it."""
    sums = StreamSums(cpu_backend(), *actions.shape[1:], width)
    for part in np.split(actions, [1, 2, 5, 12, 30, 60, 150, 400, 1000, 2000]):
        sums.add(torch.from_numpy(part.astype(np.int32)))
        yield sums.read(alpha)


def test_the_sums_equal_their_definitions():
    actions = healthy(width=7)
    *_, streams = watch(actions, width=7)
    x = scores(7)[actions.reshape(len(actions), -1)]
    np.testing.assert_allclose(streams.pairs, x.T @ x, atol=1e-6)
    lags = [(x[lag:] * x[:-lag]).sum(0) for lag in range(1, LAGS + 1)]
    np.testing.assert_allclose(streams.lags, lags, atol=1e-6)
    np.testing.assert_allclose(streams.means.ravel(), x.mean(0), atol=1e-12)


@pytest.mark.parametrize("width", [2, 4, 256])
def test_healthy_streams_alarm_no_more_than_alpha_says(width):
    alarms = sum(
        any(streams.findings() for streams in watch(healthy(seed, width), width, alpha=0.1))
        for seed in range(40)
    )
    assert alarms <= 4


def by_environment(a):
    a[:] = a[:, :1]


def by_agent(a):
    a[:] = a[:, :, :1]


def by_everyone(a):
    a[:] = a[:, :1, :1]


def with_period(a):
    a.reshape(len(a), -1)[:] = a.reshape(len(a), -1)[:, np.arange(48) % 20]


def one_pair(a):
    a[:, 4, 1] = a[:, 2, 7]


def frozen(a):
    a[:, 5, 2] = 3


def mirrored(a):
    a[::3, 1, 1] = 3 - a[::3, 0, 6]


def sticky(a):
    a[5::10, 3, 3] = a[0::10, 3, 3]
    a[6::10, 3, 3] = a[1::10, 3, 3]
    a[7::10, 3, 3] = a[2::10, 3, 3]


def capped(a):
    np.minimum(a, 2, out=a)


def stray(a):
    a[100, 2, 2] = 4


@pytest.mark.parametrize(
    ("fault", "code", "words", "index"),
    [
        (by_environment, "stream.duplicate", "All 6 environments", (1, 0)),
        (by_agent, "stream.duplicate", "all 8 agents", (0, 1)),
        (by_everyone, "stream.duplicate", "All 48 threads", (0, 1)),
        (with_period, "stream.duplicate", "period of 20", (2, 4)),
        (one_pair, "stream.duplicate", "48 threads share 47", (4, 1)),
        (frozen, "stream.frozen", "1 of 48", (5, 2)),
        (mirrored, "stream.correlated", "correlation -0.3", (1, 1)),
        (sticky, "stream.serial", "those 5 earlier", (3, 3)),
        (capped, "sampler.bias", "48 of 48", None),
        (stray, "sampler.out-of-range", "outside 0 to 3", (2, 2)),
    ],
)
def test_each_fault_gets_its_own_code_at_every_look(fault, code, words, index):
    actions = healthy()
    fault(actions)
    findings = [finding for streams in watch(actions) for finding in streams.findings()]
    assert {finding.code for finding in findings} == {code}
    assert words in findings[-1].message
    assert index in (None, findings[-1].where.index)
