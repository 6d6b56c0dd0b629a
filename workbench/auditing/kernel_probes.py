"""The steps of an audit that differ for a plain CUDA kernel."""

import numpy as np

from workbench.auditing.chosen_uniforms import ChosenUniforms
from workbench.auditing.evidence import Evidence
from workbench.auditing.kernel_subject import CategoricalKernel, KernelSubject
from workbench.auditing.odd_inputs import accepts_invalid_rows, bad_input_finding, invalid_probes
from workbench.auditing.subjects import Shape
from workbench.cuda.machine import MAX_BLOCK
from workbench.samplers.kernel.faults import KernelFaultError
from workbench.samplers.kernel.wording import REFUSALS

_CHOSEN = "sampler.chosen-uniforms"
_NEEDS_EMULATION = "it needs the emulator, as does finding a read outside an argument. "


def try_uniforms(subject: CategoricalKernel, shape: Shape, evidence: Evidence) -> None:
    if subject.sampler.why_not_emulated:
        return
    chosen = ChosenUniforms(subject, shape)
    evidence.rare = chosen.search()
    if chosen.cases_tried:
        evidence.add([_CHOSEN])
    elif chosen.saw_curand:
        evidence.not_checked[_CHOSEN] = "it goes wrong without them."
    else:
        evidence.not_checked[_CHOSEN] = "only cuRAND's uniforms and words can be chosen."


def check_kernel_bad_input(subject: CategoricalKernel, shape: Shape, evidence: Evidence) -> None:
    """A kernel cannot raise. It refuses a row by an assertion, or by writing no valid action."""
    sampler, accepted = subject.sampler, []
    if sampler.why_not_emulated:
        return
    for name, probs in invalid_probes(subject, *shape):
        try:
            with sampler.ignoring_warnings():
                session = sampler.experiment(subject.arrays(subject.inputs(probs)))
                action = session.draw(1).actions[0, -1, -1]
        except KernelFaultError as error:
            if error.kind in (*REFUSALS, "unwritten"):
                continue
            message = f"Given an invalid row ({name}): {error.finding.message}"
            evidence.add([], bad_input_finding(message, in_kernel=True, where=error.finding.where))
            break
        accepted += [name] * bool(np.isin(action, range(shape[2])))
    evidence.add(["sampler.bad-input"], accepts_invalid_rows(accepted, in_kernel=True))


def list_coverage(subject: KernelSubject, evidence: Evidence, stopped: bool) -> None:
    skipped, why = evidence.not_checked, subject.sampler.why_not_emulated
    watched = ["kernel.out-of-bounds", "kernel.unwritten", "kernel.crash", "kernel.hang"]
    emulated = ["kernel.barrier", "kernel.race"]
    if why:
        codes = [*emulated, _CHOSEN, "sampler.bad-input"]
        skipped |= dict.fromkeys(codes, _NEEDS_EMULATION + " ".join(why.split()))
    else:
        watched += emulated
    if stopped:
        evidence.stop_before(*watched)
    else:
        evidence.add(watched)
    skipped["sampler.layout"] = "a raw pointer has no strides."
    skipped["stream.graph-replay"] = "the audit launches a kernel itself, outside any graph."
    if not subject.settings.block:
        skipped["stream.wide-launch"] = (
            f"more than {MAX_BLOCK:,} agents do not fit in a block; --block flattens the launch."
        )
