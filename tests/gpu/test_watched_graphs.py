"""The watcher's tests of CUDA graphs with real ones, Inductor's among them."""

import pytest
import torch

from tests.watching.conftest import strict_watcher, watched  # noqa: F401
from tests.watching.parts import blamed
from tests.watching.test_compiled import (  # noqa: F401
    assert_passes,
    assert_unchanged,
    nothing_compiled,
    short_windows,
)
from tests.watching.test_cuda_graphs import (  # noqa: F401
    test_a_fault_in_a_graph_gets_its_line,
    test_a_graph_that_was_captured_unseen_is_no_pass,
    test_a_graphed_callable_is_looked_into,
    test_a_healthy_run_is_understood_and_unchanged,
    test_a_nan_gets_its_line_and_its_replay_is_taken_back,
    test_between_windows_a_replay_has_one_wait,
)
from tests.watching.zoo_compiled import ppo

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def on_gpu():
    with torch.device("cuda"):
        yield


def test_inductors_own_graphs_keep_working(watched):  # noqa: F811
    def fast(function):
        return torch.compile(function, mode="reduce-overhead")

    parts = {"policy": fast, "loss": fast}
    assert_passes(assert_unchanged(watched, lambda: ppo(parts)))
    assert blamed(watched(ppo, parts, "broadcast").findings[0]).endswith("# broadcast\n")
