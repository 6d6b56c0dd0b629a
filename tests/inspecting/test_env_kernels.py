"""check-env on an environment whose kernels are emulated. Each fault is one edit of it."""

import runpy
from pathlib import Path

import pytest

import workbench

WALK = Path(__file__).with_name("numba_walk.py")
OPTIONS = {"steps": 200, "device": "cpu"}


def checked(folder, old, new):
    source = WALK.read_text()
    assert source.count(old) == 1
    (path := folder / "walk.py").write_text(source.replace(old, new))
    return workbench.check_env(runpy.run_path(path)["Walk"], **OPTIONS)


def test_a_healthy_one_passes_and_its_time_is_not_shown():
    report = workbench.check_env(f"{WALK}:Walk", **OPTIONS)
    assert (report.verdict, report.device) == ("pass", "cpu")
    assert {f.code for f in report.findings if f.severity != "note"} == set()
    assert {"kernel.out-of-bounds", "kernel.unwritten", "env.reset"} <= set(report.checked)
    assert "Numba kernels were emulated" in str(report)
    assert "a second" not in str(report)


@pytest.mark.parametrize(
    ("old", "new", "code", "line"),
    [
        ("i >= len(ended)", "i > len(ended)", "kernel.out-of-bounds", "if ended[i]"),
        ("if i < len(places)", "if i >= 0", "kernel.out-of-bounds", "three environments fewer"),
        ("rewards[i], ended[i] = 0, False", "ended[i] = False", "kernel.unwritten", "walk"),
        ("rewards[i], ended[i] = 0, False", "rewards[i] = 0", "env.autoreset", "every later step"),
        (
            "self.places[:, None].clone(), rewards",
            "self.places[:, None], rewards",
            "env.aliased",
            "",
        ),
    ],
)
def test_a_fault_is_found(tmp_path, old, new, code, line):
    report = checked(tmp_path, old, new)
    found = report.findings[0]
    assert (report.verdict, found.code) == ("fail", code)
    assert line in str(found) + "".join(
        Path(found.where.file or WALK).read_text().splitlines()[(found.where.line or 1) - 1]
    )


@pytest.mark.parametrize("line", ["self.num_envs, self.blocks =", "assert actions.is_cuda"])
def test_what_is_not_emulated_is_inconclusive(tmp_path, line):
    report = checked(tmp_path, line, f"torch.cuda.get_rng_state(); {line}")
    assert report.verdict == "inconclusive"
    assert "get_rng_state" in report.reason
