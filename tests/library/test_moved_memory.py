"""Kernels follow a live tensor whose memory moves, and refuse one that no longer fits."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import workbench
from tests.library.subjects import VALUES, call, play, used


def swap_data(tensor):
    tensor.data = tensor.clone()


def grow(tensor):
    tensor.untyped_storage().resize_(tensor.untyped_storage().nbytes() + 1_000_000)


def live_tensors(env):
    state = env.state.values() if isinstance(env, workbench.KernelEnv) else [env.state]
    return [*state, *tree_leaves(call(env, VALUES))]


@pytest.mark.parametrize(
    "move", [torch.Tensor.share_memory_, grow, swap_data, lambda x: x.set_(x.clone())]
)
@pytest.mark.parametrize("name", ["cartpole-reusing", "wall-reusing", "tag", "economy"])
def test_a_move_changes_no_result(name, move):
    env, unmoved = used(name), used(name)
    for tensor in live_tensors(env):
        move(tensor)
    live_tensors(unmoved)
    assert play(env) == play(unmoved)
    assert play(env, start=True) == play(unmoved, start=True)
    env.check()
    for ours, theirs in zip(live_tensors(env), live_tensors(unmoved), strict=True):
        assert torch.equal(ours, theirs)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda place: place.set_(torch.zeros(2, 2)), r"place has shape \[2, 2\]"),
        (lambda place: setattr(place, "data", place.half()), "place is torch.float16"),
        (lambda place: place.untyped_storage().resize_(8), "without memory"),
    ],
)
def test_state_that_no_longer_fits_is_refused_each_time(spoil, message):
    env = used("own")
    spoil(env.state["place"])
    for _ in range(2):
        with pytest.raises(workbench.WorkbenchError, match=message):
            env.reset()


def test_input_whose_memory_was_freed_is_refused():
    probs = torch.ones(4, 3)
    probs.untyped_storage().resize_(0)
    with pytest.raises(workbench.WorkbenchError, match="probs is a Tensor without memory"):
        used("sampler").sample(probs)


def test_assigning_to_the_state_writes_into_it():
    env, written = used("own"), used("own")
    env.state = {"place": torch.ones(5, 2), "wind": [0.0, 1.0]}
    written.state["place"].fill_(1)
    written.state["wind"].copy_(torch.tensor([0.0, 1.0]))
    assert play(env) == play(written) != play(used("own"))
    for wrong, message in [
        ({"plaice": 0}, "Did you mean 'place'"),
        ({"place": [0.0]}, r"\[5, 2\]"),
    ]:
        with pytest.raises(workbench.WorkbenchError, match=message):
            env.state = wrong
