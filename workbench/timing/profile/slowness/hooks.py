"""Shows a thread's calls to `Calls` during a window, and keeps out of the compiler's way.

No one layer of torch sees everything:

- A function mode sees each call as the script wrote it. On a CPU only it sees `.cpu()`, `.numpy()`
  and `device=`, and it is spared the reads inside operators that only a CPU makes.
- A dispatch mode, which is off during those calls, sees the rest: `from_numpy`, `torch.Tensor(x)`,
  TorchScript, and what a compiled function runs between its graphs.
- Python's profiler hook sees clocks and `synchronize`, under whatever name the script has them.
"""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from threading import get_ident
from time import perf_counter
from types import FrameType, ModuleType
from typing import Any

import torch

from workbench.core.frames import FRAME_KINDS, FrameKind
from workbench.timing.profile.slowness.calls import Calls
from workbench.timing.profile.slowness.timers import CLOCKS
from workbench.watching.backends.torch import private
from workbench.watching.backends.torch.private import Feature
from workbench.watching.backends.torch.tensors import unobserved
from workbench.watching.patches import Patches, ask_torch_about_compiling

Guard = Callable[[str], AbstractContextManager[object]]

# These are called very often, and launch nothing.
_QUESTIONS = frozenset(["__get__", "dim", "size", "numel", "__len__", "__hash__"])
# Python's hook slows our own code too. But from 3.12 on, setting it rewrites all running code.
_PAUSING_IS_CHEAP = sys.version_info < (3, 12)
_TORCH_FUNCTIONS = frozenset(["synchronize", "replay"])
_BUILTINS = frozenset([*CLOCKS, "synchronize"])


class Hooks:
    """The three layers. Dynamo would compile again for a function mode, so in compiled code only
    the dispatch mode stays on, and only where this torch allows it.
    """

    def __init__(self, calls: Calls, patches: Patches, guard: Guard) -> None:
        for feature in (Feature.BASICS, Feature.TRACING, Feature.PROFILES):
            if lack := private.lacks(feature):
                raise RuntimeError(lack)
        self._calls, self._patches, self._guard = calls, patches, guard
        self._functions, self.operators = _Functions(self), _Operators(self)
        self._profiler = _profiler(self._see_event)
        self._has_torch_function: Any = torch.overrides.has_torch_function
        self._thread: int | None = None
        self.is_open = self._misses_clocks = self._misses_compiled = False
        self.is_busy = False
        """Whether a call is being looked at. Its mode is then off, and those beneath it pass."""
        self._border: FrameType | None = None
        """While compiled code runs: the frame of dynamo's in which the thread entered it."""
        self._dynamo: dict[str, Any] = {}
        self._switches: dict[str, Any] = {}
        self._wrappers: dict[str, Any] = {}
        ask_torch_about_compiling(torch.compiler.is_dynamo_compiling)
        patches.wrap(torch.inference_mode, "__exit__", _leave_inference_mode)
        patches.when_imported(private.DYNAMO, self._on_dynamo)

    def result(self) -> dict[str, Any]:
        return {"misses_clocks": self._misses_clocks, "misses_compiled": self._misses_compiled}

    def put_on(self) -> None:
        self._thread, self.is_open = get_ident(), True
        self._dynamo.update(self._wrappers)
        stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        self._border = [None, *(frame for frame in stack if frame.f_globals is self._dynamo)][-1]
        self._arrange()

    def take_off(self) -> None:
        self.is_open = False
        self._arrange()
        if self._border is None and not self.is_busy:  # Else `_cross` has more to put right.
            self._dynamo.update(self._switches)

    @contextmanager
    def unseen(self) -> Iterator[None]:
        with unobserved(), private.without_torch_function():
            yield

    def see(self, name: str, args: Any, kwargs: Any, result: Any, seconds: float) -> None:
        if pauses := _PAUSING_IS_CHEAP and sys.getprofile() is self._profiler:
            sys.setprofile(None)
        try:
            with private.without_torch_function():
                self._calls.see(name, args, kwargs, result, sys._getframe(2), seconds)
        except Exception:
            self.is_open = False
            with self._guard(f"looking at a call of {name}"):
                raise
        finally:
            if pauses:
                sys.setprofile(self._profiler)

    def _see_event(self, frame: FrameType, event: str, function: Any) -> None:
        if self.is_busy or not self.is_open:
            return
        with self._guard("following clocks"):
            kind = FRAME_KINDS[frame.f_code.co_filename]
            if event == "call":
                if kind is FrameKind.TORCH and frame.f_back:
                    self._see_device_call(frame.f_code.co_name, frame.f_back)
            elif function.__name__ not in CLOCKS:
                if event == "c_call":
                    self._see_device_call(function.__name__, frame)
            elif kind is FrameKind.USER:
                self._calls.timers.see_clock(frame, function, has_returned=event == "c_return")

    def _see_device_call(self, name: str, caller: FrameType) -> None:
        if name == "replay":
            self._calls.see_hidden_work()
        elif FRAME_KINDS[caller.f_code.co_filename] is not FrameKind.TORCH:
            self._calls.see_synchronize(caller)

    def _arrange(self) -> None:
        """Puts each layer on or off, as the place where the thread now is demands."""
        is_eager = self.is_open and self._border is None
        sees_operators = is_eager or (self.is_open and private.COMPILES_UNDER_MODES)
        self._misses_compiled |= self.is_open and not sees_operators
        if not self.is_busy:
            private.place_function_mode(self._functions, is_eager)
            private.place_mode(self.operators, sees_operators)
        if torch.overrides.has_torch_function in (self._has_torch_function, self._as_without):
            replacement: Any = self._as_without if is_eager else self._has_torch_function
            torch.overrides.has_torch_function = replacement
        if sys.getprofile() in (None, self._profiler):
            sys.setprofile(self._profiler if is_eager else None)
        else:
            self._misses_clocks = True

    def _as_without(self, values: Any) -> bool:
        """Attention layers ask this, and would leave their fused path, which rounds otherwise."""
        was_on = private.place_function_mode(self._functions, False)
        try:
            return bool(self._has_torch_function(values))
        finally:
            private.place_function_mode(self._functions, was_on)

    def _on_dynamo(self, module: ModuleType) -> None:
        if (parts := private.dynamo_parts()) is None:
            raise RuntimeError(private.lacks(Feature.COMPILER))
        self._dynamo = vars(parts.frames)
        self._switches = {name: self._dynamo[name] for name in parts.switches}
        self._wrappers = {name: self._wrapped(each) for name, each in self._switches.items()}
        met = [*self._wrappers.values(), _Operators.__torch_dispatch__]
        private.never_compile([each.__code__ for each in met], with_callees=False)
        if self.is_open:
            self._dynamo.update(self._wrappers)

    def _wrapped(self, original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Wraps a function by which dynamo turns itself on and off."""

        def switch(compiler: Any) -> Any:
            before = original(None)
            try:
                if get_ident() == self._thread:
                    self._cross(sys._getframe(1), compiler is not None)
            finally:
                original(compiler)
            return before

        return switch

    def _cross(self, frame: FrameType, compiles: bool) -> None:
        is_inside = self._border is not None
        if is_inside and (compiles or frame is not self._border):
            return
        with self._guard("following torch.compile"):
            if is_inside or compiles:
                self._border = frame if compiles else None
                self._arrange()
                if compiles and self.is_open:
                    self._calls.see_hidden_work()
            elif not self.is_busy:
                private.restore_mode_keys()  # A compiled function restores the keys of its start.
                if not self.is_open:
                    self.take_off()


def _leave_inference_mode(original: Callable[..., None], *args: Any) -> None:
    original(*args)
    private.restore_mode_keys()


def _profiler(see: Callable[[FrameType, str, Any], None]) -> Callable[[FrameType, str, Any], None]:
    """Sifts Python's events. It runs twice for every call of any function, so it does no more."""

    def sift(frame: FrameType, event: str, argument: Any) -> None:
        if event == "call":
            if frame.f_code.co_name in _TORCH_FUNCTIONS:
                see(frame, event, argument)
        elif event != "return" and getattr(argument, "__name__", "") in _BUILTINS:
            see(frame, event, argument)

    return sift


class _Functions(torch.overrides.TorchFunctionMode):
    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        hooks, kwargs = self._hooks, kwargs or {}
        if hooks.is_busy or not hooks.is_open:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        hooks.is_busy, is_lifted = True, private.lift_mode(hooks.operators)
        try:
            start = perf_counter()
            result = func(*args, **kwargs)
            if name not in _QUESTIONS or isinstance(result, torch.Tensor):
                hooks.see(name, args, kwargs, result, perf_counter() - start)
            return result
        finally:
            hooks.is_busy = False
            if is_lifted:
                private.push_mode(hooks.operators)


class _Operators(private.DispatchMode):
    def __init__(self, hooks: Hooks) -> None:
        super().__init__()
        self._hooks = hooks

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        hooks, kwargs = self._hooks, kwargs or {}
        was_busy, hooks.is_busy, compiler = hooks.is_busy, True, private.set_compiler(None)
        try:
            if was_busy or not hooks.is_open or types or private.is_compiling():
                return func(*args, **kwargs)
            start = perf_counter()
            result = func(*args, **kwargs)
            hooks.see(func.__name__, args, kwargs, result, perf_counter() - start)
            return result
        finally:
            hooks.is_busy = was_busy
            private.set_compiler(compiler)
