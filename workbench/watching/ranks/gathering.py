"""Joins the ranks' own reports into one, and compares the ranks."""

import itertools
import re
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import asdict, replace
from typing import Any

from workbench.core.checks import Check
from workbench.core.common_checks import INF, MISMATCH, NAN
from workbench.core.files import replace_file, strict_json
from workbench.core.findings import Finding, Report
from workbench.runs.folder import FINDINGS, REPORT, STATUS
from workbench.runs.verdict import (
    KILLED,
    RUNNING,
    UNSEEN,
    Doubt,
    mark_inconclusive,
)
from workbench.watching.comments import ACCEPTED, with_comments
from workbench.watching.coverage import irrelevant_to_all
from workbench.watching.findings import SCRIPT_ERROR, exit_finding, in_order
from workbench.watching.incidents import Sink
from workbench.watching.ranks import diverged, duplicate
from workbench.watching.ranks.diverged import DIVERGED
from workbench.watching.ranks.duplicate import DUPLICATE
from workbench.watching.ranks.group import RankGroup

RANKS = Check(
    code="watch.ranks",
    severities=(),
    commands=("watch",),
    summary="Some ranks did not join the run.",
    explanation="""
        The ranks meet in files, so each must be watched, and on several machines `--runs` must be a
        folder that they share, with working file locks.
    """,
    language="sh",
    bad="torchrun --nnodes=2 -m workbench watch train.py",
    good="torchrun --nnodes=2 -m workbench watch --runs /shared/runs train.py",
)

JOIN_SECONDS = 10.0
_STATES = ("stopped", "failed", "running", "interrupted", "finished")
_LOST_PEER = re.compile(
    r"gloo|nccl|Dist(Backend|Network|Store)Error|by (remote )?peer", re.IGNORECASE
)
_ALL_PAIRS_UP_TO = 16


def gather(group: RankGroup, own: Report, ignore: Collection[str]) -> Report:
    """Call it with the group `locked`."""
    summaries = {rank: group.summary(rank) for rank in group.joined()}
    reports = {rank: _report_of(group, rank, summary, own) for rank, summary in summaries.items()}
    draws = {rank: summary["draws"] for rank, summary in summaries.items() if "draws" in summary}
    report = combine(reports, draws, group.weights, group.size, ignore)
    report.data["run"] = str(group.folder)
    return report


def combine(
    reports: dict[int, Report],
    draws: dict[int, dict[str, Any]],
    weights: Callable[[int], list[dict[str, Any]]],
    size: int,
    ignore: Collection[str],
) -> Report:
    """Takes each rank's own report, what `Draws` recorded there, and its weights' fingerprints."""
    state = min((report.data["state"] for report in reports.values()), key=_STATES.index)
    compared, checked = _compare(draws, weights, state == "running")
    checked |= {code for report in reports.values() for code in report.checked}
    not_checked = {
        code: why
        for report in reports.values()
        for code, why in list(report.not_checked.items())[bool(report.reason) :]
        if code not in checked
    }
    not_checked |= {c.code: c.unchecked for c in (DUPLICATE, DIVERGED) if c.code not in checked}
    if absent := [rank for rank in range(size) if rank not in reports]:
        not_checked[RANKS.code] = (
            f"{_named(absent).lower()} did not join this run; watch every rank, and on several "
            "machines give --runs a folder that they share"
        )
    first = next(iter(reports.values()))
    ended = next(report for report in reports.values() if report.data["state"] == state)
    kept = ("state", "exit_status", "steps", "env_steps")
    ranks = [
        {"rank": rank} | {key: r.data.get(key, 0) for key in kept} for rank, r in reports.items()
    ]
    data = first.data | {"state": state, "ranks": ranks}
    data |= {key: ended.data[key] for key in ("exit_status", "recorder") if key in ended.data}
    data["irrelevant"] = [c for c in irrelevant_to_all(reports.values()) if c in not_checked]
    findings = in_order([*_own_findings(reports), *map(with_comments, compared)], ignore)
    device = "+".join(sorted({part for r in reports.values() for part in r.device.split("+")}))
    report = Report("watch", first.target, device, findings, sorted(checked), not_checked, data)
    if doubt := _doubt_about(reports, absent):
        mark_inconclusive(report, doubt)
    return report


def _doubt_about(reports: dict[int, Report], absent: list[int]) -> Doubt | None:
    """One rank that was not seen is enough, unless it only acts for others that learn."""
    trained = any(report.conclusive for report in reports.values())
    for report in reports.values():
        data = report.data
        acts = data.get("env_steps") and not (data.get("steps") or data.get("backward_passes"))
        code = next(iter(report.not_checked), UNSEEN.code)  # A doubt is listed first.
        excused = trained and acts and code == UNSEEN.code
        if report.reason and not excused:
            alike = [each for each, other in reports.items() if other.reason == report.reason]
            whose = f"{_named(alike)}: " * (len(alike) < len(reports))
            return Doubt(code, whose + report.reason)
    if absent:
        why = "did not join this run. Watch every rank, with one --runs folder that they share."
        return Doubt(UNSEEN.code, f"{_named(absent)} {why}")
    return None


def publish(group: RankGroup, report: Report) -> None:
    """Replaces the run's files, since any rank may turn out to be the last."""
    status = {"state": report.data["state"], "step": report.data.get("steps", 0)}
    files = {REPORT: strict_json(report.to_dict()) + "\n", STATUS: strict_json(status) + "\n"}
    if status["state"] != "running":
        files[FINDINGS] = "".join(strict_json(asdict(found)) + "\n" for found in report.findings)
    for name, text in files.items():
        replace_file(group.folder / name, text.encode(), durable=status["state"] != "running")


def leave(
    group: RankGroup, own: Report, ignore: Collection[str], patience: float
) -> tuple[Report, bool]:
    """Gives the common report, and whether this rank is the last. The others get `patience`
    seconds to finish and no more, since they may be waiting for this one.
    """
    started = time.monotonic()
    # A rank that failed must not keep the launcher from ending the job.
    while own.data["state"] == "finished" and len(group.joined()) < group.size:
        if time.monotonic() - started > JOIN_SECONDS:
            break
        time.sleep(0.05)
    with group.locked():
        group.write_summary(group.summary(group.rank) | {"report": own.to_dict()})
        group.leave()
        last = not any(map(group.is_alive, group.joined()))
        publish(group, report := gather(group, own, ignore))
    complete = last
    while not complete and time.monotonic() - started < patience:
        time.sleep(0.05)
        with group.locked():
            if complete := not any(map(group.is_alive, group.joined())):
                publish(group, report := gather(group, own, ignore))
    if last:
        group.close_rendezvous()
    return report, last


def _report_of(group: RankGroup, rank: int, summary: dict[str, Any], own: Report) -> Report:
    if "report" in summary:
        report = Report.from_dict(summary["report"])
    else:
        report = Report("watch", own.target, own.device, data={"state": "running"})
        mark_inconclusive(report, RUNNING)
    if report.data["state"] == "running" and rank != group.rank and not group.is_alive(rank):
        report.data |= {"state": "failed", "exit_status": 1}
        words = "The process was killed, or left without finishing its report."
        report.findings.append(exit_finding(1, words))
        mark_inconclusive(report, KILLED)
    return report


def _named(ranks: list[int]) -> str:
    if len(ranks) == 1:
        return f"Rank {ranks[0]}"
    if len(ranks) > 2 and ranks == list(range(ranks[0], ranks[-1] + 1)):
        return f"Ranks {ranks[0]} to {ranks[-1]}"
    return f"Ranks {', '.join(map(str, ranks[:-1]))} and {ranks[-1]}"


def sameness(found: Finding) -> tuple[Any, ...]:
    """Gives what is equal in two processes' findings of one fault."""
    placed = found.code != SCRIPT_ERROR.code and found.where.file
    what = str([found.evidence.get(key) for key in ("stage", "op", "parameters")])
    key = found.code, found.severity, found.where.file, found.where.line
    return *key, what if placed else found.message


def _own_findings(reports: dict[int, Report]) -> list[Finding]:
    """What several ranks found is told once, and what one rank did to the others goes under it."""
    groups: dict[Any, tuple[Finding, list[int]]] = {}
    for rank, report in reports.items():
        for found in report.findings:
            ranks = groups.setdefault(sameness(found), (found, []))[1]
            ranks += [rank] * (rank not in ranks)
    causes = [pair for pair in groups.values() if not _is_caught_from_another(pair[0])]
    told = []
    for found, ranks in groups.values():
        root = _root_of(found, ranks, causes)
        if root is not None:
            root.evidence.setdefault("other_ranks", []).append(
                {"ranks": ranks, "code": found.code, "message": found.message}
            )
            continue
        message = f"{_named(ranks)}: {found.message}"
        if found.code == SCRIPT_ERROR.code and _is_caught_from_another(found):
            early = [rank for rank, report in reports.items() if report.data["state"] == "finished"]
            if early:
                steps = reports[early[0]].data.get("steps", 0)
                message += (
                    f" {_named(early)} had already finished, after {steps:,} optimiser steps."
                )
        found.evidence.update(rank=ranks[0], ranks=ranks)
        told.append(replace(found, message=message))
    return told


def _is_caught_from_another(found: Finding) -> bool:
    """A collective fails when a peer is gone, and carries a peer's NaN into the gradients."""
    if found.code == SCRIPT_ERROR.code:
        return bool(_LOST_PEER.search(found.evidence.get("error", "")))
    operation = str(found.evidence.get("op"))
    collective = any(word in operation for word in ("reduce", "gather", "broadcast", "recv"))
    reached = (found.evidence.get("consequences") or [{}])[0].get("sink")
    unseen = "count" not in found.evidence and reached in (Sink.GRADIENT, Sink.WEIGHTS)
    return found.code in (NAN.code, INF.code) and (collective or unseen)


def _root_of(
    found: Finding, ranks: list[int], causes: list[tuple[Finding, list[int]]]
) -> Finding | None:
    kinds = [NAN.code, INF.code]
    kinds += [SCRIPT_ERROR.code, MISMATCH.code] if found.code == SCRIPT_ERROR.code else []
    errors = (
        pair for pair in causes if pair[0].evidence.get(ACCEPTED, pair[0].severity) == "error"
    )
    roots = (f for f, of in errors if f.code in kinds and of != ranks)
    return next(roots, None) if _is_caught_from_another(found) else None


def _compare(
    draws: dict[int, dict[str, Any]],
    weights_of: Callable[[int], list[dict[str, Any]]],
    running: bool,
) -> tuple[list[Finding], set[str]]:
    ranks = list(draws)
    pairs = list(itertools.combinations(ranks, 2))
    if len(ranks) > _ALL_PAIRS_UP_TO:  # Neighbours, and each with the first.
        pairs = [(a, b) for a, b in pairs if a == ranks[0] or b == a + 1]
    found: list[Finding] = []
    checked = set()
    split = False
    for pair in pairs:
        ours, theirs = (draws[rank] for rank in pair)
        if pair[0] == ranks[0]:
            weights = [weights_of(rank) for rank in pair]
            parameters = diverged.compare(weights[0], weights[1], pair)
            checked |= {DIVERGED.code} if parameters else set()
            # Other weights give the same loss only as parts of one model, with one batch.
            own = any(not (p.started_equal or p.shares_gradients) for p in parameters)
            split |= own and bool(duplicate.same_losses(ours, theirs))
            latest = [records[-1] for records in weights if records]
            found += diverged.judge(parameters, pair, latest, running)
        if all(any(record.values()) for record in (ours, theirs)):
            checked.add(DUPLICATE.code)
            found += duplicate.judge(ours, theirs, pair)
    replicated = ("started_equal", "same_gradients")
    return _once(f for f in found if not split or all(map(f.evidence.get, replicated))), checked


def _once(findings: Iterable[Finding]) -> list[Finding]:
    """The first pair of ranks stands for all that show the same."""
    groups: dict[Any, list[Finding]] = {}
    for found in findings:
        key = found.code, found.severity, found.fix, found.evidence.get("generator")
        groups.setdefault(key, []).append(found)
    told = []
    for first, *others in groups.values():
        ranks = sorted({rank for found in (first, *others) for rank in found.evidence["ranks"]})
        more = f" In all it concerns {_named(ranks).lower()}." if len(ranks) > 2 else ""
        told.append(
            replace(first, message=first.message + more, evidence=first.evidence | {"ranks": ranks})
        )
    return told
