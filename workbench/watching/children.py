"""Notices that a child process trains. It is not watched, so the run then cannot pass.

A child of `multiprocessing` or `os.fork` leaves a file at its first optimiser step.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from workbench.watching.patches import Patches

# A new interpreter may not find the workbench, and must start all the same.
_ON_ARRIVAL = """
try:
    from workbench.watching.children import report_training
    report_training(marker)
except Exception:
    pass
"""


class _Arrival:
    """Calls `report_training` in the process that unpickles it."""

    def __init__(self, marker: str) -> None:
        self._marker = marker

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_ON_ARRIVAL, {"marker": self._marker})


def listen_to_children(patches: Patches, marker: str) -> None:
    """For children that start a new interpreter. A forked one calls `report_training` itself."""

    def prepare(original: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) | {"workbench": _Arrival(marker)}

    patches.when_imported(
        "multiprocessing.spawn", lambda spawn: patches.wrap(spawn, "get_preparation_data", prepare)
    )


def report_training(marker: str) -> None:
    """Runs in the child, which has no report: a failure of these hooks is dropped."""
    patches = Patches(lambda part: suppress(Exception))
    listen_to_children(patches, marker)
    patches.when_imported("torch", partial(_on_torch, marker))


def _on_torch(marker: str, torch: ModuleType) -> None:
    waiting = [Path(marker)]

    def stepped(*step: Any) -> None:
        if not torch.compiler.is_dynamo_compiling() and waiting:
            with suppress(OSError, IndexError):
                waiting.pop().touch()

    sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(stepped)
