"""Joins the accounts of a run's processes into one report."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple

from workbench.core.findings import Finding, Report
from workbench.runs.verdict import UNSEEN, Doubt, mark_inconclusive, why_unfinished
from workbench.watching.coverage import irrelevant_to_all
from workbench.watching.findings import in_order
from workbench.watching.processes import echoes
from workbench.watching.processes.accounts import Account
from workbench.watching.ranks import gathering

_COUNTS = ("steps", "env_steps", "backward_passes", "traced_backward_passes", "traced_operations")
_MOST_LISTED = 200

Fingerprints = Callable[[Account], list[dict[str, Any]]]


class _Part(NamedTuple):
    """A process, or all the ranks of one distributed job."""

    report: Report
    accounts: list[Account]
    is_job: bool = False

    @property
    def trains(self) -> bool:
        return any(account.trains for account in self.accounts)


def merge(
    accounts: list[Account], weights: Fingerprints, ignore: Collection[str], command_failed: bool
) -> Report | None:
    """Changes the accounts. Gives None if none of them has anything to say."""
    echoes.join_values(accounts)
    echoes.fold_failures(accounts, command_failed)
    telling = sorted(filter(_has_news, accounts), key=lambda account: account.number)
    outermost = [account for account in accounts if account.is_main or account in telling]
    outermost = [account for account in outermost if not account.depth]
    parts = _parts(telling or outermost, weights, ignore)
    if not parts:
        return None
    lead = max(parts, key=lambda part: (part.trains, bool(part.report.data.get("env_steps"))))
    working = [part for part in parts if part.trains] or [lead]
    checked = {code for part in parts for code in part.report.checked}
    reasons = {
        code: why
        for report in (part.report for part in working[::-1])
        for code, why in list(report.not_checked.items())[bool(report.reason) :]
        if code not in checked
    }
    data = _data(lead, parts) | _ending(accounts, outermost)
    data["irrelevant"] = [c for c in irrelevant_to_all([p.report for p in working]) if c in reasons]
    if len(telling) > 1 or any(account.depth for account in telling):
        data["processes"] = [_listed(account) for account in telling[:_MOST_LISTED]]
    device = "+".join(sorted({kind for p in working for kind in p.report.device.split("+")}))
    findings = in_order(_named_findings(parts, "processes" in data), ignore)
    report = Report("watch", lead.report.target, device, findings, sorted(checked), reasons, data)
    if doubt := why_unfinished(report) or _doubt_about(parts, lead):
        mark_inconclusive(report, doubt)
    return report


def _has_news(account: Account) -> bool:
    """A launcher has none."""
    data = account.report.data
    seen = data.get("env_steps") if account.learns or not account.depth else 0
    return bool(
        account.trains or account.is_doubted or account.report.findings or seen or data["series"]
    )


def _parts(accounts: list[Account], weights: Fingerprints, ignore: Collection[str]) -> list[_Part]:
    ranked = [a for a in accounts if a.place and a.draws is not None and (a.learns or not a.depth)]
    jobs: dict[Any, dict[int, Account]] = {}
    turns: Counter[Any] = Counter()
    for account in ranked:
        # A rank's children inherit its variables, and a script may start one job after another.
        if account.place and account.depth == min(
            a.depth for a in ranked if a.place == account.place
        ):
            name, rank, size = account.place
            jobs.setdefault((name, size, turns[name, rank, size]), {})[rank] = account
            turns[name, rank, size] += 1
    parts = []
    for (_, size, _), ranks in jobs.items():
        # A `with` block that was entered before its process became a rank stands alone.
        if not all(account.has_block for account in ranks.values()):
            ranks = dict(sorted(ranks.items()))
            reports = {rank: account.report for rank, account in ranks.items()}
            draws = {rank: account.draws or {} for rank, account in ranks.items()}
            records = {rank: weights(account) for rank, account in ranks.items()}
            report = gathering.combine(reports, draws, records.__getitem__, size, ignore)
            parts.append(_Part(report, list(ranks.values()), is_job=True))
    taken = {account.key for part in parts for account in part.accounts}
    parts += [_Part(a.report, [a]) for a in accounts if a.key not in taken]
    return sorted(parts, key=lambda part: part.accounts[0].number)


def _data(lead: _Part, parts: list[_Part]) -> dict[str, Any]:
    """Has the first learner's account of the algorithm, and everybody's counts and curves."""
    every = [part.report.data for part in parts]
    counted = [part.report.data for part in parts if part.trains or part is lead]
    if not any(data.get("env_steps") for data in counted):
        counted = every
    data = lead.report.data | {key: sum(each.get(key, 0) for each in counted) for key in _COUNTS}
    data["series"] = {name: s for each in every for name, s in each.get("series", {}).items()}
    data["return"] = next(filter(None, (each.get("return") for each in (data, *every))), None)
    recorders = [each.get("recorder", {}) for each in (*counted, *every)]
    data["recorder"] = next((saved for saved in recorders if "weights" in saved), data["recorder"])
    return data


def _ending(accounts: list[Account], outermost: list[Account]) -> dict[str, Any]:
    """A run lasts as long as its outermost processes, but any process may stop it or fail it."""
    for state, among in (
        ("running", outermost),
        ("stopped", accounts),
        ("failed", [*outermost, *accounts]),
        ("interrupted", outermost),
    ):
        for account in among:
            if account.state == state:
                return {"state": state, "exit_status": account.report.data["exit_status"]}
    return {"state": "finished", "exit_status": 0}


def _listed(account: Account) -> dict[str, Any]:
    kept = ("state", "exit_status", "steps", "env_steps")
    return account.describe() | {key: account.report.data.get(key, 0) for key in kept}


def _named_findings(parts: list[_Part], named: bool) -> list[Finding]:
    """What several processes found is told once."""
    if not named:
        return parts[0].report.findings
    groups: dict[Any, tuple[Finding, list[_Part]]] = {}
    for part in parts:
        times: Counter[Any] = Counter()
        for found in part.report.findings:
            key = gathering.sameness(found)
            groups.setdefault((key, times[key]), (found, []))[1].append(part)
            times[key] += 1
    told = []
    for found, (first, *others) in groups.values():
        if not (first.is_job or "process" in found.evidence):
            account = first.accounts[0]
            found.evidence["process"] = account.describe()
            if account.number or others or sum(p.accounts[0].is_main for p in parts) > 1:
                more = f" and {len(others):,} more" * bool(others)
                found = replace(found, message=f"{account.label}{more}: {found.message}")
        every = (account.number for part in (first, *others) for account in part.accounts)
        if others:
            found.evidence["processes"] = sorted(every)
        told.append(found)
    return told


def _doubt_about(parts: list[_Part], lead: _Part) -> Doubt | None:
    """A process that only acts or computes gradients is excused, if another was seen to learn."""
    learned = any(part.report.conclusive for part in parts)
    for part in sorted(parts, key=lambda part: part is not lead):
        report, account = part.report, part.accounts[0]
        needs_proof = part.is_job or account.is_doubted or report.data.get("steps")
        if report.reason and (needs_proof or not learned):
            whose = f"{account.label}: " * (len(parts) > 1 and not part.is_job)
            return Doubt(next(iter(report.not_checked), UNSEEN.code), whose + report.reason)
    return None
