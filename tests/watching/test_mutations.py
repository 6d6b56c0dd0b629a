"""The mutation benchmark: its cases apply, and its runner judges them fairly."""

import json
import sys

import pytest
from click.testing import CliRunner

from benchmarks.mutations import runner
from benchmarks.mutations.__main__ import main
from benchmarks.mutations.cases import (
    AREAS,
    TRAINERS,
    CaseError,
    find_case,
    load_folder,
    load_trainer,
)

SCRIPT = """\
import sys

import torch

assert sys.argv[1:] == ["--rows", "64"]
torch.manual_seed(0)
critic = torch.nn.Linear(4, 1)
optimiser = torch.optim.SGD(critic.parameters(), lr=0.1)
values = critic(torch.randn(64, 4)).squeeze(1)
errors = torch.sub(
    values,
    torch.randn(64),
)
errors.pow(2).mean().backward()
optimiser.step()
"""
HEAD = 'script = "critic.py"\narguments = ["--rows", "64"]\n'


def fault(name, old, new, more="", area="data"):
    return f"[[fault]]\nname = {name!r}\narea = {area!r}\nold = {old!r}\nnew = {new!r}\n{more}\n"


@pytest.fixture
def write_toml(tmp_path):
    def write(text, script=SCRIPT):
        (tmp_path / "critic.py").write_text(script)
        (tmp_path / "tiny.toml").write_text(HEAD + text)
        return tmp_path / "tiny.toml"

    return write


def test_every_trainer_has_cases_that_apply_and_compile():
    cases = load_folder()
    assert {case.script.name for case in cases} == {path.name for path in TRAINERS.glob("*.py")}
    assert {case.area for case in cases} == {*AREAS, None}
    for case in cases:
        if case.area:
            lines = zip(case.script.read_text().split("\n"), case.source.split("\n"), strict=True)
            assert [n for n, (old, new) in enumerate(lines, 1) if old != new] == [case.line]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (fault("a", "absent", ""), "fault a: 'absent' occurs 0 times"),
        (fault("a", "torch.randn", "torch.rand"), "occurs 2 times"),
        (fault("a", "0.1", "0.1"), "changes nothing"),
        (fault("a", "0.1", "("), "does not compile"),
        (fault("a", "0.1", "1", area="other"), "not one of: acting"),
        (fault("a", "0.1", "1", "too = []"), "the key 'too'"),
        (fault("a", "0.1", "1", "also = 'values'"), "also must be a list"),
        (fault("a", "0.1", "1") * 2, "2 cases are called a"),
        ("[[fault]]\nname = 'a'", "no area and no old and no new"),
        ("[[healthy]]\nname = 'a'\nedits = ['0.1', '1']", "an edit must be"),
        ("[[fault", "tiny.toml: Expected"),
    ],
)
def test_a_bad_toml_is_refused_with_its_reason(write_toml, text, complaint):
    with pytest.raises(CaseError, match=complaint):
        load_trainer(write_toml(text))


def test_the_command_tells_the_outcomes_apart(write_toml, tmp_path):
    write_toml(
        fault("same-statement", "torch.randn(64),", "torch.randn(64, 1),")
        + fault("allowed-line", ".squeeze(1)", "", "also = ['    values,']")
        + fault("other-line", ".squeeze(1)", "")
        + fault("harmless", "0.1", "0.2")
        + fault("crash", "optimiser.step()", "(values - values.new_ones(3)).sum()")
        + "[[healthy]]\nname = 'not-healthy'\nedits = [['.squeeze(1)', '']]"
    )
    out, kept = tmp_path / "out.json", tmp_path / "kept"
    options = ["--jobs", "2", "--verbose", "--json", str(out), "--keep", str(kept)]
    ran = CliRunner().invoke(main, [str(tmp_path), *options], catch_exceptions=False)
    saved = json.loads(out.read_text())
    assert {case["case"]: case["outcome"] for case in saved["cases"]} == {
        "tiny/healthy": runner.QUIET,
        "tiny/same-statement": runner.EDITED_LINE,
        "tiny/allowed-line": runner.RIGHT_LINE,
        "tiny/other-line": runner.ELSEWHERE,
        "tiny/harmless": runner.MISSED,
        "tiny/crash": runner.CRASHED,
        "tiny/not-healthy": runner.ALARM,
    }
    assert list(saved["areas"]["all"].values()) == [5, 1, 2, 1, 1, 1]
    assert (saved["healthy"], saved["alarms"], ran.exit_code) == (2, 1, 1)
    assert "shape.broadcast:10, wanted 12, step 0" in ran.output
    assert "lr=0.2" in (kept / "tiny/harmless.py").read_text()


def test_a_finding_of_the_unedited_script_earns_nothing(write_toml):
    path = write_toml(fault("a", "randn(64),", "rand(64),"), SCRIPT.replace(".squeeze(1)", ""))
    results = runner.run_cases(load_trainer(path))
    assert [result.outcome for result in results] == [runner.ALARM, runner.MISSED]


def test_a_case_that_hangs_is_ended(write_toml, tmp_path):
    write_toml(fault("hang", "import torch", "import time, torch; time.sleep(60)"))
    result = runner.run_case(find_case("tiny/hang", tmp_path), timeout=1)
    assert (result.outcome, result.crash) == (runner.CRASHED, "it was still running after 1 s")


def test_another_interpreter_runs_the_real_command(write_toml, tmp_path):
    write_toml(fault("a", "torch.randn(64),", "torch.randn(64, 1),"))
    result = runner.run_case(find_case("tiny/a", tmp_path), python=sys.executable)
    assert (result.outcome, result.blames) == (runner.EDITED_LINE, [("shape.broadcast", 10)])
