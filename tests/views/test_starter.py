"""Debug's form, its buttons and its source view, without a browser."""

from contextlib import closing

import pytest

from tests.support import wait_until
from workbench.core.findings import Finding, Where
from workbench.engine.pool import Engine
from workbench.launching.launch import launches_in
from workbench.runs.follower import RunFollower
from workbench.runs.writer import RunWriter
from workbench.views.common import file_browser
from workbench.views.common.scripts.run import ScriptRun
from workbench.views.common.scripts.source_pane import SourcePane
from workbench.views.common.scripts.tools import WATCH
from workbench.views.debug.watched import WatchedSection
from workbench.views.export.html_report import HtmlReport
from workbench.views.links import state_of

SECRET = "abcdef123456"


@pytest.fixture
def section(monkeypatch):
    monkeypatch.setattr(file_browser, "may_run_code", lambda: True)
    with closing(Engine(workers=1)) as engine:
        yield WatchedSection(engine)


def sees(section, words):
    def has_them():
        section.refresh()
        saved = HtmlReport("")
        saved.add_figures([section])
        return words in (text := saved.html().decode()) and text

    return wait_until(has_them)


def test_a_link_starts_nothing_and_a_credential_is_used_but_never_kept(section, tmp_path, runs):
    (script := tmp_path / "train.py").write_text("import sys\nprint(sys.argv[2][::-1], sys.argv)")
    section.linked["script"].value = str(script)
    section.linked["arguments"].value = f"--api-key {SECRET}"
    sees(section, "Not run yet")
    assert (launches_in(runs), state_of(section)["arguments"]) == ([], "--api-key '***'")
    section._starter._start.clicks += 1
    wait_until(lambda: [*runs.glob("*/launch")])
    assert SECRET not in sees(section, "train.py · finished")
    assert section._output.text == f"{SECRET[::-1]} ['train.py', '--api-key', '***']"
    assert not any(SECRET in file.read_text() for file in runs.rglob("*") if file.is_file())


def test_a_command_that_the_form_cannot_show_is_repeated_as_it_was(section, cli, tmp_path, runs):
    (tmp_path / "train.py").write_text("open('count', 'a').write('x')")
    cli("watch", "--keep-going", "-m", "train")
    sees(section, "-m train</code>")
    section._starter._again.clicks += 1
    (launch,) = wait_until(lambda: [*runs.glob("*/launch")])
    assert (tmp_path / "count").read_text() == "xx"
    assert RunFollower(launch.parent).manifest["settings"]["keep_going"]
    sees(section, "Since the run before")


@pytest.mark.parametrize(("quoted", "is_shown"), [("x = 1", True), ("x = 2", False)])
def test_without_a_copy_only_the_file_that_ran_is_marked(tmp_path, runs, quoted, is_shown):
    (script := tmp_path / "train.py").write_text("x = 1\n")
    found = Finding("value.nan", "error", "", "", Where(str(script), 1), {"source": quoted})
    with closing(RunWriter.create(runs, "watch", "train", {"seed": None}, "cpu")) as writer:
        run, pane = ScriptRun(WATCH, RunFollower(writer.folder)), SourcePane()
    pane.display(run, [found], [])
    assert bool(pane._box.text) == is_shown
    assert ("has changed" in pane._box.shown["remark"]) != is_shown
    assert "workbench.watch()" in run.why_not_again()
