import os
import signal
import subprocess
import sys

import pytest
import torch

from tests import driver_double
from workbench.core.errors import DeviceError
from workbench.cuda.devices import choose_device
from workbench.cuda.driver import choice

torch.set_num_threads(1)
DOUBLE = driver_double.Double() if driver_double.FOLDER_VARIABLE in os.environ else None


def pytest_generate_tests(metafunc):
    """A test of the GPU runs with each launcher that is installed, or with the one named."""
    if metafunc.definition.get_closest_marker("gpu"):
        named = choice.named_launcher()
        names = [named] if named else choice.installed_launchers()
        metafunc.parametrize("launcher", names, indirect=True)


@pytest.fixture(autouse=True)
def launcher(request, monkeypatch):
    if name := getattr(request, "param", None):
        monkeypatch.setenv(choice.VARIABLE, name)
    return name


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """Undoes the handlers of a command that ran in this process. A pool's forked worker would
    inherit them, and could then not be ended.
    """
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        return (yield)
    finally:
        for number, handler in before.items():
            if signal.getsignal(number) is not handler:
                signal.signal(number, handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            choose_device("cuda")
        except DeviceError as error:
            if DOUBLE or os.environ.get("REQUIRE_GPU"):
                raise
            pytest.skip(f"no GPU: {str(error).split('. ')[0]}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI only a missing GPU, sample logs or heavy peers may skip a test."""
    report = yield
    excused = any(map(item.get_closest_marker, ("gpu", "peers")))
    excused = excused or "WORKBENCH_SAMPLES" in str(report.longrepr)
    if report.skipped and os.environ.get("CI") and not excused:
        report.outcome, report.longrepr = "failed", f"Skipped in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def own_state(tmp_path_factory):
    """No test, and no fixture of any scope, adds to the real user's list of runs folders."""
    os.environ["WORKBENCH_STATE"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_STATE", f"{tmp_path}-state")
    monkeypatch.setenv("WORKBENCH_RUNS", str(tmp_path / "runs"))
    return tmp_path / "runs"


@pytest.fixture(scope="session")
def browser():
    from tests.views.harness import launch_chromium

    playwright = pytest.importorskip("playwright.sync_api")
    with playwright.sync_playwright() as driver:
        yield launch_chromium(driver) or pytest.skip("no Chromium; `make test` installs one")


@pytest.fixture
def double():
    return DOUBLE


@pytest.fixture
def cli(tmp_path):
    """Runs the real command in a folder of its own."""

    def run(*arguments, env=None):
        done = subprocess.run(
            [sys.executable, "-m", "workbench", *map(str, arguments)],
            capture_output=True,
            text=True,
            cwd=tmp_path,
            env={**os.environ, **(env or {})},
            timeout=300,
        )
        assert "Traceback" not in done.stderr, done.stderr
        return done

    return run
