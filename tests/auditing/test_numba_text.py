"""Numba code without a file: the editor's text, and the built-in samplers."""

import inspect
import sys

import pytest
import torch

import workbench
from tests.auditing.kernels.support import audit_here, errors, settings_for
from workbench.auditing.subjects.numba_text import load_numba_text
from workbench.core.errors import InputError, SettingError
from workbench.samplers.catalogue import NUMBA, example_source
from workbench.timing.settings import TimingSettings

EXAMPLE = example_source(NUMBA)


def test_the_example_has_nothing_to_warn_of_and_leaves_global_generators_alone():
    before = torch.get_rng_state()
    report = audit_here(sampler="example-numba", draws=2_000_000, seed=5)
    assert report.verdict == "pass", report
    assert {finding.severity for finding in report.findings} == {"note"}, report
    assert "emulating" in report.data["hardware"]
    assert torch.equal(torch.get_rng_state(), before)


def test_the_same_slip_gets_the_same_finding_in_both_languages():
    reports = [audit_here(sampler=name) for name in ("numba-no-bounds-test", "no-bounds-test")]
    assert [errors(report) for report in reports] == [["kernel.out-of-bounds"]] * 2
    assert len({report.findings[0].evidence["thread"] for report in reports}) == 1


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("action = -1", "action = = 1", "editor.py:18: error: invalid syntax\n    action = = 1"),
        ("states = {}", "states = 1 / 0", "editor.py:26: error: ZeroDivisionError"),
        ("def sample", "def act", "editor.py has no function 'sample'. It defines: .*act"),
        ("def sample", "sample = draw\ndef act", "sample is a kernel.*function that launches it"),
    ],
)
def test_a_text_that_cannot_be_called_is_refused(right, wrong, message):
    with pytest.raises(SettingError, match=message) as refusal:
        audit_here(source=EXAMPLE.replace(right, wrong), language=NUMBA)
    assert refusal.value.setting == "source"


def test_a_kernel_is_no_sampler_in_python_either():
    kernel = load_numba_text(settings_for(sampler="example-numba")).__globals__["draw"]
    with pytest.raises(InputError, match="function that launches it"):
        workbench.audit(kernel)


def test_libraries_can_read_the_source_of_the_latest_text():
    for body in ("return 1", "return 2"):
        settings = settings_for(source=f"def f(p):\r\n    {body}\r\n", language=NUMBA, function="f")
        assert inspect.getsource(load_numba_text(settings)) == f"def f(p):\n    {body}\n"


@pytest.mark.parametrize("choice", [{"sampler": "example-numba"}, {"source": EXAMPLE}])
def test_without_numba_it_says_what_to_install(monkeypatch, choice):
    monkeypatch.setitem(sys.modules, "numba", None)
    with pytest.raises(SettingError, match="pip install numba"):
        audit_here(language=NUMBA, **choice)


def test_commands_name_the_downloaded_file_and_its_function():
    values = {"source": EXAMPLE, "language": NUMBA}
    assert settings_for(**values).command_words()[:2] == ["audit", "editor.py:sample"]
    plain = TimingSettings.from_values({"own": "editor.py:act"})
    timing = TimingSettings.from_values(values | {"function": "act"})
    assert timing.command_words() == ["bench", "editor.py:act", *plain.command_words()[2:]]
