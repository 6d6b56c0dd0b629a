import contextlib
import gc
import warnings

import numpy as np
import pytest
import torch

import workbench


@pytest.fixture(autouse=True)
def strict_watcher(monkeypatch):
    """A fault in the watcher fails the test, instead of becoming a warning."""
    monkeypatch.setenv("WORKBENCH_WATCH_RAISE", "1")


@pytest.fixture(autouse=True)
def validation(monkeypatch):
    """As in a new script. Importing TorchRL, or compiling, turns it off for the whole process."""
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)


@pytest.fixture(autouse=True, scope="module")
def few_objects():
    """Each watch searches all objects for networks. Those made before are no script's."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def watched():
    """Runs a function under watch, and gives the report however that ends."""

    def run(function, *arguments, **options):
        torch.manual_seed(0)
        np.random.seed(0)
        # Warnings are shown as in a plain script, but kept out of the test's summary.
        shown = warnings.catch_warnings(record=True)
        with shown, contextlib.suppress(workbench.TrainingStoppedError):
            warnings.simplefilter("default")
            try:
                with workbench.watch(**options) as report:
                    function(*arguments)
            except (RuntimeError, ValueError, AssertionError, IndexError) as error:
                if str(error)[:40].split("\n")[0] not in str(report.to_dict()["findings"]):
                    raise
        return report

    return run
