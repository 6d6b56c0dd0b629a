"""Takes over `numba.cuda` while host code runs."""

import importlib
import sys
from typing import Any, NoReturn

from numba.core import config

from workbench.auditing.subjects.hosted.host import Host, Library
from workbench.core.common_checks import CRASH, HANG, RACE
from workbench.core.findings import Finding
from workbench.samplers.checks import ARGUMENT, BARRIER, OUT_OF_BOUNDS


class Numba(Library):
    """Numba's CUDA target, or NVIDIA's package `numba-cuda` in its place."""

    name = "Numba"
    watched = (OUT_OF_BOUNDS, BARRIER, RACE, CRASH, HANG, ARGUMENT)

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        if "numba.cuda.simulator_init" in sys.modules:
            simulated = importlib.import_module("numba.cuda.simulator.kernel").FakeCUDAKernel
            host.replace(simulated, "__call__", self._refuse_simulator)
            return
        # Programs often ask for the simulator when there is no GPU. It is far too slow to audit.
        config.reload_config()
        host.replace(config, "ENABLE_CUDASIM", 0)
        from workbench.auditing.subjects.hosted.numba.launcher import Launcher

        self._launcher = Launcher(self)

    def explain(self, finding: Finding) -> Finding:
        return self._launcher.seedings.explain(finding)

    def _refuse_simulator(self, *_: Any) -> NoReturn:
        self.host.refuse("a kernel that was defined with NUMBA_ENABLE_CUDASIM set")
