"""`# workbench: ignore[CODE]` accepts that code on that line, and nothing else."""

import itertools
import runpy
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workbench.core.common_checks import BROADCAST, GROWTH
from workbench.core.findings import Where
from workbench.watching.comments import _directives, with_comments
from workbench.watching.findings import MAX_PER_CODE, Findings

FAULTS = Path(__file__).parents[2] / "examples" / "faults"
ACCEPT = "# workbench: ignore[shape.broadcast]"


@pytest.fixture
def write(tmp_path):
    paths = (tmp_path / f"script{number}.py" for number in itertools.count())

    def write(source):
        (path := next(paths)).write_text(source)
        return str(path)

    return write


def found_at(file, line, check=BROADCAST):
    return check.error("It is wrong.", "Mend it.", Where(file, line))


@pytest.mark.parametrize(
    ("source", "lines"),
    [
        (f"a = 1\nb = 2  {ACCEPT}\nc = 3\n", [2]),
        ("a = 1 #Workbench:IGNORE [ Shape.Broadcast ] as meant", [1]),
        ("a = 1  # noqa: E501  # workbench : ignore[value.nan, 'shape.broadcast',]\n", [1]),
        (f"a = 1  # workbench: ignore[value.nan] {ACCEPT}\r\nb = 2\r\n", [1]),
        (f"a = 1\nb = f(\n    1,  {ACCEPT}\n\n    2,\n)\nc = 3\n", [2, 3, 4, 5, 6]),
        (f"a = 1 + \\\n    2  {ACCEPT}\n", [1, 2]),
        (f"for a in b:  {ACCEPT}\n    c = 3\nd = 4\n", [1]),
        (f"if a:\n    b = 2\nc = 3  {ACCEPT}\n", [3]),
        (f"{ACCEPT}\na = 1\n", []),
        (f"a = '{ACCEPT}'\nb = '''\n{ACCEPT}\n'''\n", []),
        ("a = 1  # workbench: ignore[shape]\nb = 2  # workbench: ignore\n", []),
        (f"a = 1  {ACCEPT}\nb = (\n", [1]),
    ],
)
def test_a_comment_accepts_its_own_statement(write, source, lines):
    file = write(source)
    accepted = [n for n in range(1, 9) if with_comments(found_at(file, n)).severity == "note"]
    assert accepted == lines
    assert with_comments(found_at(file, 1, GROWTH)).severity == "error"


@pytest.mark.parametrize(
    ("comment", "says"),
    [
        ("ignore[shape.brodcast]", "names 'shape.brodcast'"),
        *[(typed, "names no code") for typed in ("ignore", "ignore[]", "ignore(shape.broadcast)")],
    ],
)
def test_a_near_miss_gets_the_right_spelling(write, comment, says):
    found = with_comments(found_at(write(f"a = 1  # workbench: {comment}\n"), 1))
    assert (found.severity, says in found.fix, ACCEPT in found.fix) == ("error", True, True)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([ACCEPT, *"\n\n ()'\"\\\t\0a:#", "'''", "if"]), max_size=12))
def test_any_source_can_be_read(pieces):
    assert all(
        codes == ["shape.broadcast"] * len(codes) for codes in _directives("".join(pieces)).values()
    )


def test_accepted_findings_use_up_nothing_and_swallow_nothing(write):
    many = MAX_PER_CODE + 2
    file = write(f"a = 1  {ACCEPT}\n" * many + "b = 2\n")
    findings = Findings(ignored=())
    findings.put(None, found_at(file, many + 1, GROWTH))
    for _ in range(2):  # A rule that has one key for all lines.
        for line in range(1, many + 1):
            findings.put(None, found_at(file, line), explains=[GROWTH])
        if not findings.get(BROADCAST):
            findings.put(None, found_at(file, many + 1))
    findings.put(None, found_at(file, 1))
    told = [(found.code, found.severity) for found in findings.in_order()]
    assert told[:2] == [(BROADCAST.code, "error"), (GROWTH.code, "error")]
    assert told[2:] == [(BROADCAST.code, "note")] * many


@pytest.mark.parametrize(
    ("name", "code", "verdict"),
    [
        ("broadcast", "shape.broadcast", "pass"),
        ("data_misaligned", "data.misaligned", "pass"),  # It moves to the line with the comment.
        ("nan_forward", "value.nan", "inconclusive"),  # It stops, as with --ignore.
    ],
)
def test_an_accepted_fault_is_a_quiet_note(watched, write, capsys, name, code, verdict):
    source = (FAULTS / f"{name}.py").read_text()
    report = watched(runpy.run_path, write(source.replace("<- here", f"workbench: ignore[{code}]")))
    (note,) = report.findings
    assert (note.code, note.severity, note.evidence["accepted"]) == (code, "note", "error")
    assert report.verdict == verdict
    (line,) = [line for line in capsys.readouterr().err.splitlines() if f" {code}" in line]
    assert line.endswith(f"line {note.where.line}: Accepted by a comment.")


def test_the_same_fault_of_a_second_learner_still_fails(watched, write):
    source = (FAULTS / "value_target.py").read_text()
    accepted = source.replace("<- here", "workbench: ignore[value.target]")
    report = watched(runpy.run_path, write(accepted + source))
    told = [(found.severity, found.where.line) for found in report.findings]
    assert told == [("error", 29 + source.count("\n")), ("note", 29)]


def test_a_crash_is_not_accepted(watched, write):
    script = write("raise ValueError('no')  # workbench: ignore[script.error]\n")
    (found,) = watched(runpy.run_path, script).findings
    assert (found.severity, "cannot be accepted" in found.fix) == ("error", True)
