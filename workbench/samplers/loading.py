"""Loading the user's function, and finding their line in a traceback."""

import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from workbench.core.credentials import mask, remember_source
from workbench.core.errors import InputError, suggest
from workbench.core.files import user_path
from workbench.core.findings import Where
from workbench.core.frames import FRAME_KINDS, FrameKind

KERNEL_LIBRARIES = ("numba.cuda.", "triton.", "pycuda.", "cupy.", "cupyx.")
_KERNEL_PACKAGES = (*KERNEL_LIBRARIES, "workbench.auditing.subjects.hosted.")


def load_function(
    subject: str, accepts: Callable[[type], bool] = lambda _: False
) -> Callable[..., Any]:
    """Loads `file.py:function` or `module:function`. The name may be dotted, as `agent.act` is.

    A class is refused, unless the caller `accepts` it.
    """
    place, colon, name = subject.rpartition(":")
    if not colon:
        place, name = subject, ""
    is_file = place.endswith(".py") or "/" in place or Path(place).is_file()
    try:
        module = _run_file(user_path(place)) if is_file else _import(place)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"Loading {place} raised {describe_with_line(error)}.") from error
    return function_in(module, name, place, accepts)


def function_in(
    module: ModuleType, name: str, place: str, accepts: Callable[[type], bool] = lambda _: False
) -> Callable[..., Any]:
    """Returns the module's function of that name. `place` is what messages call the module."""
    found: Any = module
    for part in name.split("."):
        found = getattr(found, part, None)
    refuse_a_kernel(found, name)
    if not callable(found):
        own = [
            key
            for key, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", None) == module.__name__
        ]
        listed = f"It defines: {', '.join(own[:30])}." if own else "It defines none."
        problem = f"has no function {name!r}" if name else f"needs a function: {place}:NAME"
        raise InputError(f"{place} {problem}. {listed}")
    if inspect.isclass(found) and not accepts(found):
        raise InputError(
            f"{name} is a class. Make an instance in {place}, and name that or its method."
        )
    function: Callable[..., Any] = found
    return function


def refuse_a_kernel(found: object, name: str) -> None:
    """Raises if this is a kernel, real or emulated, where the host code's function is needed."""
    if f"{type(found).__module__}.".startswith(_KERNEL_PACKAGES):
        raise InputError(
            f"{name} is a kernel, and only your host code knows its grid and arguments. Name the "
            "Python function that launches it, which takes probs and returns the actions."
        )


def _run_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"audited_{path.stem}", path.resolve())
    if not path.is_file():
        names = sorted(file.name for file in path.parent.glob("*.py"))[:30]
        there = f"Its folder has: {', '.join(names)}." if names else "Its folder has no .py file."
        raise InputError(f"There is no file {path}. {there}")
    if spec is None:
        raise InputError(f"{path} is not a Python file.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))
    sys.argv = [str(path)]
    # From the source, not a cached .pyc: the file may have been edited within this second.
    source = path.read_bytes()
    remember_source(source.decode(errors="replace"))
    exec(compile(source, str(path.resolve()), "exec"), vars(module))
    return module


def _import(name: str) -> ModuleType:
    sys.path.insert(0, str(Path.cwd()))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        here = [file.stem for file in sorted(Path.cwd().glob("*.py"))[:30]]
        raise InputError(
            f"There is no module {name!r}. {suggest(name, here) if here else ''}"
        ) from error


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(mask(str(error)).split())[:300]}".removesuffix(": ")


def describe_with_line(error: BaseException) -> str:
    where = users_line(error)
    if isinstance(error, SyntaxError) and where.file:  # Its own text has the place too.
        error = type(error)(error.msg)
    return describe(error) + (f" at {where.file}, line {where.line}" if where.file else "")


def users_line(error: BaseException) -> Where:
    if isinstance(error, SyntaxError) and error.filename:
        return Where(error.filename, error.lineno)
    frames = traceback.extract_tb(error.__traceback__)
    return innermost_own_line((frame.filename, frame.lineno) for frame in reversed(frames))


def calling_line() -> Where:
    """Returns the user's line that has led to this call."""
    frames = traceback.walk_stack(sys._getframe())
    return innermost_own_line((frame.f_code.co_filename, line) for frame, line in frames)


def innermost_own_line(frames: Iterable[tuple[str, int | None]]) -> Where:
    """Returns the first of the user's own lines among `frames`, which start with the innermost."""
    return next(
        (Where(*frame) for frame in frames if FRAME_KINDS[frame[0]] is FrameKind.USER), Where()
    )


def definition_of(function: Callable[..., Any]) -> Where:
    for candidate in (
        inspect.unwrap(function),
        getattr(function, "func", None),
        type(function).__call__,
    ):
        if code := getattr(candidate, "__code__", None):
            return innermost_own_line([(code.co_filename, code.co_firstlineno)])
    return Where()
