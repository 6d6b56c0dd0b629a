"""Every use of a private part of Triton: its launches, its autotuner and its front end."""

import copy
import functools
import gc
import inspect
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
import triton.language as tl
from triton._C.libtriton import ir, passes
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure
from triton.runtime import Autotuner, JITFunction, interpreter

from workbench.auditing.subjects.hosted.device import CAPABILITY
from workbench.auditing.subjects.hosted.triton.ir import Module, UnsupportedError, read_module
from workbench.core.findings import Where
from workbench.cuda.machine import Triple
from workbench.cuda.source.compiler import EMULATED_ARCHITECTURE

Launcher = Callable[[Module, Triple, list[tuple[str, Any]]], None]
"""Runs a kernel on a grid, with the named arguments that are no constants."""

_OLDEST = (3, 3)
_TARGET = GPUTarget("cuda", EMULATED_ARCHITECTURE, 32)
_PROPERTIES = {
    "max_shared_mem": 101_376,
    "max_num_regs": 65_536,
    "multiprocessor_count": 16,
    "warpSize": 32,
}
_MOST_KEPT = 256  # Host code may define a new kernel in every call.


class RefusedError(Exception):
    """Triton's compiler refuses the kernel with these arguments."""

    def __init__(self, kernel: str, why: str, where: Where, asserted: bool) -> None:
        super().__init__(why)
        self.kernel, self.where, self.asserted = kernel, where, asserted


class Runtime:
    """Triton's runtime, with `launch` in place of a card.

    Each kernel and autotuner is run through a copy, so the user's own keep nothing of ours.
    `guarded` surrounds each launch, and gets its RefusedError or UnsupportedError.
    """

    def __init__(self, launch: Launcher, guarded: Callable[[], Any]) -> None:
        self._launch, self._guarded = launch, guarded
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._modules: dict[str, Module] = {}
        self.is_tuning = False

    def replacements(self) -> Iterator[tuple[Any, str, Any]]:
        """Yields what to replace in Triton, as the owner, the name and the new value."""
        run_kernel, run_tuner = JITFunction.run, Autotuner.run

        def launch(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            with self._guarded():
                if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST:
                    raise UnsupportedError("a Triton older than {}.{}".format(*_OLDEST))
                return run_kernel(self._copy_of(kernel, self._copy_kernel), *args, **kwargs)

        def tune(tuner: Any, *args: Any, **kwargs: Any) -> Any:
            ours = self._copy_of(tuner, self._copy_tuner)
            result = run_tuner(ours, *args, **kwargs)
            tuner.best_config = ours.best_config
            return result

        yield JITFunction, "run", launch
        # In Triton 3.3 each of these has a `run` of its own, which only a property overrides.
        overriding = property(
            lambda kernel: functools.partial(launch, kernel),
            lambda kernel, own: vars(kernel).update(run=own),
        )
        yield interpreter.InterpretedFunction, "run", overriding
        yield interpreter.InterpretedFunction, "__getitem__", JITFunction.__getitem__
        yield Autotuner, "run", tune
        drivers = triton.runtime.driver
        yield drivers, "_active" if "_active" in vars(drivers) else "active", _Driver(self._guarded)

    def _copy_of(self, original: Any, make: Callable[[Any], Any]) -> Any:
        if id(original) not in self._copies:
            if len(self._copies) > _MOST_KEPT:
                self._copies.clear()
            self._copies[id(original)] = original, make(original)
        return self._copies[id(original)][1]

    def _copy_kernel(self, kernel: Any) -> Any:
        ours = copy.copy(kernel if isinstance(kernel, JITFunction) else _compilable(kernel))

        def bind() -> Any:
            caches = ours.create_binder()
            ours.compile = self._compile
            return caches

        ours.device_caches = defaultdict(bind)
        return ours

    def _copy_tuner(self, tuner: Any) -> Any:
        ours = copy.copy(tuner)
        ours.cache, ours.cache_results, ours.do_bench = {}, False, self._try_configuration
        return ours

    def _try_configuration(self, call: Callable[[], None], **_: Any) -> list[float]:
        """Runs it once, as a card would many times. All tie, so the first that compiles wins."""
        self.is_tuning = True
        try:
            call()
        finally:
            self.is_tuning = False
        return [1.0] * 3

    def _compile(self, source: Any, options: dict[str, Any], **_: Any) -> "_Compiled":
        # A card's build leaves assertions out. Those that `debug` adds for overflows stay so.
        checks = {} if options.get("debug") else {"debug": True, "sanitize_overflow": False}
        with _without_the_interpreter():
            # What is known of alignment, for which Triton compiles anew, changes no result.
            key = repr((source.fn.cache_key, source.signature, source.constants, options))
            if key not in self._modules:
                try:
                    self._modules[key] = _read(_front_end(source, options | checks))
                except CompilationError as error:
                    if self.is_tuning and isinstance(error, CompileTimeAssertionFailure):
                        raise  # The autotuner passes over such a configuration.
                    raise _refusal(source.fn, error) from error
        module = self._modules[key]
        if options["num_warps"] > 32:
            why = f"{options['num_warps']} warps are more than the 32 that a block can have"
            if self.is_tuning:
                raise triton.OutOfResources(32 * options["num_warps"], 1024, "threads")
            raise RefusedError(module.kernel.name, why, module.kernel.where, asserted=False)
        return _Compiled(module, source.signature, self._launch, self._guarded)


class _Compiled:
    """Stands for a kernel that was built for a card, as `warmup` and a launch return it."""

    function = packed_metadata = None
    n_regs, n_spills, metadata = 32, 0, SimpleNamespace(shared=1)

    def __init__(
        self, module: Module, types: dict[str, Any], launch: Launcher, guarded: Callable[[], Any]
    ) -> None:
        self._module, self._types, self._launch, self._guarded = module, types, launch, guarded

    def launch_metadata(self, *_: Any) -> None:
        pass

    _init_handles = launch_metadata

    def run(self, *arguments: Any) -> None:
        """Takes the grid, then a stream, the code, metadata and hooks, then the kernel's own."""
        self[arguments[:3]](*arguments[9:])

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        def run(*values: Any, **_: Any) -> None:
            given = zip(self._types.items(), values, strict=False)
            named = [part for (name, kind), value in given for part in _parts(name, kind, value)]
            x, y, z, *_rest = *grid, 1, 1
            with self._guarded():
                self._launch(self._module, (x, y, z), named)

        return run


class _Driver:
    """Answers what Triton and host code ask about the card."""

    utils = SimpleNamespace(get_device_properties=lambda _: dict(_PROPERTIES))

    def __init__(self, guarded: Callable[[], Any]) -> None:
        self._guarded = guarded

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        with self._guarded():
            raise UnsupportedError(f"the {name} of Triton's driver")

    def get_current_target(self) -> Any:
        return _TARGET

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cuda", 0)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, _: Any = None) -> int:
        return 0

    def get_device_capability(self, _: Any = None) -> tuple[int, int]:
        return CAPABILITY

    def get_benchmarker(self) -> Any:
        """An autotuner may keep this for good, so it is the one that a card would give."""
        return triton.testing.do_bench


def _parts(name: str, kind: Any, value: Any) -> Iterator[tuple[str, Any]]:
    """Yields the parameters of the IR that an argument becomes."""
    if isinstance(kind, tuple):
        for number, (inner, part) in enumerate(zip(kind, value, strict=True)):
            yield from _parts(f"{name}[{number}]", inner, part)
    elif "desc" in kind.lower():
        raise UnsupportedError("a tensor descriptor that host code makes")
    elif kind != "constexpr":
        yield name, value.base if isinstance(value, triton.TensorWrapper) else value


def _front_end(source: Any, settings: dict[str, Any]) -> str:
    """Returns the kernel's TTIR, with nothing inlined, so that calls of `tl.rand` still show."""
    backend, context = make_backend(_TARGET), ir.context()
    options = backend.parse_options(settings)
    ir.load_dialects(context)
    backend.load_dialects(context)
    arguments = [options, backend.get_codegen_implementation(options), backend.get_module_map()]
    if "target" in inspect.signature(source.make_ir).parameters:
        arguments.insert(0, _TARGET)
    module = source.make_ir(*arguments, context)
    lower = getattr(passes.ttir, "add_rewrite_tensor_descriptor_to_pointer", None)
    if lower and "tt.make_tensor_descriptor" in module.str():
        manager = ir.pass_manager(context)
        lower(manager)
        manager.run(module, *["descriptors"] * ("str" in manager.run.__doc__))
    return str(module.str())


def _read(text: str) -> Module:
    try:
        return read_module(text)
    except (LookupError, ValueError) as error:
        raise UnsupportedError(f"this kernel's IR in Triton {triton.__version__}") from error


def _refusal(kernel: Any, error: Any) -> RefusedError:
    """Takes the line from the kernel's own error, and the reason from the innermost."""
    lines, first = inspect.getsourcelines(kernel.fn)
    start = first + next(n for n, line in enumerate(lines) if line.lstrip().startswith("def "))
    where = Where(kernel.fn.__code__.co_filename, start + getattr(error.node, "lineno", 1) - 1)
    while error.__cause__:
        error = error.__cause__
    why = str(getattr(error, "error_message", error) or "")
    return RefusedError(kernel.__name__, why, where, isinstance(error, CompileTimeAssertionFailure))


@functools.cache
def _compilable(kernel: Any) -> Any:
    return JITFunction(kernel.fn, **kernel.rewriter.kwargs)


@contextmanager
def _without_the_interpreter() -> Iterator[None]:
    """Lets the compiler call functions that were decorated under TRITON_INTERPRET=1."""
    kind = interpreter.InterpretedFunction
    if not tl.core.is_builtin(tl.core.full):
        raise UnsupportedError("Triton in a process where its interpreter has left it patched")
    with ExitStack() as undo:
        undo.enter_context(mock.patch.dict(os.environ, TRITON_INTERPRET="0"))
        functions = [found for found in gc.get_referrers(kind) if type(found) is kind]
        for names in gc.get_referrers(*functions) if functions else ():
            for name, value in list(names.items()) if type(names) is dict else ():
                if type(value) is kind:
                    undo.callback(names.__setitem__, name, value)
                    names[name] = _compilable(value)
                    if names is vars(tl.standard) and hasattr(tl.tensor, name):  # as in x.sum()
                        undo.enter_context(mock.patch.object(tl.tensor, name, names[name]))
        yield
