"""Live checks for GPU reinforcement learning.

Names load on first use, so that the web server and `workbench --help` never import torch.

PYTEST_DONT_REWRITE: the package has a plugin for pytest, and is often imported before pytest is.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from workbench.auditing.api import audit
    from workbench.core.errors import DeviceError, TrainingStoppedError, WorkbenchError
    from workbench.core.findings import Finding, Report
    from workbench.envs.kernel.base import KernelEnv
    from workbench.envs.registry import make_env
    from workbench.formats.datasets.dataset import Dataset
    from workbench.formats.datasets.loading import load_dataset
    from workbench.inspecting.api import check_env, check_rollout, inspect
    from workbench.learn.checkpoint import load_policy
    from workbench.learn.offline.evaluation import evaluate_offline
    from workbench.learn.offline.recording import record_dataset
    from workbench.learn.sac.agent import SAC
    from workbench.samplers.categorical import Sampler
    from workbench.samplers.gaussian import GaussianSampler
    from workbench.watching.api import log, watch

__version__ = "0.1.0"
__all__ = [
    "SAC",
    "Dataset",
    "DeviceError",
    "Finding",
    "GaussianSampler",
    "KernelEnv",
    "Report",
    "Sampler",
    "TrainingStoppedError",
    "WorkbenchError",
    "audit",
    "check_env",
    "check_rollout",
    "evaluate_offline",
    "inspect",
    "load_dataset",
    "load_policy",
    "log",
    "make_env",
    "record_dataset",
    "watch",
]

_HOMES = {
    "Dataset": "workbench.formats.datasets.dataset",
    "DeviceError": "workbench.core.errors",
    "Finding": "workbench.core.findings",
    "GaussianSampler": "workbench.samplers.gaussian",
    "KernelEnv": "workbench.envs.kernel.base",
    "Report": "workbench.core.findings",
    "SAC": "workbench.learn.sac.agent",
    "Sampler": "workbench.samplers.categorical",
    "TrainingStoppedError": "workbench.core.errors",
    "WorkbenchError": "workbench.core.errors",
    "audit": "workbench.auditing.api",
    "check_env": "workbench.inspecting.api",
    "check_rollout": "workbench.inspecting.api",
    "evaluate_offline": "workbench.learn.offline.evaluation",
    "inspect": "workbench.inspecting.api",
    "load_dataset": "workbench.formats.datasets.loading",
    "load_policy": "workbench.learn.checkpoint",
    "log": "workbench.watching.api",
    "make_env": "workbench.envs.registry",
    "record_dataset": "workbench.learn.offline.recording",
    "watch": "workbench.watching.api",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'workbench' has no attribute {name!r}")
        globals()[name] = getattr(import_module(_HOMES[name]), name)
        return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
