"""Prints each finding on standard error while the script still runs, once for the whole run.

A finding is often revised just after it is made: it moves to a better line, or is folded into its
cause. So it first waits for a moment. The run's processes agree on who prints it by making a file.
"""

import json
import os
import shutil
import sys
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from workbench.core.findings import Finding
from workbench.reporting.text import Line, finding_lines, mark_of, place_of, source_lines

_FOLDER = ".announced"
_QUIET_STEPS, _QUIET_SECONDS = 2, 1.0
"""A finding is ready once it has stood for so many optimiser steps, or for so long."""
_LONGEST_WAIT_SECONDS = 10.0
"""For one whose line or severity is still being decided."""
_COLOURS = {"error": "1;31", "warning": "33", "note": "36"}


@dataclass
class _Waiting:
    finding: Finding
    since: float
    step: int
    is_settled: bool = False

    @property
    def due_at(self) -> float:
        return self.since + (_QUIET_SECONDS if self.is_settled else _LONGEST_WAIT_SECONDS)


class Announcer:
    """Prints the errors and warnings of one process, and takes back those that do not last."""

    def __init__(self, run: Path) -> None:
        """`run` is the folder that all of the run's processes share."""
        self._folder = run / _FOLDER
        self.waiting: dict[str, _Waiting] = {}
        """By mark. While there are any, call `see` after each optimiser step."""
        self._printed: dict[str, Finding] = {}
        self._done: set[str] = set()
        """The marks that have had their turn, so that one which comes and goes is printed once."""
        self._timer: threading.Timer | None = None
        self._timer_due_at = 0.0
        self._lock = threading.RLock()

    def see(self, findings: list[Finding], step: int, unsettled: Collection[str] = ()) -> None:
        """Takes all present findings. Those of the `unsettled` codes may yet be revised."""
        with self._lock:
            self.retract(findings)
            earlier, self.waiting = self.waiting, {}
            for mark, finding in _serious(findings).items():
                if mark not in self._done:
                    waiting = earlier.get(mark) or _Waiting(finding, time.monotonic(), step)
                    waiting.finding, waiting.is_settled = finding, finding.code not in unsettled
                    self.waiting[mark] = waiting
            ready = (m for m, w in self.waiting.items() if w.is_settled)
            self._print([mark for mark in ready if step >= self.waiting[mark].step + _QUIET_STEPS])
            self._print_overdue()

    def close(self, print_waiting: bool = False) -> None:
        """What still waits is otherwise left to the final report."""
        with self._lock:
            self._print(list(self.waiting) if print_waiting else [])
            self.waiting = {}
            self._print_overdue()

    def _print_overdue(self) -> None:
        """A timer serves the rest, since the script may not reach another hook for a long time."""
        with self._lock:
            self._print([m for m, w in self.waiting.items() if w.due_at <= time.monotonic()])
            due_at = min((waiting.due_at for waiting in self.waiting.values()), default=None)
            if self._timer and (due_at is None or due_at != self._timer_due_at):
                self._timer.cancel()
                self._timer = None
            if due_at is not None and not self._timer:
                self._timer = threading.Timer(due_at - time.monotonic(), self._on_timer)
                self._timer.daemon, self._timer_due_at = True, due_at
                self._timer.start()

    def _on_timer(self) -> None:
        with suppress(Exception), self._lock:  # The final report has the finding all the same.
            if self._timer is threading.current_thread():
                self._timer = None
            self._print_overdue()

    def _print(self, marks: list[str]) -> None:
        for mark in marks:
            finding = self.waiting.pop(mark).finding
            if self._claim(mark, finding):
                say([Line(""), *finding_lines(asdict(finding))])

    def _claim(self, mark: str, finding: Finding) -> bool:
        """Returns whether it falls to this process to print it."""
        self._done.add(mark)
        try:
            self._folder.mkdir(exist_ok=True)
            with (self._folder / mark).open("x", encoding="utf-8") as file:
                json.dump({"stream": _stream(), "message": finding.message}, file)
        except FileExistsError:
            return False
        except OSError:  # The disk is full. Better twice than never.
            pass
        self._printed[mark] = finding
        return True

    def retract(self, findings: list[Finding]) -> None:
        """Says briefly what has become of each printed finding that is no longer as printed."""
        serious = _serious(findings)
        for mark in [mark for mark in self._printed if mark not in serious]:
            old = self._printed.pop(mark)
            with suppress(OSError):
                (self._folder / mark).unlink()
            heirs = [m for m, f in serious.items() if f.code == old.code and m not in self._done]
            heir = serious[heirs[0]] if heirs else None
            if heir and heir.evidence.get("slip") == old.evidence.get("slip"):
                if self._claim(heirs[0], heir):
                    say(_revision(old, heir))
            else:
                fate = "gives way to another diagnosis." if heir else _fate(old, findings)
                say([_about(old, fate)])


def _serious(findings: list[Finding]) -> dict[str, Finding]:
    marked: dict[str, Finding] = {}
    for found in findings:
        if found.severity != "note":  # Not by `asdict`, which would copy the evidence.
            marked.setdefault(mark_of(vars(found) | {"where": vars(found.where)}), found)
    return marked


def _revision(old: Finding, new: Finding) -> Iterator[Line]:
    found = asdict(new)
    has_moved = place_of(found) != place_of(asdict(old))
    changes = [f"is now {'an' if new.severity == 'error' else 'a'} {new.severity}"]
    changes *= new.severity != old.severity
    changes += [f"has moved to {place_of(found)}"] * has_moved
    yield _about(old, f"{' and '.join(changes) or 'is revised'}. {new.message}")
    yield from source_lines(found) if has_moved else ()


def _fate(old: Finding, findings: list[Finding]) -> str:
    for other in findings:
        if any(each.get("code") == old.code for each in other.evidence.get("consequences", ())):
            return f"follows from another finding, {other.code}."
    return "is withdrawn, after more of the run was seen."


def _about(old: Finding, words: str) -> Line:
    place = place_of(asdict(old))
    return Line(f"The {old.severity} {old.code}{f' at {place}' * bool(place)} {words}")


def announced(run: Path) -> dict[str, str]:
    """Gives by mark the messages that were printed on this standard error, and clears their files.

    A child's standard error may be a pipe or a log, where the user has not seen them.
    """
    messages = {}
    for path in (run / _FOLDER).glob("*"):
        with suppress(OSError, ValueError, KeyError):
            claim = json.loads(path.read_text(encoding="utf-8"))
            if claim["stream"] == _stream():
                messages[path.name] = claim["message"]
    shutil.rmtree(run / _FOLDER, ignore_errors=True)
    return messages


def _stream() -> list[int]:
    """Identifies what standard error leads to."""
    try:
        status = os.fstat(sys.stderr.fileno())
    except (AttributeError, OSError, ValueError):
        return [os.getpid(), id(sys.stderr)]
    return [status.st_dev, status.st_ino]


def say(lines: Iterable[Line]) -> None:
    """Writes to standard error in one piece, so that other processes' lines do not cut in."""
    with suppress(AttributeError, OSError, ValueError):  # The script may have closed it.
        plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
        coloured = not plain and getattr(sys.stderr, "isatty", bool)()
        sys.stderr.write("".join(f"{_painted(line) if coloured else line}\n" for line in lines))
        sys.stderr.flush()


def _painted(line: Line) -> str:
    colour = _COLOURS.get(line.severity)
    return f"\x1b[{colour}m{line.label}\x1b[0m{line.shown}" if colour else str(line)
