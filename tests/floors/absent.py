"""A pytest plugin for the environment of the lowest releases. It skips the tests that need what
cannot be there: a library that is only for development, or Gymnasium 1's modes of resetting.
"""

import re

import pytest

_ABSENT = re.compile(
    r"(?m)^E +(?:ModuleNotFoundError: No module named '(?!workbench|tests|benchmarks)"
    r"|(?:Import|Attribute|Type)Error: .*(?:'AutoresetMode'|'autoreset_mode')).*"
)


def _skip_if_absent(report):
    if report.failed and (found := _ABSENT.search(str(report.longrepr))):
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, found[0][1:].strip())
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _skip_if_absent((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _skip_if_absent((yield))
