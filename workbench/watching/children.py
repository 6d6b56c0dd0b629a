"""Notices that a child process trains. It is not watched, so the run then cannot pass.

A child of `multiprocessing` or `os.fork`, or this same Python started through `subprocess`, leaves
a file at its first optimiser step.
"""

import os
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import Any

from workbench.watching.patches import Patches

_MARKER = "trained"
# A new interpreter may not find the workbench, and must start all the same.
_ON_ARRIVAL = """
try:
    from workbench.watching.children import report_training
    report_training({folder!r})
except Exception:
    pass
"""
# Python runs this as `sitecustomize`. It removes its own traces, then runs the one that it hid.
_AT_START = """
import os, sys
sys.path.remove({folder!r})
_, separator, os.environ["PYTHONPATH"] = os.environ["PYTHONPATH"].partition(os.pathsep)
if not separator:
    del os.environ["PYTHONPATH"]
{arrival}
del sys.modules["sitecustomize"]
import sitecustomize
"""
_WITHOUT_SITECUSTOMIZE = set("IES")


class Children:
    """Gives each child process a hook that leaves a file at its first optimiser step."""

    def __init__(self, patches: Patches, folder: Path) -> None:
        """They leave their mark in `folder`, which is made when the first one needs it."""
        self._patches, self.folder = patches, str(folder.absolute())
        self._arrival = _ON_ARRIVAL.format(folder=self.folder)
        patches.when_imported("multiprocessing.spawn", self._on_spawn)
        patches.when_imported("subprocess", self._on_subprocess)

    @property
    def trained(self) -> bool:
        return Path(self.folder, _MARKER).exists()

    def close(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _on_spawn(self, spawn: ModuleType) -> None:
        def prepare(original: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> Any:
            return original(*args, **kwargs) | {"workbench": _RunsWhenUnpickled(self._arrival)}

        self._patches.wrap(spawn, "get_preparation_data", prepare)

    def _on_subprocess(self, module: ModuleType) -> None:
        self._patches.wrap(module.Popen, "__init__", self._start)

    def _start(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        with suppress(Exception):  # Popen itself will say what is wrong with its arguments.
            command = args[1] if len(args) == 2 else kwargs["args"]
            if not (kwargs.get("shell") or kwargs.get("executable")) and _is_python(command):
                kwargs["env"] = self._with_hook(kwargs.get("env"))
        original(*args, **kwargs)

    def _with_hook(self, given: Any) -> Any:
        if os.pathsep in self.folder:
            return given
        hook = Path(self.folder, "sitecustomize.py")
        if not hook.exists():
            hook.parent.mkdir(exist_ok=True)
            hook.write_text(_AT_START.format(folder=self.folder, arrival=self._arrival), "utf-8")
        variables = dict(os.environ if given is None else given)
        earlier = [variables["PYTHONPATH"]] if variables.get("PYTHONPATH") else []
        return variables | {"PYTHONPATH": os.pathsep.join([self.folder, *earlier])}


class _RunsWhenUnpickled:
    def __init__(self, source: str) -> None:
        self._source = source

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (self._source, {})


def _is_python(command: Any) -> bool:
    """Whether it starts this interpreter, in a way that reads PYTHONPATH and `sitecustomize`."""
    if not isinstance(command, list | tuple):
        return False
    program, *words = map(os.fsdecode, command)
    flags = "".join(takewhile(lambda word: word.startswith("-"), words))
    same = Path(shutil.which(program) or program).samefile(sys.executable)
    return same and not _WITHOUT_SITECUSTOMIZE & set(flags)


def report_training(folder: str) -> None:
    """Runs in the child, which has no report: a failure of these hooks is dropped."""
    patches = Patches(lambda part: suppress(Exception))
    Children(patches, Path(folder))
    patches.when_imported("torch", partial(_on_torch, Path(folder)))


def _on_torch(folder: Path, torch: ModuleType) -> None:
    waiting = [folder / _MARKER]

    def stepped(*step: Any) -> None:
        if not torch.compiler.is_dynamo_compiling() and waiting:
            with suppress(OSError, IndexError):
                marker = waiting.pop()
                folder.mkdir(exist_ok=True)
                marker.touch()

    sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(stepped)
