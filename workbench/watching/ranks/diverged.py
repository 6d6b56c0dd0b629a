"""Finds weights that were meant to be replicas on all ranks, and differ."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from workbench.core.checks import Check
from workbench.core.findings import Finding, Severity, Where

DIVERGED = Check(
    code="rank.diverged",
    severities=("error", "warning", "note"),
    commands=("watch",),
    summary="The ranks' copies of a parameter differ.",
    explanation="""
        | A parameter differs at the end, and | Verdict |
        |---|---|
        | Its gradients are the same, but it was never broadcast, or `lr` differs | Error |
        | Its gradients are the same, but one rank changed it | Error |
        | It started equal, but has its own gradients | Error; a warning while the script runs |
        | It started unequal, in a process group that exchanges nothing | Error |
        | It started unequal and has its own gradients: a shard, or a separate model | Note |
        | It is averaged now and then, or one rank changed it after the last step | Nothing |
        | The ranks are parts of one model, with one loss | Nothing |

        Parameters are matched by optimiser, name and shape (up to 16 optimisers of 512 each), and
        are equal within 10⁻⁵ of their norm. They are compared at each of the first 64 steps, then
        at steps an eighth of the run apart, and at the end. DTensors, and weights that no
        `torch.optim` optimiser steps, are not compared.
    """,
    bad="loss = ddp_model.module(obs).mean()  # goes around the wrapper",
    good="loss = ddp_model(obs).mean()",
    unchecked="no parameter was in an optimiser on two ranks",
)

TOLERANCE = 1e-5
"""Of a tensor's norm. Sums in another order differ by less."""

Records = list[dict[str, Any]]


@dataclass
class Parameter:
    """How one parameter compares between two ranks."""

    name: str
    place: dict[str, Any]
    constant: bool
    """It started filled with one number, so starting equal says nothing."""
    started_equal: bool
    equal: bool
    """At the latest comparison."""
    since: tuple[int, int]
    """The optimiser steps of the last comparison that was equal, and of the one after."""
    shares_gradients: bool
    reconciled: bool
    """It became equal again in the later half of the run."""
    rewritten: bool
    """The script changed it between steps in that half, as averaging does."""
    settings: str
    """How the optimisers' settings differ, in words."""
    norms: tuple[float, float]

    @property
    def layer(self) -> str:
        return self.name.rpartition(".")[0] or self.name


def compare(ours: Records, theirs: Records, ranks: tuple[int, int]) -> list[Parameter]:
    found: list[Parameter] = []
    for head in (record for record in ours if "parameters" in record):
        mine, other = (
            [r for r in all if r["optimiser"] == head["optimiser"]] for all in (ours, theirs)
        )
        by_step = {record["own_step"]: record for record in other[1:]}
        pairs = [(r, by_step[r["own_step"]]) for r in mine[1:] if r["own_step"] in by_step]
        if len(pairs) > 1:
            found += _parameters(head, other[0], pairs, ranks)
    return found


def _parameters(
    head: dict[str, Any],
    other: dict[str, Any],
    pairs: list[tuple[Any, Any]],
    ranks: tuple[int, int],
) -> Iterator[Parameter]:
    place = {key: head[key] for key in ("file", "line", "source")}
    settings = next(filter(None, (_other_settings(*pair, ranks) for pair in pairs)), "")
    for i, (one, twin) in enumerate(zip(head["parameters"], other["parameters"], strict=False)):
        seen = [(a, b) for a, b in pairs if a["weights"][i] and b["weights"][i]]
        # After training, one rank may load its best weights, or all may average theirs.
        changed = seen and any(i in record.get("afterwards", ()) for record in seen[-1])
        if changed and len(seen) > 2 and _close(*(record["weights"][i] for record in seen[-2])):
            seen.pop()
        if (one["name"], one["shape"]) != (twin["name"], twin["shape"]) or len(seen) < 2:
            continue
        equal = [_close(a["weights"][i], b["weights"][i]) for a, b in seen]
        gradients = [
            (a["gradients"][i], b["gradients"][i])
            for a, b in seen
            if "gradients" in a and "gradients" in b
        ]
        shared = [_close(a, b) for a, b in gradients if a and b and (a[0] or b[0])]
        if not shared:  # It does not learn.
            continue
        first = equal.index(False) if False in equal else 0
        last = max((at for at, same in enumerate(equal) if same), default=-1)
        steps = [a["step"] for a, _ in seen]
        rewritten = max(dict(record["rewritten"]).get(i, -1) for record in seen[-1])
        lately = seen[-1][0]["own_step"] / 2
        yield Parameter(
            name=one["name"],
            place=place,
            constant=one["constant"],
            started_equal=equal[0],
            equal=equal[-1],
            since=(steps[max(last, 0)], steps[min(last + 1, len(steps) - 1)]),
            shares_gradients=2 * sum(shared) > len(shared),
            reconciled=last > first and seen[last][0]["own_step"] >= lately,
            rewritten=rewritten >= lately,
            settings=settings,
            norms=(seen[-1][0]["weights"][i][0], seen[-1][1]["weights"][i][0]),
        )


def _close(one: list[float], other: list[float]) -> bool:
    limit = TOLERANCE * max(one[0], other[0])
    return all(abs(a - b) <= limit for a, b in zip(one, other, strict=True))


def _other_settings(one: dict[str, Any], other: dict[str, Any], ranks: tuple[int, int]) -> str:
    for ours, theirs in zip(one.get("settings", []), other.get("settings", []), strict=False):
        for name in (name for name in ours if theirs.get(name, ours[name]) != ours[name]):
            first = f"{name} is {ours[name]:g} on rank {ranks[0]}"
            return f"{first} and {theirs[name]:g} on rank {ranks[1]}"
    return ""


def judge(
    parameters: list[Parameter], ranks: tuple[int, int], latest: Records, running: bool
) -> Iterator[Finding]:
    """`latest` is each rank's last record."""
    apart = [p for p in parameters if not p.equal]
    # A bias of zeros follows its layer's weight, which may be a shard or a rank's own.
    own_layers = {p.layer for p in apart if not (p.started_equal or p.shares_gradients)}
    synced = [p for p in parameters if p.shares_gradients and (p.equal or not p.settings)]
    grouped, exchanged = (any(r.get(key) for r in latest) for key in ("grouped", "exchanged"))
    causes: dict[tuple[Severity, str, str], list[Parameter]] = {}
    for p in apart:
        own = p.layer in own_layers or (p.constant and bool(own_layers) and not synced)
        cause = _cause(p, own, bool(synced), grouped, exchanged)
        if cause and running and cause[0] == "error" and not p.shares_gradients:
            cause = "warning", *cause[1:]  # The first averaging may be yet to come.
        if cause:
            causes.setdefault(cause, []).append(p)
    for (severity, why, fix), named in causes.items():
        yield _finding(severity, why, fix, named, ranks)


def _cause(
    p: Parameter, own: bool, others_synced: bool, grouped: bool, exchanged: bool
) -> tuple[Severity, str, str] | None:
    if p.shares_gradients and not p.started_equal:
        why = "Their gradients are averaged, but they never started from the same values."
        return "error", why, "Broadcast rank 0's weights before training, as DDP does."
    if p.shares_gradients and p.settings:
        why = f"Their gradients are the same, but the optimiser's {p.settings}."
        return "error", why, "Give every rank the same optimiser settings and schedule."
    if p.reconciled or (p.rewritten and not p.shares_gradients):
        return None
    if p.shares_gradients:
        why = "Their gradients are the same, so the optimiser's state differs, or something else "
        why += "changes the weights on one rank."
        return "error", why, "Load checkpoints, and change weights, alike on every rank."
    meant = f"If that is meant, use --ignore {DIVERGED.code}."
    if not own and others_synced:
        why = "Their gradients differ between the ranks, while other parameters' are averaged."
        return "error", why, f"Include them in the all-reduce, or in the DDP module. {meant}"
    fix = "Average the gradients before each step: call the model through its DDP wrapper, or "
    fix += f"all-reduce each parameter's grad. {meant}"
    if grouped and not p.settings and not own:
        return "error", "They started equal, but each rank steps with its own gradients.", fix
    if grouped and not (p.settings or exchanged or others_synced):
        why = "The ranks joined a process group, but exchange neither weights nor gradients."
        return "error", why, f"Start from rank 0's weights. {fix}"
    why = "Each rank has its own values and gradients, as in shards or separate models."
    return "note", why, "If they are meant to be replicas, wrap them in DDP."


def _finding(
    severity: Severity, why: str, fix: str, named: list[Parameter], ranks: tuple[int, int]
) -> Finding:
    first = min(named, key=lambda p: (p.started_equal, p.since))
    after, by = first.since
    if not first.started_equal:
        when, step = f"from the start (optimiser step {after:,})", after
    elif by - after <= 1 or after < 1:
        when, step = f"since optimiser step {after:,}", after
    else:
        when, step = f"since an optimiser step from {after:,} to {by - 1:,}", after
    more = f" and {len(named) - 1:,} more" if len(named) > 1 else ""
    message = f"Ranks {ranks[0]} and {ranks[1]} differ in {first.name}{more}, {when}. {why}"
    evidence = {
        "ranks": list(ranks),
        "parameter": first.name,
        "parameters": [p.name for p in named[:20]],
        "optimizer_step": step,
        "started_equal": first.started_equal,
        "same_gradients": first.shares_gradients,
        "norms": list(first.norms),
        **first.place,
    }
    where = Where(first.place["file"], first.place["line"], step)
    return DIVERGED.finding(severity, message, fix, where, evidence)
