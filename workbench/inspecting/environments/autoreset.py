"""`env.autoreset`: when episodes really start, and whether the final observation is kept."""

import numpy as np

from workbench.core.common_checks import INF, NAN
from workbench.core.findings import Finding, Severity, Where
from workbench.envs.checks import AUTORESET, RESET
from workbench.envs.conventions import Autoreset
from workbench.envs.foreign import ForeignEnv
from workbench.inspecting.environments.recording import Inspection
from workbench.inspecting.environments.traces import (
    FEWEST_ENDS,
    Floats,
    Trace,
    Trials,
    distinct,
    fewest_ends,
)

_LONG = 20  # steps, for which no healthy environment ends at each
_WORDS = {
    "same-step": "resets in the step that ends an episode",
    "next-step": "resets in the step after an episode's end",
    "disabled": "does not reset by itself",
}
_KEEP_FINAL = (
    "Before resetting an environment, put a copy of its observation in "
    'info["final_obs"]: a time limit must bootstrap from it.'
)


@np.errstate(all="ignore")
def check_autoreset(inspection: Inspection) -> None:
    """Compares the real mode with the declared one, and records it for the later stages."""
    trace, foreign = inspection.trace, inspection.checked.foreign
    if not trace.components:
        return
    if (ends := len(trace.ends[0])) < fewest_ends(trace.ended.shape[1]):
        inspection.reason = (
            f"{('No episode', 'Only one episode', 'Only two episodes')[ends]} ended in "
            f"{len(trace.reward):,} steps, too few to check what follows an end. "
            "Raise --steps, or give the environment a time limit."
        )
        inspection.skip(AUTORESET, inspection.reason)
        if not any(finding.code == RESET.code for finding in inspection.findings):
            inspection.not_checked.setdefault(RESET.code, inspection.reason)
        return
    real = declared = foreign.autoreset
    if ends >= FEWEST_ENDS and not inspection.has_error(NAN, INF):
        real = _real_mode(trace, inspection.trials, declared)
    if foreign.may_wait and "disabled" not in (real, declared):
        declared = real
    inspection.findings += _findings(trace, real, declared, foreign)
    if real == declared != "disabled" and (stuck := _stuck_flags(trace)):
        inspection.findings.append(stuck)
    inspection.data["autoreset"] = real if foreign.is_vector else None
    inspection.autoreset = None if real == "disabled" != declared else real


def _stuck_flags(trace: Trace) -> Finding | None:
    """Finds environments that start again after their first end, and yet stay ended."""
    t, n = trace.ends
    first_ends = trace.ended.argmax(0)
    stays = (trace.ended | (np.arange(len(trace.ended))[:, None] < first_ends)).all()
    if not stays or np.median(first_ends) < 2 or (len(trace.ended) - first_ends).min() < _LONG:
        return None
    return AUTORESET.error(
        "Once an environment has ended, it says so at every later step, so no second episode lasts "
        "longer than one.",
        "Clear its flags, and its count of steps, when it is reset.",
        Where(step=int(t[0]), index=(int(n[0]),)),
    )


def _real_mode(trace: Trace, trials: Trials, declared: Autoreset) -> Autoreset:
    """Returns the declared mode, unless most of the ends contradict it."""
    t, n = trace.ends
    known = trials.starts.reshape(-1, trials.starts.shape[-1])
    low, high = np.nanmin(known, 0), np.nanmax(known, 0)
    margin = 0.25 * (high - low) + 1e-6 * np.abs(high)

    def start_like(rows: Floats) -> float:
        outside = (rows < low - margin) | (rows > high + margin)
        return float((outside.mean(-1) <= 0.02).mean())

    moves = np.nan_to_num(np.abs(trace.after - trace.before))
    usual = moves[trace.ordinary]
    early, late = np.array_split(usual, 2)
    longest = 1.2 * np.quantile(early, 0.995, axis=0) + 1e-9 if len(late) >= 10 else np.inf
    # In a picture, some pixel or other jumps at every step.
    always = np.quantile((late > longest).sum(-1), 0.9) if len(late) else 0
    jumps = [float(((moves[t + k, n] > longest).sum(-1) > always).mean()) for k in (0, 1)]
    before, at_end = start_like(trace.before[t, n]), start_like(trace.after[t, n])
    after_end = start_like(trace.after[t + 1, n])
    starts_at_end = at_end > 0.9 and (before < 0.5 or jumps[0] > 0.5)
    random_starts = distinct(known) > 8

    if declared == "disabled":
        varied = distinct(trace.after[t, n]) > min(8, len(t) - 1)
        again = starts_at_end and jumps[0] > 0.7 and random_starts and varied
        return "same-step" if again else "disabled"
    rewarded = (trace.reward[t + 1, n] != 0).mean()
    idle = not rewarded and (trials.first_rewards != 0).mean() > 0.9
    ends_again = trace.ended[t + 1, n].mean() > 0.9 and trace.ended[0].mean() < 0.5
    leaps = [jumps[k] > 0.5 and jumps[1 - k] < 0.2 for k in (0, 1)]
    if ends_again and not starts_at_end and max(jumps) < 0.5:
        return "disabled"
    if at_end < 0.5 and after_end < 0.5 and max(jumps) < 0.1 and not idle:
        return "disabled"
    if declared == "next-step":
        # Its own sign is a step without reward that gives a start.
        moved_on = after_end < 0.5 or rewarded > 0.5 or (leaps[0] and random_starts and not idle)
        kept = trace.has_final[t, n].all() and (trace.final[t, n] != trace.after[t, n]).any()
        # Observations that are drawn afresh at every step show nothing either way.
        smooth = len(usual) and (usual.mean(0) < 0.5 * np.nanstd(trace.after, (0, 1))).any()
        shows = starts_at_end or leaps[0] or (smooth and rewarded > 0.5 > jumps[1])
        wrong = moved_on and at_end > 0.9 and shows
        return "same-step" if wrong or kept else declared
    waits = idle or leaps[1] or (at_end < 0.5 and after_end > 0.9 and jumps[0] < 0.5)
    return "next-step" if waits and not (starts_at_end and not idle) else declared


def _findings(
    trace: Trace, real: Autoreset, declared: Autoreset, foreign: ForeignEnv
) -> list[Finding]:
    t, n = trace.ends
    stated, convention = foreign.declares_autoreset, foreign.convention
    where, findings = Where(step=int(t[0]), index=(int(n[0]),)), []
    evidence = {"declared": declared if stated else None, "real": real, "ends": len(t)}

    def add(message: str, fix: str, severity: Severity = "error") -> None:
        findings.append(AUTORESET.finding(severity, message, fix, where, evidence))

    if real != declared and not foreign.is_vector:
        add(
            "step() resets it by itself, so the final observation is lost: an episode's last step "
            "returns the start of the next.",
            "Return the observation that the action led to, and leave the reset to the caller.",
        )
        return findings
    if real != declared:
        claim = f"declares that it {_WORDS[declared]}" if stated else "declares no autoreset_mode"
        if stated and convention.library:
            claim = f"has {convention.library}'s API, so learners expect that it {_WORDS[declared]}"
        add(
            f"It {claim}, but it {_WORDS[real]}. Wrappers and learners will pair observations "
            "with the wrong episode.",
            f'Set metadata["autoreset_mode"] to AutoresetMode.{real.upper().replace("-", "_")}, '
            "or reset as declared.",
            "error" if stated else "warning",
        )
    if real != "same-step":
        return findings
    given, final = trace.has_final[t, n], trace.final[t, n]

    def equal(rows: Floats) -> float:
        return float((final == rows).all(-1)[given].mean())

    stands_still = (trace.after == trace.before).all(-1)[trace.ordinary]
    always_moves = len(stands_still) > 0 and stands_still.mean() < 0.1
    if not (given.any() or convention.keeps_final):
        add(
            f"It keeps no final observations, which is {convention.library}'s way. So a time limit "
            "can only bootstrap from the state before it.",
            f"That is close if one step changes little. Otherwise: {_KEEP_FINAL}",
            "note",
        )
    elif not given.all():
        which = "it" if not given.any() else f"it at {(~given).sum():,} of {len(t):,} ends"
        add(f"The final observation is lost: `info` does not hold {which}.", _KEEP_FINAL)
    elif equal(trace.after[t, n]) > 0.9 and always_moves:
        add("The final observation is lost: `info` holds the next episode's start.", _KEEP_FINAL)
    elif equal(trace.before[t, n]) > 0.9 and always_moves and trace.truncated[t, n].any():
        add("The final observation is lost: `info` holds the one a step before it.", _KEEP_FINAL)
    elif not final.any() and trace.truncated[t, n].any() and distinct(trace.before[t, n]) > 2:
        add("The final observation is lost: `info` holds zeros in its place.", _KEEP_FINAL)
    return findings
