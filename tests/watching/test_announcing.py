"""A finding is printed when it is found, once, and in a notebook with its cell."""

import re
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests import forked
from tests.support import wait_until
from tests.watching.parts import fit, mlp
from workbench.core.findings import Finding, Where
from workbench.watching import announcing
from workbench.watching.announcing import Announcer, announced

FAULTS = Path(__file__).parents[2] / "examples" / "faults"
FOUND = Finding("value.target", "error", "It is wrong.", "Mend it.", Where("a.py", 3))
CAUSE = Finding("data.unreal", "error", "Why.", evidence={"consequences": [{"code": FOUND.code}]})


@pytest.mark.parametrize("name", ["broadcast", "data_misaligned"])
def test_a_finding_comes_before_the_end_at_its_final_line_and_once(watched, capsys, name):
    def script():
        runpy.run_path(str(FAULTS / f"{name}.py"))
        print("The script ends.", file=sys.stderr)

    (found,) = watched(script).findings
    live, end = capsys.readouterr().err.split("The script ends.")
    (marked,) = [line for line in live.splitlines() if line.startswith("  >")]
    assert marked.endswith("# <- here")
    assert (live.count(found.code), live.count(found.fix), found.fix in end) == (1, 1, False)
    assert f"error {found.code}: {found.where.file}, line {found.where.line}: " in end


@pytest.mark.parametrize("period", [100, None])
def test_a_target_whose_first_copy_may_yet_come_is_not_accused_early(watched, capsys, period):
    def script():
        q, target = mlp(3, 2), mlp(3, 2)

        def loss(step):
            if step == period:
                target.load_state_dict(q.state_dict())
            with torch.no_grad():
                goal = torch.rand(8) + 0.9 * target(torch.randn(8, 3)).amax(1)
            return (q(torch.randn(8, 3))[:, 0] - goal).pow(2).mean()

        fit(loss, q, steps=130)
        print("The script ends.", file=sys.stderr)

    watched(script)
    live, end = capsys.readouterr().err.split("The script ends.")
    assert ("target.stale" in live, "target.stale" in end) == (False, period is None)


@pytest.fixture
def told(tmp_path, capsys, monkeypatch):
    """Shows one announcer each list of findings for some steps, and gives what it printed."""
    monkeypatch.setattr(announcing, "_QUIET_SECONDS", 1e3)

    def tell(*stages, steps=3, unsettled=()):
        announcer = Announcer(tmp_path)
        for step, findings in enumerate(stage for stage in stages for _ in range(steps)):
            announcer.see(findings, step, unsettled)
        announcer.close()
        return capsys.readouterr().err

    return tell


@pytest.mark.parametrize(
    ("later", "says"),
    [
        ([], "is withdrawn"),
        ([replace(FOUND, severity="note")], "is withdrawn"),
        ([replace(FOUND, severity="warning")], "is now a warning"),
        ([replace(FOUND, where=Where("a.py", 9))], "has moved to a.py, line 9"),
        ([replace(FOUND, fix="", evidence={"slip": "other"})], "gives way to another diagnosis"),
        ([CAUSE], "follows from another finding, data.unreal"),
    ],
)
def test_what_becomes_of_a_printed_finding_is_said_briefly(told, later, says):
    text = told([FOUND], [replace(FOUND, message="It is still wrong.")], later, later)
    assert text.count(f"The error value.target at a.py, line 3 {says}") == 1
    assert text.count(FOUND.fix) == 1


def test_a_finding_waits_while_it_may_change(told):
    assert told([FOUND], [], steps=2) == ""
    assert told([FOUND], steps=50, unsettled=[FOUND.code]) == ""


def test_one_that_comes_and_goes_is_printed_once_and_again_at_the_end(told, tmp_path):
    assert told([FOUND], [], [FOUND], [], [FOUND]).count(FOUND.code) == 2
    assert announced(tmp_path) == {}


def test_of_a_runs_processes_only_the_first_prints(told, tmp_path):
    assert (told([FOUND]).count(FOUND.fix), told([FOUND], [])) == (1, "")
    assert list(announced(tmp_path).values()) == [FOUND.message]
    assert list(tmp_path.iterdir()) == []


def test_what_went_to_another_stream_counts_as_unseen(told, tmp_path):
    with (tmp_path / "log").open("w") as log, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stderr", log)
        told([FOUND])
    assert announced(tmp_path) == {}


def test_a_script_that_reaches_no_hook_still_hears(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(announcing, "_LONGEST_WAIT_SECONDS", 0.01)
    Announcer(tmp_path).see([FOUND], 0, [FOUND.code])
    wait_until(lambda: FOUND.message in capsys.readouterr().err)


SWEEP = """
import multiprocessing, sys, torch, workbench

def job():
    critic = torch.nn.Linear(4, 1)
    optimiser = torch.optim.SGD(critic.parameters(), 0.1)
    (critic(torch.randn(8, 4)) - torch.randn(8)).pow(2).mean().backward()
    (critic(torch.randn(8, 4)) - torch.rand(8)).abs().mean().backward()  # {accept}
    optimiser.step()

with workbench.watch():
    for _ in range(2):
        (child := multiprocessing.get_context("fork").Process(target=job)).start()
        child.join()
        print("A job has ended.", file=sys.stderr)
"""


def test_of_a_sweeps_jobs_the_first_tells_at_its_end_and_comments_hold(tmp_path):
    (tmp_path / "sweep.py").write_text(SWEEP.format(accept="workbench: ignore[shape.broadcast]"))
    done = forked.run("-c", "import runpy; runpy.run_path('sweep.py')", cwd=tmp_path)
    first, second, end = done.stderr.split("A job has ended.")
    assert (first.count("Fix: "), second.strip(), "Fix: " in end) == (1, "", False)
    assert re.findall(r"(\w+) shape.broadcast: sweep.py, line (\d)", end) == [
        ("error", "7"),
        ("note", "8"),
    ]


CELLS = [
    "import asyncio, torch, workbench\ncritic = torch.nn.Linear(4, 1)\n"
    "future = asyncio.new_event_loop().create_future()  # Notebooks hold such things.",
    """def learn():
    optimiser = torch.optim.Adam(critic.parameters())
    for _ in range(14):
        values, returns = critic(torch.randn(8, 4)), torch.randn(8)
        loss = (values - returns).pow(2).mean()  # <b>
        loss = loss + (values - returns.sin()).abs().mean()  # workbench: ignore[shape.broadcast]
        optimiser.zero_grad(), loss.backward(), optimiser.step()""",
    "%xmode Plain\nwith workbench.watch() as report:\n    learn()",
    "print(report, report._repr_html_(), [found.severity for found in report.findings])",
]
NOTEBOOK = """
from IPython.core.compilerop import CachingCompiler
from IPython.core.interactiveshell import InteractiveShell

class LikeAKernel(CachingCompiler):
    def get_code_name(self, raw_code, code, number):
        return f"/tmp/ipykernel_1/{{abs(hash(raw_code))}}.py"

shell = InteractiveShell.instance(compiler_class={compiler})
for cell in {cells!r}:
    shell.run_cell(cell, store_history=True).raise_error()
"""


@pytest.mark.parametrize("compiler", ["CachingCompiler", "LikeAKernel"])
def test_in_a_notebook_it_names_the_cell(tmp_path, compiler):
    source = NOTEBOOK.format(compiler=compiler, cells=CELLS)
    done = forked.run("-c", source, cwd=tmp_path, env={"IPYTHONDIR": tmp_path})
    assert done.returncode == 0, done.stdout + done.stderr
    for text in (done.stderr, done.stdout):
        assert "error shape.broadcast: Cell In[2], line 5: " in text
        assert "  >    5 |" in text
        assert "Cell In[3]: Watched 14 optimiser steps" in text
        assert "(from In[2]:4)" in text
        assert "ipykernel_1" not in text
        assert "ipython-input" not in text
    assert "Error: shape.broadcast · Cell In[2], line 5" in done.stdout
    assert "# &lt;b&gt;" in done.stdout
    assert done.stdout.endswith("['error', 'note']\n")
