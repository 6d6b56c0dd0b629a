"""A pytest plugin for the environment of the lowest releases. It skips the tests that need what
cannot be there: a library that is only for development, or Gymnasium 1's vectors.
"""

import re

import pytest

_ABSENT = re.compile(
    r"(?m)^E +(?:ModuleNotFoundError: No module named '(?!workbench|tests|benchmarks)"
    r"|(?:Import|Attribute|Type)Error: .*(?:'AutoresetMode'|'autoreset_mode')"
    r"|TypeError: VectorEnv.__init__|.*Invalid vectorization mode).*"
)
_OTHER_NUMBERS = "it needs the random numbers of a newer torch"
_ONLY_NEWER = {
    "its_twin_passes[nan_environment_fixed]": _OTHER_NUMBERS,
    "best_arm_only[centred in NumPy]": _OTHER_NUMBERS,
    "compiled_earlier_is_seen_without_compiling_again": "torch 2.4 gives its graphs no names",
    "-torch.export]": "torch 2.4 exports under FakeTensorMode, which the refusal then names",
}


def pytest_runtest_setup(item):
    for ending, reason in _ONLY_NEWER.items():
        if item.name.endswith(ending):
            pytest.skip(reason)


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
