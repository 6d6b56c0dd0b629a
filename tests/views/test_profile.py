"""A new user profiles a script, speeds it up and compares, through the page alone."""

import json
import re
import signal

import pytest
from playwright.sync_api import expect

from tests.support import wait_until
from tests.views.fit import assert_fits
from tests.views.test_downloads import parsed
from tests.views.test_script import field, project  # noqa: F401

pytestmark = pytest.mark.browser

WAIT = "        time.sleep(0.02)  # <img src=x onerror=alert(1)>\n"
READ = "        total += logits.sum().item()\n"
TRAIN = f"""\
import sys, time, gymnasium, torch
print("training with", sys.argv[1:])
env, net = gymnasium.make("CartPole-v1"), torch.nn.Linear(4, 2)
optimiser = torch.optim.SGD(net.parameters(), 0.01)
observation, total = env.reset(seed=0)[0], 0.0
while True:
    rows = []
    for _ in range(4):
        logits = net(torch.as_tensor(observation))
        observation, _, ended, cut, _ = env.step(int(logits.argmax()))
{READ}{WAIT}        rows.append(logits)
        if ended or cut:
            observation, _ = env.reset()
    optimiser.zero_grad()
    torch.stack(rows).pow(2).mean().backward()
    optimiser.step()
"""


def saved(tab, button):
    with tab.page.expect_download() as download:
        tab.press(button)
    return download.value.path().read_bytes()


def test_a_script_is_profiled_sped_up_and_compared(start_server, visit, project):  # noqa: F811
    (script := project / "train.py").write_text(TRAIN)
    server = start_server()
    tab = visit(f"{server.url}?view=timing", status="Paused")
    page, verdict = tab.page, tab.page.locator(".verdict:visible").first
    tab.press("Profile a script")
    expect(verdict).to_contain_text("No profile yet. Choose your training script")
    tab.type("Script", str(script))
    tab.type("Arguments", "--name 'first try'")
    tab.type("Seconds of training", "soon")
    tab.press("Start")
    expect(verdict).to_contain_text("Not run. Seconds of training takes a number above 0")
    tab.type("Seconds of training", "")
    tab.press("Start")

    expect(verdict).to_contain_text(re.compile("Profiling: .* environment steps a second on cpu"))
    expect(page.locator(".output")).to_contain_text("training with ['--name', 'first try']")
    tab.wait_for_plot("Phases over time")
    tab.wait_for_change("Steps a second")
    tab.sees("Warning: slow.host-read · train.py, line 11")
    tab.sees("Host reads, if it ran on a GPU")
    server.restart(signal.SIGKILL)
    tab.reload("train.py · running")
    tab.press("Stop")
    tab.wait_for("stopped from the page")
    expect(verdict).to_contain_text("The largest phase is other")
    page.get_by_role("button", name="train.py:12").click()
    expect(page.locator(".source .chosen")).to_contain_text(re.compile(r"sleep.*\d% of the time"))
    assert json.loads(saved(tab, "Save the trace, for Perfetto"))["traceEvents"]
    assert_fits(page, [390])

    script.write_text(TRAIN.replace(WAIT, "").replace(READ, ""))
    expect(verdict).to_contain_text("Out of date. Changed since this run began: train.py")
    tab.type("Seconds of training", "2")
    tab.press("Run again")
    tab.wait_for("finished")
    tab.press("Compare with the profile before")
    page.wait_for_url(re.compile("against="))
    for _ in range(2):
        tab.sees(r"^After is [\d.,]+ times as fast as Before")
        tab.sees("The largest change is in other")
        tab.sees(r"− +12 +time.sleep\(0.02\)  # <img")
        tab.sees("Went: slow.host-read · train.py, was line 11")
        tab.wait_for_plot("Phases over time, before")
        before, after = (bars["top"] for bars in tab.data("Time for one step"))
        assert before[3] > 10 * after[3]
        tab.reload("finished")
    expect(field(tab, "Seconds of training")).to_have_value("2")
    assert_fits(page, [390, 1400])
    rows = parsed(saved(tab, "Plot data as CSV"))
    drawn = {
        (r["series"][:5], r["unit"], r["device"]) for r in rows if r["plot"].startswith("Steps")
    }
    assert drawn == {(side, "environment steps per second", "cpu") for side in ("Befor", "After")}

    tab.open("Runs", "2 runs")
    page.get_by_role("link", name="Open").last.click()
    tab.wait_for("stopped from the page")
    wait_until(lambda: "view=timing" in page.evaluate("location.search"))
    tab.open("Debug", "No script yet")
    assert len([*server.runs.glob("2*")]) == 2
