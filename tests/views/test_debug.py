"""A script that is watched in a terminal shows up in the page."""

import subprocess
import sys

import pytest

from tests.support import wait_until

pytestmark = pytest.mark.browser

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
    tab.sees("No script yet. In a terminal, run workbench watch")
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
