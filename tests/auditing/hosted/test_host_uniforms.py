"""Apart from the other chosen uniforms, since importing Triton makes a module host code."""

from functools import partial

import torch
import triton
import triton.language as tl

from tests.auditing.test_chosen_uniforms import CODE, line_of, search


def test_uniforms_that_host_code_hands_to_a_kernel_are_chosen():

    @triton.jit
    def kernel(sums, points, actions, K: tl.constexpr, STOPS: tl.constexpr):  # noqa: N803
        row, columns = tl.program_id(0), tl.arange(0, K)
        ends, point = tl.load(sums + row * K + columns), tl.load(points + row)
        tl.store(actions + row, tl.sum((ends < point if STOPS else ends <= point).to(tl.int32)))

    def sample(probs, stops):
        sums, actions = probs.cumsum(-1), probs.new_empty(probs.shape[:2], dtype=torch.int32)
        points = torch.rand(actions.shape, device="cuda") * sums[..., -1]
        kernel[(actions.numel(),)](sums, points, actions, 4, stops)
        return actions

    assert "torch.rand(" in line_of(search(partial(sample, stops=True), (2, 4, 4), 1).rare)
    assert search(partial(sample, stops=False), (2, 4, 4), 1).checked == [CODE]
