"""The trainer's rollouts as real CUDA graphs."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.learn.support import curves
from tests.learn.test_rollout_graph import (  # noqa: F401
    assert_alike,
    learner,
    spoil_capture,
    test_a_capture_that_fails_says_why_and_loses_nothing,
    test_a_curriculums_masks_dials_and_logs_follow_each_iteration,
    test_a_nan_in_a_replay_is_found_at_its_step_and_environment,
    test_a_run_that_pauses_and_resumes_ends_as_a_plain_one,
    test_a_state_that_is_loaded_after_the_capture_is_replayed_from,
    test_a_users_kernel_with_masks_is_captured_unless_python_steps_it,
    test_a_watched_trainer_hides_nothing_in_a_graph,
    test_replays_learn_what_plain_rollouts_do,
)

pytestmark = pytest.mark.gpu


@pytest.fixture
def device():
    return "cuda"


def survive_a_wait_in_a_capture():
    failing, plain = learner("cuda"), learner("cuda", cuda_graph=False)
    spoil_capture(failing, 4, lambda obs: obs.sum().item())
    assert_alike(failing, plain, 4)
    assert failing.graph.why_not.startswith("its capture failed")
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


def test_a_capture_that_the_driver_refuses_loses_nothing():
    """In a process of its own, since torch's global generator does not survive that."""
    code = "from tests.gpu.test_rollout_graph import *; survive_a_wait_in_a_capture()"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_each_of_two_ranks_replays_its_own():
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    command += ["--local-addr=127.0.0.1", "-m", "workbench", "train", "cartpole", "--json", "-"]
    command += ["--device", "cuda", "--set", "total_steps=20480", "--set"]
    local = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    replayed, plain = (
        json.loads(subprocess.check_output([*command, f"cuda_graph={on}"], env=local))["data"]
        for on in (True, False)
    )
    assert (replayed["ranks"], replayed["graph_replays"]) == (2, 9)
    assert curves(replayed["run"]) == curves(plain["run"])
