"""How soon the list of runs opens among many: `python -m benchmarks.runs [RUNS]`.

It exits with 1 if an opening takes longer than 2 s.
"""

import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import psutil
from playwright.sync_api import Browser, sync_playwright

from tests.views.harness import ROOT, Server, launch_chromium
from tests.views.tab import Tab
from workbench.runs.folder import MANIFEST, METRICS, REPORT, STATUS
from workbench.runs.lines import as_lines
from workbench.runs.places import forget_folder, note_folder

LIMIT_SECONDS = 2.0
FOLDERS, UPDATES, STARTS = 5, 5000, 3
METRIC_NAMES = ("return", "policy_loss", "value_loss", "entropy", "kl", "grad_norm")
SCRIPTS = ("nan_forward", "value_target", "value_target_fixed", "ppo_ratio_fixed")


def real_runs(folder: Path) -> tuple[Path, list[Path]]:
    """Gives a stored training run, and watched runs of broken and healthy scripts."""
    for script in SCRIPTS:
        command = ["workbench", "watch", "--runs", folder, ROOT / f"examples/faults/{script}.py"]
        subprocess.run([sys.executable, "-m", *map(str, command)], capture_output=True, check=False)
    return ROOT / "tests/stored/format-1/cartpole", sorted(folder.iterdir())


def edit(path: Path, change: Callable[[Any], None]) -> None:
    change(document := json.loads(path.read_text()))
    path.write_text(json.dumps(document))


def write_runs(home: Path, count: int) -> None:
    """Copies real runs, half of them watched, with other settings and long curves."""
    rng, (trained, watched) = random.Random(0), real_runs(home / "originals")
    curves = as_lines(
        {"step": 512 * update, **{name: rng.random() for name in METRIC_NAMES}}
        for update in range(UPDATES)
    )

    def write(number: int) -> None:
        started, seed = datetime(2026, 1, 1) + timedelta(minutes=7 * number), number % 10
        rate, original = rng.choice((1e-4, 3e-4, 1e-3)), rng.choice(watched)
        name = "train" if number % 2 else f"cartpole-seed{seed}"
        run = home / f"project{number % FOLDERS}/runs/{started:%Y%m%d-%H%M%S}-{name}"
        shutil.copytree(original if number % 2 else trained, run)
        (run / METRICS).write_bytes(curves)
        edit(run / MANIFEST, lambda manifest: manifest.update(started=started.isoformat()))
        if number % 2:
            arguments = ["train.py", "--lr", str(rate), "--seed", str(seed)]
            settings: dict[str, Any] = {"target": "train.py", "arguments": arguments}
            edit(run / REPORT, lambda report: report.update(target="train.py"))
        else:
            settings = {"seed": seed, "learning_rate": rate}
            ending = {"state": "finished", "final_return": rng.uniform(20, 500)}
            edit(run / STATUS, lambda status: status.update(ending if number % 10 else {}))
        edit(run / MANIFEST, lambda manifest: manifest["settings"].update(settings))
        note_folder(run.parent)

    forget_folder(home / "originals")
    for number in range(count):
        write(number)


def timed(server: Server, act: Callable[[], object]) -> tuple[float, float]:
    """Gives the seconds that it took, and the server's CPU seconds in that time."""
    process = psutil.Process(server.process.pid)
    began, used = time.perf_counter(), sum(process.cpu_times()[:2])
    act()
    return time.perf_counter() - began, sum(process.cpu_times()[:2]) - used


def measure(browser: Browser, home: Path, count: int) -> dict[str, tuple[float, float]]:
    """Visits a new server, which has to read every run first."""
    server, times = Server("workbench", home), {}
    try:
        tab = Tab(browser, server.url)
        page = tab.page
        tab.press("Pause")

        def listed(text: str = f"^{count:,} runs") -> None:
            page.locator(f"css=.count >> text=/{text}/").wait_for()
            page.get_by_role("link", name="Open").first.wait_for()

        def open_tab() -> None:
            page.get_by_role("tab", name="Runs").click()
            listed()

        times["Opening: the first after a start"] = timed(server, open_tab)
        search = page.get_by_label("Search runs")
        times["A search"] = timed(server, lambda: (search.fill("seed=3"), listed(" of ")))
        page.close()
        tab = Tab(browser, server.url)
        page = tab.page
        tab.press("Pause")
        times["Opening: in another browser"] = timed(server, open_tab)
        page.wait_for_url("**/*view=runs*")
        times["Reloading the whole page"] = timed(server, lambda: (page.reload(), listed()))
        for view, words in (
            ("Runs", "Search runs"),
            ("Debug", "Watched run"),
            ("Training", "Show run"),
        ):
            tab.open(view, words)
            page.wait_for_timeout(3000)
            times[f"Five seconds in {view}"] = timed(server, lambda: page.wait_for_timeout(5000))
        page.goto("about:blank")
        server.restart()
        times["The whole page, from a new server"] = timed(
            server, lambda: (page.goto(f"{server.url}?view=runs"), listed())
        )
        page.close()
    finally:
        server.stop()
    return times


def main(count: int) -> int:
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as folder:
        home = Path(folder).resolve()
        os.environ["WORKBENCH_STATE"] = str(home / "state")  # The server's, too.
        write_runs(home, count)
        size = sum(file.stat().st_size for file in home.glob("project*/runs/*/*"))
        print(f"{count:,} runs in {FOLDERS} folders, {size / 1e6:,.0f} MB; {STARTS} servers")
        browser = launch_chromium(playwright)
        starts = [measure(browser, home, count) for _ in range(STARTS)]
        browser.close()
    slowest = 0.0
    for name in starts[0]:
        seconds, cpu = zip(*(times[name] for times in starts), strict=True)
        print(
            f"{name:34} median {statistics.median(seconds):5.2f} s, worst {max(seconds):5.2f} s; "
            f"server CPU {statistics.median(cpu):.2f} s"
        )
        slowest = max(slowest, *seconds) if name.startswith("Opening") else slowest
    print(f"The slowest opening took {slowest:.2f} s; the limit is {LIMIT_SECONDS:g} s.")
    return int(slowest > LIMIT_SECONDS)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000))
