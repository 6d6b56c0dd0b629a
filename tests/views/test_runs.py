"""Runs from any folder, and the list of them, from an empty start."""

import json
import re
import shutil
from contextlib import closing
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests import forked
from tests.runs.made_up import HOSTILE, make_run, make_watched
from tests.support import wait_until
from tests.views.fit import assert_fits
from tests.views.harness import ROOT
from workbench.reporting.run_keys import run_key
from workbench.runs.folder import set_shared
from workbench.runs.writer import RunWriter

pytestmark = pytest.mark.browser
TABLE = "[...Bokeh.documents[0].all_models].find((model) => model.class_name == 'RunTable')"
QUESTION = "Which runs do I have"


@pytest.fixture
def server(start_server, monkeypatch):
    """A server of the same user as the test's own runs."""
    server = start_server()
    monkeypatch.setenv("WORKBENCH_STATE", server.variables["WORKBENCH_STATE"])
    return server


def row(tab, text):
    return tab.page.get_by_role("table", name="Runs").locator("tbody tr", has_text=text)


def act(tab, text, button):
    row(tab, text).get_by_text(button, exact=True).click()


def names(tab):
    return tab.page.locator("td.name a")


def test_runs_of_any_folder_are_found_searched_renamed_compared_and_deleted(
    visit, server, tmp_path
):
    tab = visit(f"{server.url}?view=runs", status=None)
    page = tab.page
    tab.sees("No runs yet")
    (project := tmp_path / "my project").mkdir()
    script = ROOT / "examples/faults/broadcast.py"
    done = forked.run("watch", script, "--lr", "0.1", cwd=project, env={"WORKBENCH_RUNS": ""})
    expect(row(tab, "broadcast")).to_contain_text(
        re.compile("fail shape.broadcast.*--lr=0.1", re.S)
    )
    expect(row(tab, "broadcast")).to_contain_text(str(project / "workbench-runs"))
    made = [make_run(tmp_path / f"sweep{clip}", 0, clip=clip) for clip in (0.1, 0.3)]
    page.get_by_label("Search runs").fill("cartpole")
    tab.sees("2 of 3 runs")
    page.get_by_label("Tick all on this page").check()
    page.get_by_role("button", name="Settings that differ").click()
    act(tab, "clip=0.3", "Rename")
    page.get_by_label("New name").fill(HOSTILE)
    make_watched(server.runs)  # An update disturbs neither the typing, the search nor the ticks.
    tab.sees("2 of 4 runs, 2 ticked")
    page.keyboard.press("Enter")
    expect(names(tab)).to_have_text(["cartpole-seed0", HOSTILE])
    assert_fits(page)

    server.restart()
    tab.reload()
    tab.sees("2 of 4 runs, 2 ticked")
    expect(names(tab)).to_have_text(["cartpole-seed0", HOSTILE])
    expect(page.get_by_label("Search runs")).to_have_value("cartpole")
    with page.expect_download() as download:
        tab.press("Plot data as CSV")
    assert '"setting clip",0.3' in Path(download.value.path()).read_text()
    tab.press("Compare")
    tab.sees(r"clip\s*0.1\s*0.3")
    tab.open("Runs", QUESTION)
    tab.press("Overlay")
    wait_until(lambda: f"overlay={run_key(made[0])}" in page.url and "compare" not in page.url)
    overlay = page.url
    make_run(server.runs, 5)
    tab.reload()
    tab.sees(f"{made[1].name}, on CPU")
    assert wait_until(lambda: tab.data("Return")[0]["run"])[0].startswith("cartpole-seed0 · ")

    tab.open("Runs", QUESTION)
    act(tab, "clip=0.3", "Delete")
    tab.sees(re.escape(f"{made[1]} (7 files") + ".*metrics.jsonl")
    tab.press("Cancel")
    act(tab, "clip=0.3", "Delete")
    assert made[1].is_dir()
    tab.press("Delete 1 run")
    tab.sees(re.escape(f"Deleted {HOSTILE}"))
    expect(row(tab, "clip=0.3")).to_have_count(0)
    assert (list(made[1].parent.iterdir()), made[0].is_dir()) == ([], True)
    page.goto(overlay)
    tab.sees("That run was not found")
    page.goto(f"{server.url}?{re.search(r'Page: .*[?](.*)', done.stderr)[1]}")
    tab.sees("Error: shape.broadcast")


def test_older_runs_are_added_and_resumed_and_a_guest_sees_only_the_shared(visit, server, tmp_path):
    old = tmp_path / "old/workbench-runs"
    for name in ("cartpole", "watched"):
        shutil.copytree(ROOT / "tests/stored/format-1" / name, old / name)
    tab = visit(f"{server.url}?view=runs", status=None)
    page = tab.page
    page.get_by_text("Folders followed (1)").click()
    page.get_by_label("Another runs folder").fill(str(old.parent))
    tab.press("Add folder")
    act(tab, "watched", "Open")
    tab.sees("Error: value.nan")
    tab.open("Runs", QUESTION)
    expect(row(tab, "cartpole")).to_contain_text(re.compile(r"stopped\s*inconclusive"))
    act(tab, "cartpole", "Resume")
    tab.wait_for("Finished · 1,536 of 1,536")
    assert len(json.loads((old / "cartpole/manifest.json").read_text())["resumes"]) == 1
    tab.open("Runs", QUESTION)
    expect(row(tab, "cartpole")).to_contain_text(re.compile(r"finished\s*warning train.unsolved"))
    with closing(RunWriter.create(server.runs, "train", "live", {"seed": 0}, "CPU")):
        act(tab, "live", "Delete")
        tab.sees("It is still being written")
        tab.press("Close")

    shared = make_watched(old, arguments=["--answer", "sesame"])
    set_shared(old, shared, True)
    guest = visit(f"{server.guest_url}?view=runs", status=None)
    expect(names(guest)).to_have_text(["train"])
    expect(row(guest, "train").get_by_role("button")).to_have_count(0)
    sent = guest.page.evaluate(f"JSON.stringify({TABLE}.data.table)")
    assert ("train.py" in sent, "sesame" in sent, str(tmp_path) in sent) == (True, False, False)
    expect(guest.page.get_by_text("Folders followed")).to_have_count(0)
    for action in ("rename", "delete", "confirm"):  # The server refuses, and not a hidden button.
        guest.page.evaluate(
            f"(data) => Bokeh.index.find_one({TABLE}).model_proxy.send_msg(data)",
            {"action": action, "keys": [run_key(shared)], "name": "mine", "number": 1},
        )
        if action != "confirm":
            guest.sees("A guest may change only their own runs")
        if action == "delete":
            guest.sees("Nothing is deleted")
    page.get_by_text("Folders followed (2)").click()
    page.get_by_role("button", name=f"Forget {old}").click()
    expect(names(tab)).to_have_text(["live"])
    guest.sees("No runs yet")
    assert (shared.is_dir(), (shared / "name.json").exists()) == (True, False)
