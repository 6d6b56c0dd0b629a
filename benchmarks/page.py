"""Time to first data, update rate and memory of the page: `python -m benchmarks.page [SECONDS]`."""

import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil
from playwright.sync_api import Browser, sync_playwright

from tests.support import wait_until
from tests.views.harness import Server, launch_chromium
from tests.views.tab import Tab


def megabytes(server: Server) -> str:
    processes = [psutil.Process(server.process.pid), *server.workers()]
    first, *workers = (f"{process.memory_info().rss / 1e6:.0f}" for process in processes)
    return f"server {first} MB, workers {' + '.join(workers)} MB"


def updates_per_second(tab: Tab) -> float:
    seen, end = set(), time.monotonic() + 10
    while time.monotonic() < end:
        seen.add(tab.count())
        time.sleep(0.03)
    return (len(seen) - 1) / 10


def seconds_to_first_data(browser: Browser, folder: Path) -> float:
    page, server = browser.new_page(), Server("panel", folder)
    start = time.monotonic()
    page.goto(server.url)
    wait_until(page.get_by_text(re.compile(r"[1-9][\d,]* draws? per thread")).count)
    waited = time.monotonic() - start
    page.close()
    server.stop()
    return waited


def main(seconds: float) -> None:
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as folder:
        browser, waits = launch_chromium(playwright), []
        for _ in range(5):
            waits.append(round(seconds_to_first_data(browser, Path(folder)), 1))
        print(f"First data from a new server: median {statistics.median(waits):.1f} s of", waits)

        server = Server("panel", Path(folder))
        tabs = [Tab(browser, server.url) for _ in range(2)]
        tabs[1].open("Randomness", "stream of its own")
        wait_until(tabs[1].count)
        print("Updates a second:", [updates_per_second(tab) for tab in tabs])
        for part in range(5):
            print(f"After {part * seconds / 4:.0f} s: {megabytes(server)}")
            tabs[0].page.wait_for_timeout(seconds / 4 * 1000 * (part < 4))
        print("Verdicts:", [tab.verdict.inner_text() for tab in tabs])
        browser.close()
        server.stop()


if __name__ == "__main__":
    main(float(sys.argv[1]) if len(sys.argv) > 1 else 600)
