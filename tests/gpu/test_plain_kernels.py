"""The user's own kernel on a GPU. CI runs these on the driver double, which has no barriers."""

from contextlib import closing

import numpy as np
import pytest

from tests.auditing.kernels.support import (
    USES_THE_LAST_SHARED_WORDS,
    audit_here,
    errors,
    sampler_for,
)
from tests.auditing.kernels.zoo import FAULTS, HEALTHY, written
from workbench.auditing.settings import kernel_options_as_text
from workbench.auditing.subjects.kernel.faults import KernelFaultError
from workbench.cuda.devices import choose_device
from workbench.timing.contest.samplers import SamplerEntrant
from workbench.timing.settings import TimingSettings

pytestmark = pytest.mark.gpu

# The emulator refuses the clock, so these run on the GPU alone.
GPU_ONLY = """
#include <curand_kernel.h>
__global__ void coin(const float* probs, int* actions, int threads, int k, int seed, int step) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= threads || clock64() < 0) return;
    curandStatePhilox4_32_10_t state;
    curand_init(seed, i, step, &state);
    double total = 0, sum = 0;
    for (int j = 0; j < k; ++j) total += probs[i * k + j];
    const double point = curand_uniform_double(&state) * total;
    int action = 0;
    while (action < k - 1 && (sum += probs[i * k + action]) < point) ++action;
    actions[i] = action;
}
"""


def test_a_gpu_draws_what_the_emulator_draws(tmp_path):
    subject, options = written(tmp_path, "flat")
    probs = {"probs": np.full((3, 100, 4), 0.25)}
    on_gpu, on_cpu = (sampler_for(own=subject, device=name, **options) for name in ("cuda", "cpu"))
    np.testing.assert_array_equal(on_gpu.draw(probs, 20).actions, on_cpu.draw(probs, 20).actions)
    on_gpu.close()


@pytest.mark.parametrize("file", HEALTHY)
def test_healthy_kernels_pass(tmp_path, double, file):
    if double and file != "flat":
        pytest.skip("needs more of CUDA than the double has")
    subject, options = written(tmp_path, file)
    report = audit_here(own=subject, device="cuda", draws=2_000_000, **options)
    assert (report.verdict, report.device) == ("pass", "cuda"), report
    assert "emulating" not in report.data["hardware"]


def test_a_fault_is_found_by_the_emulator_before_it_can_break_the_gpu(tmp_path):
    subject, options = written(tmp_path, *FAULTS["no bounds test"][:3])
    finding = audit_here(own=subject, device="cuda", **options).findings[0]
    assert (finding.code, finding.evidence["thread"]) == ("kernel.out-of-bounds", 128)


def test_what_is_not_emulated_still_runs_and_says_what_was_left_out():
    report = audit_here(source=GPU_ONLY, device="cuda", block=100, draws=2_000_000)
    assert report.verdict == "pass"
    assert "clock64" in report.not_checked["kernel.race"]


def test_a_kernel_is_launched_bare_for_timing(tmp_path):
    subject, options = written(tmp_path, "flat")
    quick = {"device": "cuda", "rounds": 3, "max_elements": 400}
    settings = TimingSettings.of_target(subject, kernel_options_as_text(options) | quick)
    with closing(SamplerEntrant(settings, choose_device("cuda"), None, None)) as entrant:
        contender, _ = entrant.enter(entrant.sizes[-1], "mine")
        assert (contender.backend.kind, contender.per_call(3) > 0) == ("cuda", True)
        entrant.leave()


def test_a_stray_write_shows_in_the_guard():
    source = GPU_ONLY.replace("actions[i] = action;", "actions[i] = actions[i + 1] = action;")
    report = audit_here(source=source, device="cuda", block=100)
    assert errors(report) == ["kernel.out-of-bounds"]
    assert "wrote actions[128]" in report.findings[0].message


def test_a_kernel_opts_in_to_all_the_shared_memory_that_the_card_has():
    most = choose_device("cuda").backend.card.shared_bytes
    source = USES_THE_LAST_SHARED_WORDS.replace("BYTES", str(most))
    rows = {"probs": np.full((3, 32, 4), 0.25)}
    with closing(sampler_for(source=source, device="cuda", shared=most)) as sampler:
        assert (sampler.draw(rows, 2).actions.reshape(-1, 4) == np.arange(4)).all()
    sampler = sampler_for(source=source, device="cuda", shared=most + 4)
    with closing(sampler), pytest.raises(KernelFaultError, match=f"opt in to at most {most:,}"):
        sampler.draw(rows, 2)
