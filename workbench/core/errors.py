"""Errors whose message is meant for the user: shown as it is, without a traceback."""

import difflib
import errno
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class WorkbenchError(Exception):
    """A call or its input is unusable. The message names the cause."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Skips `__init__`, whose arguments in a subclass need not be those kept in `args`."""
        return Exception.__new__, (type(self), *self.args), vars(self)


class InputError(WorkbenchError, ValueError):
    """A wrong value, shape or file."""


class InputTypeError(InputError, TypeError):
    """A wrong type or dtype."""


class RowError(InputError):
    """A row of probabilities or logits that is no distribution."""


class SettingError(InputError):
    """A wrong setting. The page shows `problem` beside the control called `setting`."""

    def __init__(self, setting: str, problem: str) -> None:
        super().__init__(setting, problem)
        self.setting = setting
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.setting}: {self.problem}"


class WriteError(InputError):
    """A full disk, or a place that may not be written."""


class DeviceError(WorkbenchError, RuntimeError):
    """Kernels cannot be built or run on the device. The message says how to mend that."""


class TracingError(WorkbenchError, RuntimeError):
    """A kernel was called where torch records or transforms operations, and would miss it."""


class TrainingStoppedError(WorkbenchError):
    """`workbench.watch` ended training at an optimiser step that spoiled the weights."""

    def __init__(self, report: Any) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return str(self.report.findings[0])


@contextmanager
def writing(place: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteError(f"Cannot write to {place}: {error.strerror or error}.") from error


def is_out_of_room(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def shortage_behind(error: BaseException) -> WorkbenchError | None:
    """What to tell the user, if the machine's memory or disk ran out. That can happen anywhere."""
    if isinstance(error, OSError) and is_out_of_room(error):
        return WriteError(f"Cannot write to {error.filename or 'the output'}: {error.strerror}.")
    from_torch = re.search("can't allocate memory|out of memory|std::bad_alloc", str(error))
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and from_torch):
        return WorkbenchError("Memory ran out. Ask for a smaller size, or free some.")
    return None


def require_known_format(found: int, newest: int, what: object) -> None:
    if found > newest:
        raise InputError(
            f"{what} has format {found}, and this version reads up to {newest}. "
            "Upgrade the workbench."
        )


def briefly(why_not_gpu: str) -> str:
    return f"{why_not_gpu.split('. ')[0]}. For details, run: workbench doctor"


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists them all."""
    names = list(known)
    nearest = difflib.get_close_matches(name.lower(), names, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(names)}."
