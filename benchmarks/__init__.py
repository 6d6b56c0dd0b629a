"""The benchmarks. Their runs are kept off the user's own list of runs folders."""

import os
import tempfile

if "WORKBENCH_STATE" not in os.environ:
    _STATE = tempfile.TemporaryDirectory(prefix="workbench-state-")
    os.environ["WORKBENCH_STATE"] = _STATE.name
