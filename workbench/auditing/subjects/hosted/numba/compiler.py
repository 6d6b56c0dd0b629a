"""Compiles a kernel for the CPU, through Numba's own pipeline with two steps of ours."""

import os
import re
import warnings
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import sigutils
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.errors import NumbaError, NumbaWarning, TypingError
from numba.core.typed_passes import NativeLowering
from numba.core.untyped_passes import RewriteDynamicRaises
from numba.cuda.descriptor import cuda_target

from workbench.auditing.subjects.base import MisbehavedError
from workbench.auditing.subjects.hosted.host import not_emulated
from workbench.auditing.subjects.hosted.numba.builder import refuse
from workbench.auditing.subjects.hosted.numba.lowering import CheckedLower, entry_name
from workbench.auditing.subjects.hosted.numba.stand_ins import substitute
from workbench.auditing.subjects.hosted.numba.state import Program
from workbench.core.common_checks import CRASH
from workbench.core.findings import Where
from workbench.samplers.loading import describe

_DECLARED: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
_NUMBA = f"{Path(numba.__file__).parent}{os.sep}"
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


def declare(function: Any, signatures: list[Any]) -> None:
    """Notes the explicit signatures of a kernel or device function, which are compiled later."""
    _DECLARED[function] = [sigutils.normalize_signature(each) for each in signatures]


def declared(function: Any) -> list[Any]:
    """Returns the types of the arguments and of the result, for each explicit signature."""
    return _DECLARED.get(function, [])


def definition(kernel: Any) -> Where:
    code = kernel.py_func.__code__
    return Where(code.co_filename, code.co_firstlineno)


class Compilation:
    """One kernel with its device functions, for one set of types. It keeps their code alive."""

    def __init__(self, kernel: Any, kinds: tuple[Any, ...]) -> None:
        self.program = Program()
        self.error: MisbehavedError | None = None
        self.active: list[Callable[..., Any]] = []
        """The functions that are being compiled, the innermost last."""
        self.failures: list[NumbaError] = []
        self.plain_functions: list[tuple[str, Any, Where]] = []
        self._device_functions: dict[Any, Any] = {}
        self._inlined: list[tuple[str, Where]] = []
        self._debug = kernel.targetoptions.get("debug")
        self._kernel = self._for_cpu(kernel.py_func)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", NumbaWarning)
                self._kernel.compile(kinds)
        except Exception as error:
            self.error = self._blame(kernel, error)
            return
        (result,) = self._kernel.overloads.values()
        self.program.entry = result.library.get_pointer_to_function(entry_name(result.fndesc))
        if result.signature.return_type != numba.types.none:
            problem = TypingError("A kernel must not return a value.")
            self.error = self._blame(kernel, problem)

    def device_function(self, function: Any, where: Where) -> Any:
        name = function.py_func.__name__
        if function.py_func in self.active:
            refuse(self.program, f"the recursion of {name}", where)
        if function not in self._device_functions:
            self._device_functions[function] = made = self._for_cpu(function.py_func)
            for kinds, result in declared(function):
                made.compile(result(*kinds) if result else kinds)
                made.disable_compile(len(made.signatures) == len(declared(function)))
            if function.targetoptions.get("inline") == "always":
                self._inlined.append((f"the inlining of {name}", where))
        return self._device_functions[function]

    def _for_cpu(self, function: Callable[..., Any]) -> Any:
        """As on a GPU, only `debug` makes a division raise."""
        return numba.njit(
            function,
            pipeline_class=type("Pipeline", (_Pipeline,), {"compilation": self}),
            error_model="python" if self._debug else "numpy",
            no_cpython_wrapper=True,
            no_cfunc_wrapper=True,
        )

    def _blame(self, kernel: Any, error: Exception) -> MisbehavedError:
        """Numba types more for the CPU than for a GPU, so what it cannot type is the user's."""
        name = kernel.py_func.__name__
        cause = next((each for each in self.failures if _gist(each) in _text(error)), error)
        where = _place(cause) or definition(kernel)
        extensions = [(n, at) for n, value, at in self.plain_functions if _is_extension(value)]
        if excuses := [*filter(None, [self.program.refusal]), *extensions, *self._inlined]:
            return not_emulated(*excuses[0])
        if not isinstance(error, TypingError):
            return not_emulated(f"this part of {name} ({describe(cause)})", where)
        message = f"Numba cannot compile {name}, for a GPU either. {_gist(cause)}"
        fix = "Use only what Numba supports in a CUDA kernel."
        evidence = {"kernel": name, "exception": type(error).__name__}
        return MisbehavedError(CRASH.error(message, fix, where, evidence))


@register_pass(mutates_CFG=False, analysis_only=False)
class _Substitution(FunctionPass):  # type: ignore[misc]
    _name = "workbench_substitution"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        owner = state.pipeline.compilation
        owner.plain_functions += substitute(state.func_ir, owner.program, owner.device_function)
        return True


@register_pass(mutates_CFG=True, analysis_only=False)
class _Lowering(NativeLowering):  # type: ignore[misc]
    _name = "workbench_lowering"
    lowering_class = CheckedLower


class _Pipeline(CompilerBase):  # type: ignore[misc]
    compilation: Compilation

    def define_pipelines(self) -> list[Any]:
        steps = DefaultPassBuilder.define_nopython_pipeline(self.state)
        steps.passes = [(_Lowering if s is NativeLowering else s, n) for s, n in steps.passes]
        steps.add_pass_after(_Substitution, RewriteDynamicRaises)
        steps.finalize()
        return [steps]

    def compile_extra(self, func: Callable[..., Any]) -> Any:
        owner = self.compilation
        self.state.metadata.update(program=owner.program, is_kernel=not owner.active)
        owner.active.append(func)
        try:
            return super().compile_extra(func)
        except NumbaError as error:
            owner.failures.append(error)
            raise
        finally:
            owner.active.pop()


def _is_extension(function: Callable[..., Any]) -> bool:
    """Whether the user has taught Numba's CUDA target this function, as with `overload`."""
    if function.__module__.partition(".")[0] in ("numpy", "numba"):
        return False
    try:
        cuda_target.typing_context.refresh()
        cuda_target.typing_context.resolve_value_type(function)
    except (ValueError, NumbaError):
        return False
    return True


def _text(error: Exception) -> str:
    return " ".join(_COLOURS.sub("", str(error)).split())


def _gist(error: Exception) -> str:
    """Returns what went wrong, without the account of where and of each candidate."""
    text = re.sub(r"Failed in \w+ mode pipeline \(step: .*?\) ", "", _text(error))
    reason = re.search(r"raised a specific error: \w+: (.*?) raised from", text)
    return (reason[1] if reason else re.split(r' (?:During:|File "|There are \d)', text)[0])[:300]


def _place(error: Exception) -> Where | None:
    """Returns the innermost line that the error names outside Numba."""
    loc = getattr(error, "loc", None)
    places = [(loc.filename, loc.line)] if loc and loc.line else []
    places += re.findall(r"(?m)^During: .* at (.+) \((\d+)\)$", _COLOURS.sub("", str(error)))
    own = (Where(file, int(line)) for file, line in places if not file.startswith(_NUMBA))
    return next(own, None)
