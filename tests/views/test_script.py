"""A new user debugs a script through the page alone."""

import re
import signal

import psutil
import pytest
from playwright.sync_api import expect

from tests.launching.environments import make_environment
from tests.support import lives, wait_until
from tests.views.fit import WIDTHS, misfits

pytestmark = pytest.mark.browser

TRAIN = """\
import os, pathlib, sys, time, torch
from losses import value_loss
API_KEY = "abcdef123456"  # <img src=x onerror=alert(1)>
print("pid", os.getpid(), sys.argv[1:], "token:", os.getenv("WORKBENCH_TOKEN"))
print("\\x1b[32m 10%\\r100%\\x1b[0m <b>bold</b>", file=sys.stderr)
critic = torch.nn.Linear(4, 1)
optimiser = torch.optim.SGD(critic.parameters(), 0.01)
step = 0
while step < 20 or pathlib.Path("wait").exists():
    observations = torch.randn(16, 4)
    optimiser.zero_grad()
    value_loss(critic(observations), observations.sum(-1)).backward()
    optimiser.step()
    step += 1
    time.sleep(0.1 * (step > 20))
"""
LOSSES = "def value_loss(values, returns):\n    return (returns - values).pow(2).mean()\n"


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "my project").mkdir()
    yield folder
    for launch in tmp_path.glob("runs/.launches/*"):
        (launch / "stop").touch()


def field(tab, label):
    return tab.control(label).locator("input").first


def test_a_script_is_started_mended_and_run_again(start_server, visit, project):
    (project / "train.py").write_text(TRAIN)
    (losses := project / "losses.py").write_text(LOSSES)
    (project / "wait").touch()
    server = start_server()
    tab = visit(server.url)
    output, marked = tab.page.locator(".output"), tab.page.locator(".source .marked")
    tab.press("My script")
    expect(field(tab, "Script")).to_be_focused()
    tab.press("Browse…")
    tab.press("my project.")
    tab.press("train.py")
    tab.sees("It runs in .*my project")
    tab.type("Arguments", "--name 'first try")
    tab.press("Start")
    expect(tab.verdict).to_contain_text("Not run. A quote is not closed")
    tab.type("Arguments", "--name 'first try' $HOME")
    tab.page.get_by_role("button", name="Start").dblclick()

    tab.sees("Error: shape.broadcast · losses.py, line 2")
    expect(marked).to_contain_text("(returns - values)")
    expect(output).to_contain_text("['--name', 'first try', '$HOME'] token: None\n100% <b>bold</b>")
    script = psutil.Process(int(output.inner_text().split()[1]))
    tab.wait_for_plot("Loss, train.py:12")
    wait_until(lambda: tab.data("Loss, train.py:12")[1]["y"])
    tab.page.get_by_label("File of the source").select_option(label="train.py")
    expect(tab.page.locator(".source")).to_contain_text('API_KEY = "***"  # <img src=x')
    tab.press("Show the line")
    expect(tab.page.locator(".source .chosen")).to_contain_text("(returns - values)")
    for width in WIDTHS:
        tab.page.set_viewport_size({"width": width, "height": 800})
        # The script prints None, and the finding's fix indexes with it.
        wait_until(lambda: all(each.startswith("no number") for each in misfits(tab.page)))

    guest = visit(f"{server.guest_url}?view=debug&script={project}/train.py", status=None)
    guest.sees("Starting a script runs code on the server, so it is for trusted visitors")
    expect(guest.page.get_by_role("button", name=re.compile("Start|Stop"))).to_have_count(0)
    guest.page.close()

    tab.reload("train.py · running")
    server.restart(signal.SIGKILL)
    tab.reload("train.py · running")
    expect(field(tab, "Arguments")).to_have_value("--name 'first try' '$HOME'")
    expect(output).to_contain_text(f"pid {script.pid}")
    tab.press("Stop")
    tab.wait_for("stopped from the page")
    assert (lives(script), len([*server.runs.glob("2*")])) == (False, 1)

    (project / "wait").unlink()
    losses.write_text(f"import (\n{LOSSES}")
    expect(tab.verdict).to_contain_text("Out of date. Changed since this run began: losses.py")
    tab.sees("This is the text that ran. The file has changed since")
    expect(marked).to_contain_text("(returns - values)")
    tab.press("Run again")
    tab.wait_for("failed")
    tab.sees("1 came, 0 went, 0 stayed, 1 not checked again")
    tab.sees("may still be there: this run crashed")
    expect(marked).to_contain_text("import (")

    losses.write_text(LOSSES.replace("- values", "- values.squeeze(-1)"))
    tab.sees("Out of date")
    tab.press("Run again")
    tab.sees("Since the run before: 0 came, 2 went, 0 stayed$")
    tab.sees("Went: shape.broadcast · losses.py, was line 2")
    expect(tab.verdict).to_contain_text("No fault.")
    tab.type("Arguments", "--other")
    expect(tab.verdict).to_contain_text("Out of date. Changed since this run began: the arguments")
    tab.page.wait_for_url(re.compile("arguments=--other"))
    tab.reload("finished")
    expect(field(tab, "Arguments")).to_have_value("--other")
    tab.sees("This came from the page's address")
    assert len([*server.runs.glob("2*")]) == 3


def test_a_terminals_run_is_repeated_and_each_failure_is_explained(
    start_server, visit, project, cli
):
    (script := project / "ask.py").write_text("print('line\\n' * 200_000)\ninput('Seed? ')\n")
    make_environment(project / ".venv")
    server = start_server()
    script.with_name("first.py").write_text("import sys, click\nsys.exit(3)\n")
    assert cli("watch", project / "first.py", "--fast").returncode == 1
    tab = visit(f"{server.url}?view=debug", status="first.py · failed")
    expect(tab.page.locator(".source .marked")).to_contain_text("sys.exit(3)")
    expect(field(tab, "Arguments")).to_have_value("--fast")
    tab.choose("Interpreter", "The environment .venv")
    tab.sees("Changed since this run began: the interpreter")
    tab.press("Run again")
    expect(tab.verdict).to_contain_text(re.compile(r"No module named 'click' in .*\.venv"))

    tab.type("Script", str(script))
    expect(tab.verdict).to_contain_text("Not run yet. Press Start to watch ask.py")
    tab.press("Start")
    expect(tab.verdict).to_contain_text("The script asked for typed input")
    expect(tab.page.locator(".output")).to_contain_text("earlier lines are left out")

    tab.choose("Interpreter", "Another")
    tab.type("Path of the interpreter", "/bin/true")
    tab.press("Start")
    for _ in range(2):
        expect(tab.verdict).to_contain_text("Not run. /bin/true started no Python")
        tab.page.wait_for_url(lambda url: "run=" not in url)
        tab.reload()
    expect(field(tab, "Path of the interpreter")).to_have_value("/bin/true")


def test_the_first_screen_leads_to_my_sampler_and_my_files(server, visit):
    tab = visit(server.url)
    tab.press("My sampler")
    expect(field(tab, "File")).to_be_focused()
    guest = visit(server.guest_url)
    guest.sees("Your own code needs the host's link")
    expect(guest.page.get_by_role("button", name=re.compile("^My "))).to_have_count(1)
    guest.press("My files")
    guest.sees("What is in this file")
    expect(guest.page.locator("label:focus-within")).to_contain_text("Upload a file")
