"""`workbench`, with guests' quotas small enough for a test to reach.

On SIGUSR1 it ends the sessions of closed tabs, and counts its objects into `census.json`.
"""

import asyncio
import gc
import json
import os
import signal
from collections import Counter
from gc import collect
from pathlib import Path

import panel as pn

from workbench.cli.main import main
from workbench.core.files import replace_file
from workbench.engine import quota, unattended
from workbench.views import page


async def take_census():
    ((server, *_),) = pn.state._servers.values()
    for application in server._tornado._applications.values():
        await application._cleanup_sessions(0)
    await asyncio.sleep(0.3)  # Their timers run out, and the workers drop their jobs.
    collect()
    kinds = Counter(f"{type(o).__module__}.{type(o).__name__}" for o in gc.get_objects())
    replace_file(Path("census.json"), json.dumps(kinds).encode())


def on_signal(*_):
    asyncio.run_coroutine_threadsafe(take_census(), asyncio.get_running_loop())


if hasattr(signal, "SIGUSR1"):
    signal.signal(signal.SIGUSR1, on_signal)
os.environ["WORKBENCH_SEATS"] = "3"
quota.TAB_DISK = 2 * quota.LEAST_RUN_BYTES
quota.SLICE_CPU_SECONDS = 2
page._GONE_SECONDS = unattended.RETURN_SECONDS = 0.5
main()
