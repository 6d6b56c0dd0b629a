"""Loads Numba code that is in no file: the editor's text, or a built-in sampler's."""

import importlib.util
import linecache
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from workbench.core.credentials import remember_source
from workbench.core.errors import InputError, SettingError
from workbench.cuda.source.compiler import error_at
from workbench.formats.text import with_newlines
from workbench.samplers.catalogue import built_in_source
from workbench.samplers.loading import describe, function_in, users_line
from workbench.samplers.settings import DrawSettings


def load_numba_text(settings: DrawSettings) -> Callable[..., Any]:
    """Runs the text, and returns its function that launches the kernel."""
    try:
        if not importlib.util.find_spec("numba"):
            raise InputError("Numba is not installed. Run `pip install numba` on the server.")
        if not settings.source:
            # Other tabs' jobs share this worker, so its global generators are not seeded.
            text = built_in_source(settings.sampler)
            text = text.replace("torch.initial_seed()", str(settings.seed))
            return function_in(_run(text, f"{settings.sampler}.py"), "sample", settings.sampler)
        sys.audit("workbench.text")  # The engine will not use this worker again.
        remember_source(settings.source)
        module = _run(with_newlines(settings.source), settings.editor_file)
        return function_in(module, settings.function.strip(), settings.editor_file)
    except InputError as error:
        raise SettingError("source" if settings.source else "sampler", str(error)) from error


def _run(text: str, file: str) -> ModuleType:
    # Numba and tracebacks read the source from here. Without a time, it is never found stale.
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    name = f"audited_{file.removesuffix('.py')}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = file
    try:
        exec(compile(text, file, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        where = users_line(error)
        what = error.msg if isinstance(error, SyntaxError) else describe(error)
        problem = error_at(where.file or file, where.line or 1, what)
        raise InputError(f"It does not load.\n{problem}") from error
    return module
