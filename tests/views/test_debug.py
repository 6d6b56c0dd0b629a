"""A script that is watched in a terminal shows up in the page."""

import json
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import workbench
from tests.support import wait_until
from workbench.reporting.watched import DEFAULT_PORT
from workbench.runs.writer import RunWriter
from workbench.views.common.run_choice import LISTED_RUNS

pytestmark = pytest.mark.browser

FAULTS = Path(__file__).parents[2] / "examples" / "faults"
SCRIPT = """
import pathlib, time, torch, workbench
policy = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1))
optimiser = torch.optim.SGD(policy.parameters(), 0.01)
for step in range(9):
    workbench.log({"<b>reward</b>": step}, step)
    while step == 5 and not pathlib.Path("go").exists():
        workbench.log({"waiting": 1}, 0)
        time.sleep(0.2)
    mean = policy(torch.randn(16, 4))
    torch.distributions.Normal(mean, 1.0)
    scale = torch.tensor(6.5 - step).sqrt()  # <img src=x onerror=alert(1)>
    optimiser.zero_grad()
    (scale * (mean - torch.randn(16)) ** 2).mean().backward()
    optimiser.step()
"""


def test_a_watched_script_is_followed_from_its_curves_to_its_crash(start_server, visit, tmp_path):
    server = start_server()
    (tmp_path / "train.py").write_text(SCRIPT)
    command = ["workbench", "watch", "--keep-going", "--runs", server.runs, "train.py"]
    tab = visit(f"{server.url}?view=debug", status=None)
    tab.sees("No script yet. Choose your training script")
    assert tab.page.title() == "RL workbench"
    script = subprocess.Popen(
        [sys.executable, "-m", *command], cwd=tmp_path, stderr=subprocess.DEVNULL
    )
    try:
        tab.sees("running · 5 optimiser steps")
        tab.sees("Error: shape.broadcast · train.py, line 14")
        assert tab.page.locator(".shapes .meant").count() == 5
        tab.open("Training", "The Debug tab has the details")
        wait_until(lambda: tab.data("Return")[1]["y"] == [0, 1, 2, 3, 4, 5])
        assert len(tab.data("Policy loss")[1]["y"]) == 5
    finally:
        (tmp_path / "go").touch()
        assert script.wait(60) == 1

    tab.open("Debug", "Error: value.nan · train.py, line 12")
    tab.sees("failed · 8 optimiser steps")
    assert "<img src=x" in tab.page.locator(".blamed").first.inner_text()
    roles = tab.page.locator(".path .role").all_inner_texts()
    assert roles == ["Origin", "Through", "Reached", "Reached", "Reached", "Crash"]
    wait_until(lambda: tab.data("Gradient norm by layer")[1]["layer"])
    sound, spoiled, _ = tab.data("Gradient norm by layer")
    assert set(sound["layer"]) == {"policy.0", "policy.1"}
    assert (max(sound["left"]), min(spoiled["left"])) == (6, 7)

    (next(server.runs.iterdir()) / "report.json").write_text('{"findings": 3}')
    tab.sees("That run cannot be shown")


def test_what_a_script_does_is_drawn_for_the_host_and_kept_from_guests(start_server, visit, cli):
    server = start_server()
    tab = visit(f"{server.url}?view=debug", status=None)
    assert cli("watch", "--runs", server.runs, FAULTS / "value_target.py").returncode == 1
    tab.sees("Error: value.target")
    tab.sees(r"Like DQN")
    tab.sees(r"Offending rows \(compared: target\)")
    tab.wait_for_plot("Offending rows")
    _, goes_on, terminated, *_ = tab.data("Targets")
    assert set(goes_on["y"]) == set(terminated["x"]) == {1}  # The bare reward, at the wrong rows
    pairs = tab.data("Offending rows")[0]
    steps = tab.page.locator(".offending td:first-child").all_inner_texts()
    assert pairs["x"] == steps
    assert all(a != b for a, b in zip(pairs["script"], pairs["logged"], strict=True))
    assert tab.page.locator(".bk-Figure:visible").count() == 7  # with 3 curves and 2 of layers

    (run,) = server.runs.iterdir()
    assert cli("share", "--runs", server.runs, run.name).returncode == 0
    guest = visit(f"{server.guest_url}?view=debug", status=None)
    guest.sees("Error: value.target")
    guest.wait_for_plot("Weight norm")
    assert guest.page.locator(".bk-Figure").count() == 5
    assert guest.page.locator(".understood, .offending, .source, .to-line").count() == 0

    report = json.loads((run / "report.json").read_text())
    report["data"]["learning"]["target"]["plot"] = {"script": [], "recomputed": [], "end": []}
    (run / "report.json").write_text(json.dumps(report))
    wait_until(lambda: tab.page.locator(".bk-Figure:visible").count() == 6)


DRAWING = """
import pathlib, time, torch, workbench
policy, prompts = torch.nn.Linear(4, 5), torch.randn(6, 4)
for step in range(128):
    while step == 64 and not pathlib.Path("go").exists():
        workbench.log({"waiting": 1}, 0)
        time.sleep(0.2)
    torch.distributions.Categorical(logits=policy(prompts)).sample()
"""


def test_a_scripts_own_draws_are_plotted_while_it_runs(start_server, visit, tmp_path):
    server = start_server()
    (tmp_path / "train.py").write_text(DRAWING)
    tab = visit(f"{server.url}?view=debug", status=None)
    command = [sys.executable, "-m", "workbench", "watch", "--runs", server.runs, "train.py"]
    script = subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL)
    try:
        tab.sees("384 draws at train.py:8 were tested. They follow the policy's probabilities")
        tab.wait_for_plot("Correlation between environments")
        assert sum(tab.data("Sampled beside target")[0]["count"]) == 384
    finally:
        (tmp_path / "go").touch()
        script.wait(60)
    wait_until(lambda: sum(tab.data("Sampled beside target")[0]["count"]) == 768)
    assert len(tab.data("Autocorrelation by lag")[1]["y"]) == 8

    (run,) = server.runs.iterdir()
    report = json.loads((run / "report.json").read_text())
    report["data"]["learning"]["sampling"]["plot"]["gaussian"] = True
    (run / "report.json").write_text(json.dumps(report))
    tab.wait_for_plot("Q–Q plot of the noise")


def test_the_command_and_the_link_that_watch_prints_open_that_run(browser, tmp_path):
    runs = tmp_path / "my runs"
    with workbench.watch(runs=runs) as report:
        runpy.run_path(str(FAULTS / "broadcast.py"))
    for number in range(LISTED_RUNS):  # Newer ones, which fill the list.
        RunWriter.create(runs, "watch", str(number), {"seed": None}, "cpu").close()
    link, command = report.summary().page
    with (log := tmp_path / "log").open("w") as file, browser.new_page() as page:
        words = [sys.executable, "-m", *shlex.split(command), "--port", "0"]
        server = subprocess.Popen(words, stdout=file, stderr=file)
        try:
            served = wait_until(lambda: re.search(r"http://([^/]+)/\S+", log.read_text()))
            page.set_default_timeout(90_000)
            for url in (served[0], link.replace(f"127.0.0.1:{DEFAULT_PORT}", served[1])):
                page.goto(url)
                page.get_by_text("Error: shape.broadcast · broadcast.py, line 14").wait_for()
                # The token leaves the address once the browser has kept it in a cookie.
                page.wait_for_function("!location.search.includes('token=')")
        finally:
            server.terminate()
            server.wait(60)
