"""Profiles a script in a forked process that has done the slow imports, without a supervisor."""

import json
import runpy
from pathlib import Path

from tests import forked
from workbench.core.findings import Report
from workbench.timing.profile.inside import session
from workbench.timing.profile.supervisor import Profiled
from workbench.watching.findings import RAISE_VARIABLE
from workbench.watching.folders import new_script_run
from workbench.watching.options import Options


def profiled(source, folder, setup=""):
    """`setup` is code that runs before the hooks go in."""
    (folder / "train.py").write_text(source)
    code = f"{setup}\nimport {__name__} as this; this.profile_here()"
    done = forked.run("-c", code, cwd=folder, env={RAISE_VARIABLE: "1"})
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    return Report.from_dict(json.loads((folder / "report.json").read_text()))


def profile_here():
    writer = new_script_run(Path("runs").absolute(), "profile", "train.py", ["train.py"], {})
    family = Profiled(writer, "train.py", Options(arguments=["train.py"]), None)
    session.begin(str(family.meeting), 0)
    runpy.run_path(str(Path("train.py").absolute()), run_name="__main__")
    session.end()
    Path("report.json").write_text(json.dumps(family.conclude().to_dict()))
