"""The marker and the fixture `workbench_watch`, which watch the body of a test.

pytest loads this in every project that has the workbench installed. So it imports the watcher only
for a test that asks for it, and uses nothing at its top that an old pytest lacks.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Generator
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from workbench.core.findings import Report

_NAME = "workbench_watch"
_OPTIONS = ("keep_going", "trace", "trace_from", "ignore", "runs", "verbose")


class WatchWarning(UserWarning):
    """A warning that the watcher has found in a test."""


def pytest_configure(config: pytest.Config) -> None:
    words = "watch the test's training, and fail it unless the verdict is pass"
    config.addinivalue_line("markers", f"{_NAME}({', '.join(_OPTIONS)}): {words}")


@pytest.fixture
def workbench_watch(tmp_path_factory: pytest.TempPathFactory) -> Report:
    """Watches the test as the marker of this name does, and gives the report as it grows."""
    from workbench.core.findings import Report
    from workbench.runs.verdict import RUNNING

    if os.environ.get("PYTEST_CURRENT_TEST", "").endswith("(call)"):
        pytest.fail(f"The test has begun unwatched. Make {_NAME} one of its arguments.")
    return Report("watch", "", "cpu", reason=RUNNING.reason)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if isinstance(item, pytest.Function) and item.get_closest_marker(_NAME):
        names = item.fixturenames
        names += [name for name in (_NAME, "tmp_path_factory") if name not in names]


@pytest.hookimpl(hookwrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    __tracebackhide__ = True
    given = getattr(item, "funcargs", {}).get(_NAME)
    if given is None:
        yield
        return
    from workbench.core.errors import TrainingStoppedError, WorkbenchError

    block, outcome, raised = ExitStack(), None, None
    try:
        with suppress(TrainingStoppedError), block:
            given.__dict__ = vars(block.enter_context(_watch(item)))
            outcome = yield
            raised = outcome.excinfo and outcome.excinfo[1]
            if raised and not isinstance(raised, pytest.skip.Exception | pytest.fail.Exception):
                raise raised
    except BaseException as error:
        if outcome is None and isinstance(error, WorkbenchError):  # Its options were refused.
            (yield).force_exception(pytest.fail.Exception(f"{_NAME}: {error}", pytrace=False))
            return
        if error is not raised:
            raise
    try:
        _judge(item, given, has_failed=bool(raised) and given.data["state"] != "stopped")
    except (pytest.fail.Exception, WatchWarning) as failure:
        outcome.force_exception(failure)  # type: ignore[union-attr]


def _watch(item: Any) -> AbstractContextManager[Report]:
    from workbench.core.errors import InputError, suggest
    from workbench.watching.api import block_options, watched_block
    from workbench.watching.processes.interlude import on_its_own

    given: dict[str, Any] = {}
    for marker in item.iter_markers(_NAME):  # The test's own comes first, and wins.
        if marker.args:
            raise InputError(f"Name each option, as in {_NAME}(keep_going=True).")
        given = {**marker.kwargs, **given}
    for name in given.keys() - _OPTIONS:
        raise InputError(f"There is no option {name!r}. {suggest(name, _OPTIONS)}")
    runs, verbose = given.pop("runs", None), given.pop("verbose", False)
    runs = runs or os.environ.get("WORKBENCH_RUNS")
    runs = runs or item.funcargs["tmp_path_factory"].getbasetemp() / "workbench-runs"
    # Captured output is shown only beside a failure, which has the findings already.
    announces = verbose or item.config.getoption("capture", "no") == "no"
    watch = partial(watched_block, item.name, runs=Path(runs), verbose=verbose)
    return on_its_own(watch, block_options(**given, announces=announces))


def _judge(item: pytest.Item, report: Report, has_failed: bool) -> None:
    """A test that has failed by itself keeps its exception, and gets the findings beside it."""
    from workbench.watching.findings import SCRIPT_ERROR

    errors = [found for found in report.findings if found.severity == "error"]
    for found in report.findings:
        if found.severity == "warning":
            file, line = found.where.file or str(item.path), found.where.line or 0
            warnings.warn_explicit(WatchWarning(str(found)), WatchWarning, file, line)
    if has_failed:
        if explained := [found for found in errors if found.code != SCRIPT_ERROR.code]:
            item.add_report_section("call", "workbench", "\n".join(map(str, explained)))
    elif report.verdict != "pass":
        told = [*map(str, errors)] or [f"The watch was inconclusive. {report.reason}"]
        page = report.summary().page
        told += [f"To see its page: {page.command}"] if page and errors else []
        pytest.fail("\n".join(told), pytrace=False)
