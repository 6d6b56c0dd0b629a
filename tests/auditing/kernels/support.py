from workbench.auditing.job import AuditJob
from workbench.auditing.settings import AuditSettings, kernel_options_as_text
from workbench.auditing.subjects.kernel.sampler import KernelSampler
from workbench.cuda.devices import choose_device

USES_THE_LAST_SHARED_WORDS = """
__global__ void f(const float* probs, int* actions, int k) {
    extern __shared__ int words[];
    volatile int* own = words + BYTES / 4 - 1 - threadIdx.x;
    *own = threadIdx.x % k;
    actions[blockIdx.x * blockDim.x + threadIdx.x] = *own;
}
"""


def settings_for(**options):
    return AuditSettings.from_values({"device": "cpu", **kernel_options_as_text(options)})


def sampler_for(**options):
    settings = settings_for(**options)
    return KernelSampler(settings, choose_device(settings.device).backend)


def audit_here(**options):
    """The command's own job, without the wait for a worker to import torch."""
    job = AuditJob(settings_for(**{"draws": 300_000, **options}))
    try:
        while not job.finished:
            job.advance()
    finally:
        job.close()
    return job.snapshot().report


def errors(report):
    return [finding.code for finding in report.findings if finding.severity == "error"]
