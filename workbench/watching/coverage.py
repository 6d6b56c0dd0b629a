"""What a watched run could not check, and why."""

import subprocess
import sys
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from workbench.core.checks import Check, Part
from workbench.core.common_checks import INF, MISMATCH, NAN
from workbench.core.errors import InputError, suggest
from workbench.core.findings import Report
from workbench.runs.verdict import UNSEEN, Doubt
from workbench.watching.findings import Findings
from workbench.watching.ranks.diverged import DIVERGED
from workbench.watching.ranks.duplicate import DUPLICATE
from workbench.watching.rule import Rule, find_rules
from workbench.watching.sites import Site

UNTRACED = Check(
    code="watch.untraced",
    severities=(),
    commands=("watch",),
    summary="Some updates were not traced.",
    explanation="""
        Tracing is slow, so it covers the start of a run and then short windows. Between them the
        hooks still see each NaN, but not its line, and shapes, ratios and targets are not judged.
    """,
    language="sh",
    bad="workbench watch train.py",
    good="workbench watch --trace train.py",
)
COMPILED = Check(
    code="watch.compiled",
    severities=(),
    commands=("watch",),
    summary="Some code under `torch.compile` could not be checked.",
    explanation="""
        Compiled code is checked by repeating its graph eagerly. That is not done if the graph may
        do more than compute, as a custom operator, a Triton kernel of your own or a collective may,
        or if it is given a tensor subclass. The report names the line and the cause, the shape
        checks do not count as checked, and the run is inconclusive.
    """,
    language="sh",
    bad="workbench watch train.py",
    good="TORCH_COMPILE_DISABLE=1 workbench watch train.py",
)
CUDA_GRAPH = Check(
    code="watch.cuda-graph",
    severities=(),
    commands=("watch",),
    summary="A CUDA graph could not be checked.",
    explanation="""
        A CUDA graph replays without Python, so it is checked by repeating what was captured. That
        cannot be done if it was captured before the watch began, or for the reasons under
        `watch.compiled`. The run is then inconclusive.
    """,
    bad="graph.replay()",
    good="update(batch)  # for one run, without the graph",
)
NATIVE = Check(
    code="watch.native",
    severities=(),
    commands=("watch",),
    summary="Code outside Python and torch is seen only by what it returns.",
    explanation="""
        That holds for C++, for CUDA code outside torch, and for programs other than Python, so
        every report lists it. An environment in such code gets its step, index and columns, but no
        line.
    """,
    bad='envs = envpool.make_gymnasium("CartPole-v1", num_envs=8)',
    good='envs = gym.make_vec("CartPole-v1", num_envs=8)',
)
FRAMEWORK = Check(
    code="watch.framework",
    severities=(),
    commands=("watch",),
    summary="Only training in torch is watched.",
    explanation="""
        JAX's and TensorFlow's operations are not traced. In a script that never imports torch, only
        the environments are checked. `workbench inspect` can judge such a run by its log.
    """,
    language="sh",
    bad="workbench watch train_jax.py",
    good="workbench inspect logs/progress.csv",
)
UNREADABLE = Check(
    code="watch.unreadable",
    severities=(),
    commands=("watch",),
    summary="A weight, a gradient or a loss could not be read.",
    explanation="""
        It is of a subclass with its own `__torch_dispatch__`, other than DTensor, or of a type such
        as float8. Complex weights and sparse COO gradients are read. A run that trains unreadable
        weights is inconclusive.
    """,
    bad="model = model.to(torch.float8_e4m3fn)",
    good="model = model.to(torch.bfloat16)",
)
UNSUPPORTED = Check(
    code="watch.unsupported",
    severities=(),
    commands=("watch",),
    summary="This release of torch lacks something that the watcher needs.",
    explanation="""
        The watcher uses some of torch's private parts, which any release may change. The report
        names the missing part. The checks that do not need it go on, and the run is inconclusive.
    """,
    language="sh",
    bad="pip install --pre torch",
    good="pip install torch --constraint constraints.txt",
)

_NO_UPDATE = "no backward pass was seen"
_OTHER_FRAMEWORKS = {"jax": "JAX", "tensorflow": "TensorFlow"}
_WAYS_TO_SHOW = {
    COMPILED.code: ("Compiled code", "with TORCH_COMPILE_DISABLE=1"),
    CUDA_GRAPH.code: ("A CUDA graph", "without the graph"),
}


class Coverage:
    """Makes a report's lists of what was checked and what was not."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._expected = dict.fromkeys((NAN.code, INF.code), _NO_UPDATE)
        """For each check, the reason to give until it is marked as checked."""
        self._parts: dict[str, Part | None] = dict.fromkeys(self._expected, "optimiser")
        """For each check, the part of a script with which it matters."""

    def expect(self, rule: type[Rule]) -> None:
        for check in rule.checks:
            why = rule.unchecked or check.unchecked or "too little was seen"
            self._expected.setdefault(check.code, " ".join(why.split()))
            self._parts[check.code] = check.matters_with

    def lists(
        self, data: dict[str, Any], modules: Mapping[str, Any]
    ) -> tuple[list[str], dict[str, str]]:
        """Returns the report's `checked` and `not_checked`."""
        checked = set(self._findings.checked)
        reasons = {code: why for code, why in list(self._expected.items()) if code not in checked}
        if hidden := [code for code in _WAYS_TO_SHOW if code in self._findings.doubts]:
            # Shapes were seen around that code, but not inside it.
            shapes = {c for c in list(self._expected) if c.startswith(f"{MISMATCH.area}.")}
            checked -= {*shapes, MISMATCH.code}
            reasons |= dict.fromkeys(sorted(shapes), f"some code was hidden; see {hidden[0]}")
        if untraced := data["backward_passes"] - data["traced_backward_passes"]:
            reasons[UNTRACED.code] = (
                f"{untraced:,} of {data['backward_passes']:,} updates were outside the traced "
                "windows; --trace traces all"
            )
        if others := [name for name in _OTHER_FRAMEWORKS if name in modules]:
            reasons[FRAMEWORK.code] = f"only torch's operations are traced, not {others[0]}'s"
        elif "torch" not in modules:
            reasons[FRAMEWORK.code] = "the checks of training need torch, which was not imported"
        reasons[NATIVE.code] = (
            "C++ and CUDA code outside torch, and other programs, are seen only by their results"
        )
        return sorted(checked), reasons | self._findings.not_checked

    def irrelevant(self, report: Report, seen: Collection[Part]) -> list[str]:
        """Lists the unchecked codes that this run need not hear of, given the parts that it has.

        A check that was kept from judging, and so has a reason of its own, is not among them,
        unless an error did that. A run that an error cut short needs that mended first.
        """
        data, reasons = report.data, report.not_checked
        parts = {*seen, "optimiser"} if data["steps"] else set(seen)
        is_cut_short = data["state"] in ("stopped", "failed") and report.verdict == "fail"
        minor = {
            code
            for code, part in list(self._parts.items())
            if (is_cut_short or part not in parts) and reasons.get(code) == self._expected[code]
        }
        minor |= {NATIVE.code} | ({UNTRACED.code} if data["traced_backward_passes"] else set())
        minor |= {UNSEEN.code, UNTRACED.code} if is_cut_short else set()
        # TensorBoard imports TensorFlow, and a run without training has that as its reason.
        minor |= set() if "jax" in sys.modules and data["steps"] else {FRAMEWORK.code}
        minor -= self._findings.not_checked.keys()
        minor |= self._findings.explained() if report.verdict == "fail" else set()
        return sorted(minor.intersection(reasons))


def irrelevant_to_all(reports: Collection[Report]) -> list[str]:
    """For a report that joins several: a gap matters if it does to any one of them."""
    minor = [set(report.data.get("irrelevant", ())) for report in reports]
    gaps = [report.not_checked.keys() - own for report, own in zip(reports, minor, strict=True)]
    return sorted(set().union(*minor).difference(*gaps))


def note_hidden(findings: Findings, check: Check, why: str, site: Site) -> None:
    """Makes the run inconclusive, because compiled or captured code cannot be looked into."""
    what, way = _WAYS_TO_SHOW[check.code]
    reason = f"{what} at {site.label} was not checked, because {why}. Run once {way}."
    findings.doubts.setdefault(check.code, Doubt(check.code, reason))
    findings.not_checked.setdefault(check.code, reason)


def note_unsupported(
    findings: Findings, lack: str, fix: str = "Use the release of torch in constraints.txt."
) -> None:
    """Makes the run inconclusive, because torch lacks a private part, or NumPy is missing."""
    why = f"Some checks could not run: {lack}. {fix}"
    findings.doubts.setdefault(UNSUPPORTED.code, Doubt(UNSUPPORTED.code, why))


def require_codes(codes: Iterable[str]) -> list[str]:
    """Returns the codes, if each is of a check that can be ignored."""
    codes = [codes] if isinstance(codes, str) else list(codes)
    if not codes:
        return codes
    known = [check.code for check in (NAN, INF, DUPLICATE, DIVERGED)] + codes_of_rules(False)
    if not set(known).issuperset(codes):
        known += _codes_of_torch_rules()
    for code in codes:
        if code not in known:
            hint = suggest(str(code), known)
            raise InputError(f"{code!r} is no check that can be ignored. {hint}")
    return codes


def codes_of_rules(need_torch: bool) -> list[str]:
    return [check.code for rule in find_rules(need_torch) for check in rule.checks]


def _codes_of_torch_rules() -> list[str]:
    """Asks another process, unless torch is loaded: this one must not load it before the script."""
    if "torch" in sys.modules:
        return codes_of_rules(need_torch=True)
    path = f"import sys; sys.path[:] = *filter(None, sys.path), {str(Path(__file__).parents[2])!r}"
    ask = f"{path}; import {__name__} as it; print(*it.codes_of_rules(True))"
    return subprocess.check_output([sys.executable, "-c", ask], text=True).split()


def why_no_training(data: dict[str, Any], modules: Mapping[str, Any]) -> Doubt:
    """Says what was seen in place of a checked update, and what to do about it."""
    steps, passes, env_steps = data["steps"], data["backward_passes"], data["env_steps"]
    other = next((title for name, title in _OTHER_FRAMEWORKS.items() if name in modules), None)
    if data["state"] == "interrupted":
        why = "The script was interrupted before any optimiser step was seen. Let it run longer."
    elif data["state"] in ("failed", "stopped") and not steps:
        why = "The script ended before any optimiser step was done. Mend that, and run it again."
    elif steps:
        why = (
            f"None of the {steps:,} optimiser steps was seen to update a weight. See that each "
            "follows a backward pass, is not skipped, and has a learning rate above 0."
        )
    elif passes:
        why = (
            f"No torch.optim optimiser stepped after the {passes:,} backward "
            f"pass{'es' * (passes > 1)}, so gradients and weights were not checked. Watch the "
            "steps too, and make an update that is written by hand a torch.optim.Optimizer."
        )
    elif other:
        why = (
            f"No training in torch was seen, and {other}'s is not watched. Log its losses, and "
            "give that log to `workbench inspect`."
        )
    else:
        seen = f", only {env_steps:,} environment step{'s' * (env_steps > 1)}" * bool(env_steps)
        why = (
            f"No backward pass or optimiser step was seen{seen}. If the learner runs in a "
            "process that this one did not start, watch that one. To test an environment alone, "
            "use `workbench check-env`."
        )
    return Doubt(UNSEEN.code, why)
