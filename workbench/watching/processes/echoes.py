"""One fault often shows in several processes. This keeps the finding that is nearest its cause."""

import re
from dataclasses import replace

from workbench.core.common_checks import INF, NAN
from workbench.core.findings import Finding
from workbench.watching.comments import ACCEPTED
from workbench.watching.processes.accounts import Account

_LOST_PIPE = re.compile(r"(EOF|BrokenPipe|ConnectionReset|ConnectionRefused)Error")
# How Python, torch, joblib and Ray say that a child has failed.
_LOST_CHILD = re.compile(
    rf"{_LOST_PIPE.pattern}|SystemExit|Empty|CalledProcessError|ChildFailedError"
    r"|Process(Raised|Exited)Exception|BrokenProcessPool|TerminatedWorkerError"
    r"|(RayActor|ActorDied|ActorUnavailable|WorkerCrashed)Error|RuntimeError: DataLoader worker"
)
_SAME_TIME_SECONDS = 10.0
_ORIGIN = {"stage", "op", "module", "located", "file", "line", "source", "context", "library"}
_ORIGIN |= {"cell", "environment", "inputs", "trace_from", "command", ACCEPTED}

_Told = tuple[Account, Finding]


def _fold(echo: _Told, cause: Finding) -> None:
    account, found = echo
    account.report.findings.remove(found)
    told = account.describe() | {"code": found.code, "message": found.message}
    cause.evidence.setdefault("other_processes", []).append(told)


def _values(account: Account) -> list[Finding]:
    return [found for found in account.report.findings if found.code in (NAN.code, INF.code)]


# Failures


def _is_failure(found: Finding) -> bool:
    return "exit_status" in found.evidence


def _errors_in(found: Finding) -> list[str]:
    """Gives the exceptions that a finding tells of, itself or as its consequences."""
    told = [found.evidence, *found.evidence.get("consequences", ())]
    return [each["error"].removesuffix("…") for each in told if "error" in each]


def fold_failures(accounts: list[Account], command_failed: bool) -> None:
    """Lists a parent's failure under its child's, and drops those that did the run no harm.

    A launcher's probe may fail, and the script may handle a task's exception.
    """
    causes = [(account, found) for account in accounts for found in _endings(account)]
    tasks = [(account, Finding.from_dict(t)) for account in accounts for t in account.failed_tasks]
    needed: list[Finding] = []
    outermost = [account for account in accounts if not account.depth]
    last = max(outermost, key=lambda account: account.time, default=None)
    for account in sorted(accounts, key=lambda account: account.depth):
        for found in list(filter(_is_failure, account.report.findings)):
            fitting = [cause for cause in (*causes, *tasks) if _follows((account, found), cause)]
            if fitting:
                child, cause = max(fitting, key=lambda c: (c[0].learns, c[0].depth, -c[0].time))
                _fold((account, found), cause)
                needed.append(cause)
                if cause not in child.report.findings:
                    child.report.findings.append(cause)
            elif not any(found is cause for cause in needed):
                fails_command = command_failed and account is last
                if not (fails_command or _matters(account, found, accounts)):
                    account.report.findings.remove(found)
                    if account.state == "failed":
                        account.report.data |= {"state": "finished", "exit_status": 0}


def _endings(account: Account) -> list[Finding]:
    """Gives the findings that tell why a process, or a task of it, did not end well."""
    told = [found for found in account.report.findings if _is_failure(found) or _errors_in(found)]
    return told + (_values(account)[:1] if account.state == "stopped" else [])


def _follows(echo: _Told, cause: _Told) -> bool:
    (parent, found), (child, reason) = echo, cause
    if child.depth <= parent.depth:
        return False
    shown = " ".join(found.evidence.get("traceback", "").split())
    if any(error in shown for error in _errors_in(reason)):
        return True
    error = found.evidence.get("error", "SystemExit")
    is_lost = bool(_LOST_CHILD.match(error))
    if child.state not in ("failed", "stopped") or _LOST_PIPE.match(" ".join(_errors_in(reason))):
        return False
    if child.learns:
        return is_lost or not parent.trains
    return is_lost and abs(parent.time - child.time) < _SAME_TIME_SECONDS


def _matters(account: Account, found: Finding, accounts: list[Account]) -> bool:
    if account.is_main:
        return True
    if account.depth and _LOST_PIPE.match(found.evidence.get("error", "")):  # Its parent has gone.
        others = (other.state for other in accounts if other is not account)
        return account.trains and {"failed", "stopped"}.isdisjoint(others)
    return account.learns


# Non-finite values


def join_values(accounts: list[Account]) -> None:
    """Joins a value's origin in a worker to what it reached in the process that got it.

    Only that process knows whether the value did any harm.
    """
    for worker in sorted(accounts, key=lambda account: -account.depth):
        for found in _values(worker) if worker.depth and not worker.trains else ():
            others = [
                (other, theirs)
                for other in accounts
                if other.trains or other.depth < worker.depth
                for theirs in _values(other)
            ]
            if _is_origin(found):
                _pass_on((worker, found), others, any(other.trains for other in accounts))
            elif others:  # It was sent there, as an action or a weight.
                _fold((worker, found), others[0][1])


def _is_origin(found: Finding) -> bool:
    evidence = found.evidence
    return evidence.get("stage") == "env" or ("inputs" in evidence and evidence["op"] != "tensor")


def _pass_on(source: _Told, others: list[_Told], trained: bool) -> None:
    worker, found = source
    for _, theirs in others:
        if "process" in theirs.evidence and theirs.where.line == found.where.line:
            _fold(source, theirs)  # Another worker has shown this line.
            return
    for other, theirs in others:
        came = theirs.evidence.get("stage") == "env" or not _is_origin(theirs)
        same = found.evidence.get("field") == theirs.evidence.get("field", "")
        same |= "field" not in theirs.evidence or theirs.code == found.code
        if came and same and "process" not in theirs.evidence:
            findings = other.report.findings
            findings[findings.index(theirs)] = _joined(source, theirs)
            worker.report.findings.remove(found)
            return
    reached = {each["sink"] for each in found.evidence["consequences"]}
    is_harmless = trained and all(theirs.severity != "error" for _, theirs in others)
    if is_harmless and found.severity == "error" and reached <= {"observation", "reward"}:
        words = f"{found.message} The script seems to deal with it: training stayed finite."
        findings = worker.report.findings
        findings[findings.index(found)] = replace(found, severity="warning", message=words)


def _joined(source: _Told, theirs: Finding) -> Finding:
    worker, found = source
    origin = {key: value for key, value in found.evidence.items() if key in _ORIGIN}
    arrival = {key: value for key, value in theirs.evidence.items() if key not in _ORIGIN}
    path = [*found.evidence["path"][:1], *theirs.evidence["path"][1:]]
    evidence = found.evidence | arrival | origin | {"path": path, "process": worker.describe()}
    sequel = re.search(r"(At step|On the reset after|It reached) .*", theirs.message)
    opening = found.message.partition(" It reached ")[0]
    message = f"{worker.label}: {opening} {sequel[0] if sequel else ''}".strip()
    severity = "note" if ACCEPTED in origin else theirs.severity
    where = found.where
    if theirs.evidence.get("stage") == "env":
        where = replace(where, step=theirs.where.step, index=theirs.where.index)
    return replace(found, severity=severity, message=message, where=where, evidence=evidence)
