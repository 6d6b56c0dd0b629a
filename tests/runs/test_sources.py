"""A watched run keeps the source that it ran, and says how it was started."""

import json
import os
import time

import pytest

from workbench.runs.follower import RunFollower
from workbench.runs.sources import MAX_FILE_BYTES, Edits, Source, copy_of, sources_in
from workbench.views.common.scripts.run import ScriptRun
from workbench.views.common.scripts.tools import WATCH


def test_the_script_its_modules_and_its_settings_are_kept_without_credentials(cli, tmp_path, runs):
    files = {
        "train.py": "import json, helper\nimport broken\n",
        "lr.yaml": "password: plain\n",
        "helper.py": 'API_KEY = "abcdef123456"\n',
        "broken.py": "import sys\nsys.exit(1)\n",
    }
    for name, text in {**files, "unused.py": ""}.items():
        (tmp_path / name).write_text(text)
    command = ["watch", "train.py", "--config=lr.yaml", "--token", "hunter2hunter2"]
    assert cli(*command, env={"WORKBENCH_WATCH_RAISE": "1"}).returncode == 1
    (run,) = runs.iterdir()
    sources = sources_in(json.loads((run / "sources.json").read_text()))
    kept = files | {"helper.py": 'API_KEY = "***"\n', "lr.yaml": None}
    assert {path: source.text for path, source in sources.items()} == {
        str(tmp_path / name): text for name, text in kept.items()
    }
    watched = ScriptRun(WATCH, RunFollower(run))
    assert (watched.command.script.arguments[-1], watched.command.folder) == ("***", tmp_path)

    edits = Edits()
    (tmp_path / "train.py").write_text(files["train.py"])
    assert edits.among(sources) == []
    (tmp_path / "lr.yaml").write_text("password: other\n")
    (tmp_path / "helper.py").unlink()
    assert edits.among(sources) == [str(tmp_path / name) for name in ("lr.yaml", "helper.py")]

    assert watched.why_not_again() == ""
    (run / ".writer").write_text("another machine")
    assert "another machine" in watched.why_not_again()


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ("# coding: latin-1\r\nx = 'é'\r\n".encode("latin-1"), "# coding: latin-1\nx = 'é'\n"),
        (b"\xef\xbb\xbfx = 1\n", "x = 1\n"),
        (b"x = '\xff'\n", "x = '\ufffd'\n"),
        (b"#" * (MAX_FILE_BYTES + 1), None),
    ],
    ids=["latin", "marked", "undecodable", "large"],
)
def test_a_copy_is_read_as_python_reads_it(tmp_path, content, text):
    (file := tmp_path / "a.py").write_bytes(content)
    assert copy_of(file, time.time()).text == text


def test_a_file_that_is_newer_than_the_run_is_not_taken_for_what_ran(tmp_path):
    (file := tmp_path / "a.py").touch()
    assert copy_of(file, time.time() - 60) == Source("", None)
    os.mkfifo(pipe := tmp_path / "pipe.py")
    assert copy_of(pipe, time.time()) is None
