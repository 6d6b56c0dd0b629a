"""Thirty guests' tabs on one server: `python -m benchmarks.classroom [--quick]`.

Two thirds watch the Sampler and a third Randomness. First all stay open; then, for fifteen
minutes, one closes and another opens every five seconds. Controls are worked throughout.
The clients speak the page's protocol and draw nothing.

It exits with 1 unless every tab gets two updates a second, and 95% of the controls are answered
within 500 ms while all tabs stay open, and within 1 s while they come and go.
Memory needs three minutes to reach its level, so only a full run shows its growth.
"""

import argparse
import asyncio
import itertools
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.views.client import Client
from tests.views.harness import Server

UPDATES_PER_SECOND, STEADY_ANSWER_SECONDS, TURNOVER_ANSWER_SECONDS = 2, 0.5, 1
TURNOVER_SECONDS = 5


class Classroom:
    def __init__(self, server: Server) -> None:
        self.server, self.tabs, self.in_use = server, [], None
        self._numbers, self._random = itertools.count(), random.Random(0)

    async def open_tab(self) -> None:
        number = next(self._numbers)
        view = "randomness" if number % 3 == 2 else "sampler"
        tab = await Client.open(f"{self.server.url}?view={view}&seed={number}")
        await tab.until(lambda: tab.count > 1, seconds=180)
        self.tabs.append(tab)

    def processes(self) -> list[psutil.Process]:
        server = psutil.Process(self.server.process.pid)
        return [server, *server.children(recursive=True)]

    def megabytes(self) -> list[float]:
        """Resident, so that libraries which the workers share are counted in each."""
        return [process.memory_info().rss / 1e6 for process in self.processes()]

    def cpu_seconds(self) -> tuple[float, float, float]:
        server, *workers = (sum(process.cpu_times()[:2]) for process in self.processes())
        return server, sum(workers), time.process_time()

    async def work_controls(self, waits: list[float]) -> None:
        """A new seed is answered when its first figures arrive, so that includes the worker."""
        while True:
            self.in_use = None
            await asyncio.sleep(self._random.uniform(0, 1))
            self.in_use = tab = self._random.choice(self.tabs)
            if tab.count < 100:
                continue
            before, seed = tab.count, str(self._random.getrandbits(32))
            for act, answered in (
                (lambda t=tab: t.press("Pause"), lambda t=tab: "Paused" in t.status),
                (lambda t=tab: t.press("Run"), lambda t=tab: "Running" in t.status),
                (lambda t=tab, s=seed: t.set("Seed", s), lambda t=tab, n=before: t.count < n),
            ):
                began = time.monotonic()
                act()
                await tab.until(answered)
                waits.append(time.monotonic() - began)


def percentile_95(waits: list[float]) -> float:
    return statistics.quantiles(waits, n=20)[-1]


def keeps_up(rates: list[float], waits: list[float], limit: float) -> bool:
    """Prints the tabs' rates and the controls' waits, and judges them."""
    print(f"Updates a second: slowest tab {min(rates):.1f}, median {statistics.median(rates):.1f}")
    median, high = statistics.median(waits), percentile_95(waits)
    print(
        f"{len(waits)} controls: median {median * 1000:.0f} ms, "
        f"95th percentile {high * 1000:.0f} ms, longest {max(waits) * 1000:.0f} ms"
    )
    enough = min(rates) >= UPDATES_PER_SECOND and high <= limit
    print(f"{UPDATES_PER_SECOND} updates a second, and {limit:g} s: {'yes' if enough else 'NO'}")
    return enough


async def time_openings(room: Classroom) -> None:
    """On an idle server, from the request to the second figures. The first three warm it up."""
    costs = []
    for _ in range(9):
        before = room.cpu_seconds()[0]
        await room.open_tab()
        costs.append(room.cpu_seconds()[0] - before)
        room.tabs.pop().close()
    print(f"Opening a page takes {statistics.mean(costs[3:]):.2f} s of the server's CPU")


async def steady(room: Classroom, seconds: float) -> bool:
    waits: list[float] = []
    controls = asyncio.create_task(room.work_controls(waits))
    updates, cpu = [tab.updates for tab in room.tabs], room.cpu_seconds()
    await asyncio.sleep(seconds)
    controls.cancel()
    if room.in_use:
        room.in_use.press("Run")
    rates = [(tab.updates - n) / seconds for tab, n in zip(room.tabs, updates, strict=True)]
    spent = [(now - then) / seconds for now, then in zip(room.cpu_seconds(), cpu, strict=True)]
    for name, cores in zip(("server", "workers", "clients"), spent, strict=True):
        print(f"  {name}: {cores:.2f} cores, {1000 * cores / sum(rates):.1f} ms an update")
    print(f"  memory of the server: {room.megabytes()[0]:.0f} MB")
    return keeps_up(rates, waits, STEADY_ANSWER_SECONDS)


def print_growth(name: str, sizes: list[float]) -> None:
    """The first fifth is left out: closed tabs linger a while, so memory first rises to a level."""
    fifth = max(2, len(sizes) // 5)
    early, late = statistics.mean(sizes[fifth : 2 * fifth]), statistics.mean(sizes[-fifth:])
    slope = statistics.linear_regression(range(fifth, len(sizes)), sizes[fifth:]).slope
    change = f"{late / early - 1:+.1%}; trend {slope * 1000:+.0f} kB a tab"
    print(f"Memory of {name}, second fifth to last: {early:.0f} MB to {late:.0f} MB ({change})")


async def turnover(room: Classroom, minutes: float) -> bool:
    waits: list[float] = []
    controls, sizes, servers = asyncio.create_task(room.work_controls(waits)), [], []
    seen, rates = {tab: (time.monotonic(), tab.updates) for tab in room.tabs}, []
    for turn in range(round(minutes * 60 / TURNOVER_SECONDS)):
        leaving = next(tab for tab in room.tabs if tab is not room.in_use)
        room.tabs.remove(leaving)
        leaving.close()
        since, updates = seen.pop(leaving)
        if (stayed := time.monotonic() - since) > 4 * TURNOVER_SECONDS:
            rates.append((leaving.updates - updates) / stayed)
        await asyncio.gather(room.open_tab(), asyncio.sleep(TURNOVER_SECONDS))
        seen[room.tabs[-1]] = time.monotonic(), room.tabs[-1].updates
        sizes.append(sum(each := room.megabytes()))
        servers.append(each[0])
        if turn % 12 == 11:
            parts = " + ".join(f"{size:.0f}" for size in each)
            print(f"  after {turn + 1} tabs came and went: {parts} MB", flush=True)
    if controls.done():
        controls.result()
    controls.cancel()
    print(f"Most memory: {max(sizes):.0f} MB, of the server {max(servers):.0f} MB")
    print_growth("all processes", sizes)
    print_growth("the server", servers)
    return keeps_up(rates, waits, TURNOVER_ANSWER_SECONDS)


async def run(server: Server, tabs: int, seconds: float, minutes: float) -> bool:
    room = Classroom(server)
    await time_openings(room)
    await room.open_tab()
    began, cpu = time.monotonic(), room.cpu_seconds()[0]
    await asyncio.gather(*(room.open_tab() for _ in range(tabs - 1)))
    took, cpu = time.monotonic() - began, room.cpu_seconds()[0] - cpu
    print(f"{tabs - 1} more tabs opened at once in {took:.1f} s ({cpu:.1f} s of the server's CPU)")
    await asyncio.sleep(min(10, seconds / 2))  # Batches start small, and grow to their full size.
    print(f"\nAll {tabs} tabs stay open, for {seconds:g} s")
    enough = await steady(room, seconds)
    if minutes:
        print(f"\nA tab closes and another opens every {TURNOVER_SECONDS} s, for {minutes:g} min")
        enough &= await turnover(room, minutes)
    for tab in room.tabs:
        tab.close()
    return enough


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tabs", type=int, default=30)
    parser.add_argument("--seconds", type=float, default=60, help="with all tabs open")
    parser.add_argument("--minutes", type=float, default=15, help="with tabs coming and going")
    parser.add_argument("--quick", action="store_true", help="15 seconds and 1 minute")
    given = parser.parse_args()
    lengths = (15, 1) if given.quick else (given.seconds, given.minutes)
    with tempfile.TemporaryDirectory() as folder:
        server = Server("workbench", Path(folder))
        try:
            return 0 if asyncio.run(run(server, given.tabs, *lengths)) else 1
        finally:
            server.stop()


if __name__ == "__main__":
    sys.exit(main())
