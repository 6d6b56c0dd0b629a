"""The environments that `make floors` builds."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def python_of(environment):
    if not (python := environment / "bin/python").exists():
        pytest.skip(f"no {environment.relative_to(ROOT)}; `make floors` builds it with micromamba")
    return python


def variables():
    """Those of a user's shell. Compiled modules are kept, since the libraries come without."""
    dropped = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "CI")
    kept = {name: value for name, value in os.environ.items() if name not in dropped}
    return kept | {"OMP_NUM_THREADS": "1", "WORKBENCH_WATCH_RAISE": "1"}
