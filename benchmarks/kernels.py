"""How fast plain CUDA is emulated and edited: `python -m benchmarks.kernels [seeds]`."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from playwright.sync_api import sync_playwright

from tests.auditing.kernels.support import audit_here, errors
from tests.auditing.kernels.zoo import HEALTHY, written
from tests.views.harness import Server, launch_chromium
from tests.views.tab import Tab
from workbench.auditing.chosen_uniforms.search import try_chosen_uniforms
from workbench.auditing.evidence import Evidence
from workbench.auditing.settings import AuditSettings
from workbench.auditing.subjects.opening import open_subject
from workbench.cuda.devices import choose_device
from workbench.samplers.catalogue import BROKEN_KERNELS, example_source

SEEDS = 20


def emulation(folder: Path) -> None:
    kernels = {"example": {"source": example_source()}}
    for file in ("pointer_table", "staged", "block_scan"):
        subject, options = written(folder, file)
        kernels[file] = {"own": subject, **options}
    for name, options in kernels.items():
        report = audit_here(draws=None, seconds=3, **options)
        rate = report.data["draws_per_second"] / 1e6
        print(f"{name}: {rate:.1f} M draws/s with K = 4, checked and counted")


def chosen_uniforms() -> None:
    for name in ("example", "uniform-of-one"):
        edit = BROKEN_KERNELS[name][2:] if name in BROKEN_KERNELS else ("", "")
        settings = AuditSettings.from_values({"source": example_source().replace(*edit)})
        subject = open_subject(settings, choose_device("cpu"))
        shape = subject.fit((8, 16, 5), exact=True)
        evidence, start = Evidence(), time.perf_counter()
        list(try_chosen_uniforms(subject, shape, settings, evidence))
        milliseconds, found = 1000 * (time.perf_counter() - start), evidence.rare
        print(f"{name}: {found and found.code} in {milliseconds:.0f} ms")


def editor(folder: Path) -> None:
    with sync_playwright() as playwright:
        server = Server("panel", folder)
        tab, waits = Tab(launch_chromium(playwright), server.url), []
        start = time.monotonic()
        tab.press("Editor")
        tab.wait_for(r"[1-9][\d,]* draws? per thread.*emulating")
        print(f"Opening the editor: {time.monotonic() - start:.1f} s")
        for _ in range(5):
            name = f"sample_{time.time_ns()}"  # never in the cache
            tab.compile(example_source().replace("void sample", f"void {name}"))
            start = time.monotonic()
            while not (tab.page.get_by_text(f"Kernel: {name}").count() and tab.count()):
                time.sleep(0.02)
            waits.append(round(time.monotonic() - start, 2))
        print(f"From Compile to the first draws: median {statistics.median(waits)} s of {waits}")
        server.stop()


def seeds(folder: Path) -> None:
    for name, broken in BROKEN_KERNELS.items():
        right = sum(errors(audit_here(sampler=name, seed=n)) == [broken.code] for n in range(SEEDS))
        print(f"{name}: {broken.code} alone on {right} of {SEEDS} seeds")
    for file in HEALTHY:
        subject, options = written(folder, file)
        alarms = sum(bool(errors(audit_here(own=subject, seed=n, **options))) for n in range(SEEDS))
        print(f"{file}: {alarms} false alarms in {SEEDS} seeds")


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        if sys.argv[1:] == ["seeds"]:
            seeds(Path(folder))
        else:
            emulation(Path(folder))
            chosen_uniforms()
            editor(Path(folder))


if __name__ == "__main__":
    main()
