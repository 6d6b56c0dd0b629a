"""What a watched run could not check, and why."""

from collections.abc import Iterable, Mapping
from typing import Any

from workbench.core.errors import InputError, suggest
from workbench.runs.verdict import UNSEEN, Doubt

_NO_UPDATE = "no backward pass was seen"
_NO_BUFFER = "no rollout buffer that shows this was seen"
_REASONS = {
    "value.nan": _NO_UPDATE,
    "value.inf": _NO_UPDATE,
    "value.growth": "too few finite losses were seen",
    "shape.broadcast": "no backward pass was traced",
    "grad.missing": "no optimiser took enough steps",
    "target.stale": "no target network was seen beside a learning twin for long enough",
    "ppo.ratio": "no probability ratio was seen at the first update after a rollout",
    "rollout.returns": _NO_BUFFER,
    "rollout.boundary": _NO_BUFFER,
    "policy.collapse": "too few actions were drawn by torch.distributions or torch.multinomial",
    "policy.saturated": "too few continuous actions with bounds were seen",
}
RANK_REASONS = {
    "rank.duplicate": "fewer than two ranks were seen to train",
    "rank.diverged": "no parameter was in an optimiser on two ranks",
}
_OTHER_FRAMEWORKS = {"jax": "JAX", "tensorflow": "TensorFlow"}
_COMPILED = "torch.compile fuses operations out of sight; TORCH_COMPILE_DISABLE=1 shows them"
_IN_THE_WORKER = "put `with workbench.watch():` around the training in that process"

IN_CHILD = Doubt(
    UNSEEN,
    "An optimiser stepped in a child process, which is not watched. Run the learner in the main "
    f"process, or {_IN_THE_WORKER}.",
)
COMPILED_STEP = Doubt(
    UNSEEN,
    "An optimiser's step ran inside torch.compile, so its gradients and weights were not checked. "
    "Call step() outside the compiled function, or run with TORCH_COMPILE_DISABLE=1.",
)
CAPTURED_STEP = Doubt(
    UNSEEN,
    "An optimiser's step was captured in a CUDA graph, which replays without Python, so its "
    "gradients and weights were not checked. Run once without the graph.",
)


def require_codes(codes: Iterable[str]) -> list[str]:
    """Those of checks that can be ignored."""
    codes = [codes] if isinstance(codes, str) else list(codes)
    known = _REASONS | RANK_REASONS
    for code in codes:
        if code not in known:
            raise InputError(
                f"{code!r} is no check that can be ignored. {suggest(str(code), known)}"
            )
    return codes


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
            f"No backward pass or optimiser step was seen{seen}. If the learner runs in a child "
            f"process, {_IN_THE_WORKER}. To test an environment alone, use `workbench check-env`."
        )
    return Doubt(UNSEEN, why)


def coverage(
    ran: set[str], compiled: bool, data: dict[str, Any], modules: Mapping[str, Any]
) -> tuple[list[str], dict[str, str]]:
    """Gives a report's `checked` and `not_checked`, from the checks that `ran` on real data."""
    checked = ran | ({"shape.mismatch"} if "shape.broadcast" in ran else set())
    reasons = {code: why for code, why in _REASONS.items() if code not in checked}
    if compiled:  # Shapes were seen around the compiled code, but not inside it.
        checked -= {"shape.broadcast", "shape.mismatch"}
        reasons |= dict.fromkeys(("shape.broadcast", "watch.compiled"), _COMPILED)
    untraced = data["backward_passes"] - data["traced_backward_passes"]
    if untraced:
        reasons["watch.untraced"] = (
            f"{untraced:,} of {data['backward_passes']:,} updates had only the hooks; "
            "--trace traces all"
        )
    if others := [name for name in _OTHER_FRAMEWORKS if name in modules]:
        reasons["watch.framework"] = f"only torch's operations are traced, not {others[0]}'s"
    reasons["watch.native"] = (
        "C++ and CUDA code outside torch, and other processes, are seen only by what they return"
    )
    return sorted(checked), reasons
