import numpy as np
import pytest

from tests.auditing.kernels.support import sampler_for
from workbench.auditing.subjects.kernel.arguments import guess_roles
from workbench.auditing.subjects.kernel.faults import KernelFaultError
from workbench.core.errors import SettingError
from workbench.cuda.machine import CType

FLOATS, INTS, INT = CType("f", 4, 4), CType("i", 4, 4), CType("i", 4, -1)
INPUTS = {"probs": np.full((4, 64, 3), 1 / 3, np.float32)}


def kernel(parameters, body):
    return (
        f"__global__ void pick(const float* probs, long long* out, {parameters}) "
        f"{{ int i = blockIdx.x * blockDim.x + threadIdx.x; {body} }}"
    )


def drawn(source, launches=1, **options):
    sampler = sampler_for(source=source, **options)
    try:
        return sampler.draw(INPUTS, launches).actions, sampler.file.guessed
    finally:
        sampler.close()


@pytest.mark.parametrize(
    ("size", "body", "role"),
    [
        ("num_envs", "if (i < num_envs) out[i] = 0;", "threads"),
        ("num_agents", "if (i < num_agents) out[i] = 0;", "threads"),
        ("num_agents", "out[blockIdx.x * num_agents + threadIdx.x] = 0;", "agents"),
    ],
)
def test_a_lone_size_is_read_by_what_the_kernel_writes(size, body, role):
    assert drawn(kernel(f"int {size}, int k", body))[1]["args"] == f"probs,actions,{role},k"


def test_a_second_guess_that_fails_does_not_hide_the_fault():
    body = "out[threadIdx.x] = probs[(blockIdx.x * agents + threadIdx.x) * k];"
    with pytest.raises(KernelFaultError) as caught:
        drawn(kernel("int agents, int k", body))
    assert caught.value.finding.code == "kernel.unwritten"


@pytest.mark.parametrize(
    ("sizes", "roles"),
    [("batch n", "threads k"), ("n rows", "k threads"), ("M N", "threads k"), ("B A", "threads k")],
)
def test_two_plain_sizes_are_rows_and_columns(sizes, roles):
    guess = guess_roles("pick", ["p", "out", *sizes.split()], [FLOATS, INTS, INT, INT], "args")
    assert guess[2:] == roles.split()


def test_random_numbers_from_the_host_are_not_taken_for_scratch():
    with pytest.raises(SettingError, match="random numbers from the host"):
        guess_roles("pick", ["p", "rand_buf", "out"], [FLOATS, FLOATS, INTS], "args")


def test_a_refused_guess_is_shown():
    with pytest.raises(SettingError, match="The guess was --args scratch,actions,k"):
        drawn(kernel("int k", "out[i] = 0;").replace("probs", "cdf"))


@pytest.mark.parametrize(
    ("body", "advice"),
    [
        ("if (!threadIdx.x) out[blockIdx.x] = 0;", "--grid {threads} --block {k}"),
        ("if (i % 32 == 0) out[i / 32] = 0;", "--grid {threads} --block 32"),
        ("if (i < k) out[i] = 0;", "the value of 'k'"),
        ("if (i != 4) out[i] = 0;", "^Write a result on every path"),
    ],
)
def test_an_unwritten_output_suggests_the_launch_that_fits(body, advice):
    with pytest.raises(KernelFaultError) as caught:
        drawn(kernel("int k", body))
    assert advice in f"^{caught.value.finding.fix}"


@pytest.mark.parametrize(("launch", "stride"), [({}, 12), ({"block": 64, "grid": 2}, 24)])
def test_an_offset_leaves_room_for_what_a_launch_draws(launch, stride):
    body = "for (; i < n; i += gridDim.x * blockDim.x) out[i] = offset;"
    source = kernel("int n, unsigned long long offset", body)
    actions, _ = drawn(source, 3, args="probs,actions,threads,offset", **launch)
    assert actions[:, 0, 0].tolist() == [0, stride, 2 * stride]
