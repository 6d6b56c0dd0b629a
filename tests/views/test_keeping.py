"""Nothing is lost: runs, links and uploads, through reloads and restarts in a real browser."""

import json
import re
import signal
from urllib.parse import parse_qs, quote

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.learn.offline.logs import walk
from tests.support import wait_until

pytestmark = pytest.mark.browser


def link(tab, name):
    return parse_qs(tab.page.evaluate("location.search.slice(1)")).get(name, [""])[0]


def stored(run):
    return json.loads((run / "status.json").read_text())


def value(tab, label):
    return tab.control(label).locator("input, textarea").first.input_value()


def upload(tab, *paths):
    tab.page.locator("input[type=file]").last.set_input_files(paths)


def advances(tab):
    tab.wait_for("^Running")
    before = tab.count()
    wait_until(lambda: tab.count() > before)


def test_a_run_outlives_reloads_tabs_and_servers(visit, start_server, tmp_path):
    server = start_server(token="")
    query = "view=training&total_steps=90000000&seed=5"
    tab = visit(f"{server.printed_link()}&{query}", status="Paused · 0 of")
    tab.press("Run")
    wait_until(lambda: link(tab, "run") and tab.count())
    (run,) = server.runs.glob("*seed5")
    tab.open("Offline", "What can these logs say")
    wait_until(lambda: link(tab, "view") == "offline")
    tab.reload("Paused")
    tab.open("Training", "Your run")
    advances(tab)
    assert (value(tab, "Seed"), value(tab, "Total steps")) == ("5", "90000000")

    tab.press("Pause")
    tab.wait_for("^Paused")
    paused_at = stored(run)["step"]
    assert (stored(run)["state"], tab.count()) == ("paused", paused_at)

    # The token is new, and the open tab needs only that it is opened somewhere in its browser.
    server.restart()
    tab.sees("The server has restarted")
    with tab.page.context.new_page() as page:
        page.goto(server.printed_link())
        tab.wait_for(f"Paused · {paused_at:,} of")
    tab.sees(r"^Paused\..*Press Run to go on")
    wait_until(lambda: tab.data("Entropy")[1]["x"][-1:] == [paused_at])
    assert tab.data("Entropy")[1]["x"][0] == 2048
    tab.press("Step")
    tab.wait_for(f"Paused · {paused_at + 2048:,} of")
    tab.press("Run")
    advances(tab)

    server.variables["WORKBENCH_TOKEN"] = server.printed_link().split("=")[1]
    server.restart(signal.SIGKILL)
    tab.wait_for("^Interrupted")
    tab.forget_outage()
    tab.press("Resume")
    advances(tab)
    tab.page.close()
    closed_at = stored(run)["step"]
    wait_until(lambda: stored(run)["step"] > closed_at)
    server.stop()
    lines = (run / "metrics.jsonl").read_text().splitlines()
    steps = [json.loads(line)["step"] for line in lines]
    assert steps == list(range(2048, stored(run)["step"] + 1, 2048))
    assert (stored(run)["state"], len(list(server.runs.glob("*seed*")))) == ("stopped", 1)


def test_a_new_token_that_comes_while_the_page_loads_is_taken_up(visit, start_server):
    server = start_server(token="")
    tab = visit(server.printed_link())
    context = tab.page.context
    (new,) = wait_until(lambda: [c for c in context.cookies() if "token" in c["name"]])
    context.add_cookies([new | {"value": "an-earlier-servers-token"}])

    def open_the_link_elsewhere(route):
        context.add_cookies([new])
        route.continue_()

    tab.page.route(re.compile(r"bokeh\.min\.js"), open_the_link_elsewhere, times=1)
    with tab.page.expect_response(lambda reply: reply.request.is_navigation_request()):
        tab.page.evaluate("setTimeout(() => location.reload())")
    tab.page.wait_for_event("request", lambda asked: asked.is_navigation_request())
    tab.wait_for("Running")
    expect(tab.page.get_by_text("The server has restarted")).to_have_count(0)
    tab.forget_outage()


def test_a_student_keeps_links_uploads_and_an_offline_run(visit, start_server, tmp_path):
    server = start_server("class")
    table = " ".join(["(1, 3)"] * 350)  # The link is too long for a cookie.
    tab = visit(f"{server.guest_url}?seed=7&table={quote(table)}", password="no", status=None)
    for password in ("wrong", "class"):
        tab.sees("That is not the password")
        tab.page.locator("[name=password]").fill(password)
        with tab.page.expect_response(lambda reply: reply.request.method == "POST"):
            tab.page.keyboard.press("Enter")
    tab.wait_for("Running")
    assert (link(tab, "seed"), link(tab, "table")) == ("7", table)

    tab.open("Training", "Is the agent learning")
    logs = [tmp_path / folder / "progress.csv" for folder in "ab"]
    for last, path in enumerate(logs):
        path.parent.mkdir()
        path.write_text(f"step,return\n1,5\n2,{last}\n")
    upload(tab, *logs)
    tab.sees(r"progress.csv \(2\) \(log\): 2 series")
    tab.sees(r"2 series\.\s*$")  # Nothing is said of growing, which an upload cannot do.
    wait_until(lambda: tab.data("Return")[1]["y"] == [5, 1])
    tab.choose("Show run", "progress.csv (log)")
    wait_until(lambda: tab.data("Return")[1]["y"] == [5, 0])
    tab.page.get_by_role("tab", name="Debug").click()
    tab.press("Files")
    upload(tab, logs[0])
    wait_until(lambda: link(tab, "upload") == "progress.csv")
    tab.reload()
    tab.sees(r"^Not run\. progress.csv must be given again")
    tab.open("Training", "the file must be given again")

    tab.open("Offline", "What can these logs say")
    np.savez(dataset := tmp_path / "mine.npz", **walk())
    upload(tab, dataset)
    tab.sees("mine.npz: ")
    tab.type("Updates", "9000000")
    tab.wait_for("Paused · 0 of 9,000,000")
    tab.reload()
    tab.sees(r"^Not run\. mine.npz must be given again")
    upload(tab, dataset)
    tab.wait_for("Paused · 0 of 9,000,000")
    tab.press("Run")
    wait_until(lambda: link(tab, "run"))
    tab.reload()
    advances(tab)

    server.restart()
    tab.page.locator("[name=username]").fill("student")
    tab.page.locator("[name=password]").fill("class")
    tab.page.keyboard.press("Enter")
    tab.wait_for("^Stopped · [1-9]")
    tab.forget_outage()
    stopped_at = tab.count()
    tab.sees("cannot go on without mine.npz")
    assert tab.data("Logged actions")[0]["count"] == np.bincount(walk()["actions"]).tolist()
    upload(tab, dataset)
    tab.sees("Press Resume to go on")
    tab.press("Resume")
    advances(tab)
    assert tab.count() > stopped_at
    assert len(list(server.runs.glob("*mine*"))) == 1
    expect(tab.page.get_by_text("Part of this link")).to_have_count(0)
