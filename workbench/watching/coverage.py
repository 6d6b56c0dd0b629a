"""What a watched run could not check, and why."""

from collections.abc import Iterable, Mapping
from typing import Any

from workbench.errors import InputError, suggest

_NO_UPDATE = "no backward pass was seen"
_NO_BUFFER = "no rollout buffer that shows this was seen"
_REASONS = {
    "value.nan": _NO_UPDATE,
    "value.inf": _NO_UPDATE,
    "value.growth": "no finite loss was seen",
    "shape.broadcast": _NO_UPDATE,
    "grad.missing": "no optimiser took enough steps",
    "target.stale": "no target network was seen beside a learning twin for long enough",
    "ppo.ratio": "no probability ratio was seen at the first update after a rollout",
    "rollout.returns": _NO_BUFFER,
    "rollout.boundary": _NO_BUFFER,
    "policy.collapse": "no action was drawn through torch.distributions or torch.multinomial",
    "policy.saturated": "no continuous action with bounds was seen",
}
RANK_REASONS = {
    "rank.duplicate": "fewer than two ranks were seen to train",
    "rank.diverged": "no parameter was in an optimiser on two ranks",
}
_OTHER_FRAMEWORKS = ("jax", "tensorflow")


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


def not_checked(
    checked: set[str], data: dict[str, Any], modules: Mapping[str, Any]
) -> dict[str, str]:
    reasons = {code: why for code, why in _REASONS.items() if code not in checked}
    untraced = data["backward_passes"] - data["traced_backward_passes"]
    if untraced:
        reasons["watch.untraced"] = (
            f"{untraced:,} of {data['backward_passes']:,} updates had only the sentinels; "
            "--trace traces all"
        )
    counters = getattr(modules.get("torch._dynamo.utils"), "counters", {})
    if counters.get("stats", {}).get("unique_graphs"):
        reasons["watch.compiled"] = (
            "torch.compile fuses operations out of sight; TORCH_COMPILE_DISABLE=1 shows them"
        )
    if others := [name for name in _OTHER_FRAMEWORKS if name in modules]:
        reasons["watch.framework"] = f"only torch's operations are traced, not {others[0]}'s"
    reasons["watch.native"] = (
        "C++ and CUDA code outside torch, and other processes, are seen only by what they return"
    )
    return reasons
