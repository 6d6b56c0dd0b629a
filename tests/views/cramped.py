"""`workbench`, with guests' quotas small enough for a test to reach."""

import os

from workbench.cli.main import main
from workbench.engine import quota

os.environ["WORKBENCH_SEATS"] = "3"
quota.TAB_DISK = 2 * quota.LEAST_RUN_BYTES
quota.SLICE_CPU_SECONDS = 2
main()
