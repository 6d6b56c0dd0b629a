"""Every kind of fault is blamed on its line, and its twin and the healthy scripts pass."""

import runpy
from pathlib import Path

import pytest

from tests.watching import zoo_healthy, zoo_silent, zoo_values
from tests.watching.parts import blamed, serious

EXAMPLES = Path(__file__).parents[2] / "examples" / "faults"


@pytest.mark.parametrize("twin", sorted(EXAMPLES.glob("*_fixed.py")), ids=lambda path: path.stem)
def test_an_example_is_blamed_on_its_marked_line_and_its_twin_passes(watched, twin):
    broken = twin.with_name(twin.name.replace("_fixed", ""))
    (finding,) = watched(runpy.run_path, str(broken)).findings
    assert broken.read_text().startswith(f'"""{finding.code}:')
    assert "# <- here" in blamed(finding)
    assert watched(runpy.run_path, str(twin)).findings == []


@pytest.mark.parametrize("name", zoo_values.CASES)
def test_a_non_finite_value_is_traced_to_its_birth(watched, name):
    script, code, evidence = zoo_values.CASES[name]
    (finding,) = watched(script, True).findings
    assert (finding.code, finding.severity) == (code, "error")
    assert {key: finding.evidence.get(key) for key in evidence} == evidence
    assert "# blame" in blamed(finding)
    assert serious(watched(script, False)) == []


@pytest.mark.parametrize("name", zoo_silent.CASES)
def test_a_finite_fault_is_blamed_on_its_line(watched, name):
    script, code, severity, says = zoo_silent.CASES[name]
    (finding,) = watched(script, True).findings
    assert (finding.code, finding.severity) == (code, severity)
    assert says in f"{finding.message} {finding.fix}"
    assert "# blame" in blamed(finding)
    assert watched(script, False).findings == []


@pytest.mark.parametrize("name", zoo_healthy.CASES)
def test_a_healthy_script_is_left_in_peace(watched, name):
    report = watched(zoo_healthy.CASES[name])
    assert serious(report) == []
    assert report.verdict == "pass"
