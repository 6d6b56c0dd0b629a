"""Keeps kernels out of torch's graphs and transforms, none of which can see a launch.

A graph would hold only the allocation of a kernel's results, and replay it as uninitialised memory.
torch.compile can leave a call out of its graph, so there it works. Everything else is refused.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd.graph import increment_version

from workbench.core.errors import TracingError

_Method = TypeVar("_Method", bound=Callable[..., Any])
_Key = torch._C._TorchDispatchModeKey


def eager(method: _Method) -> _Method:
    """Decorates a method that launches kernels."""
    name = f"workbench's {method.__qualname__}"

    def run(*args: Any, **kwargs: Any) -> Any:
        # Spelt in full: the compiler skips a frame that has no tensor and never names `torch`.
        if torch.compiler.is_dynamo_compiling():
            from workbench.cuda.uncompiled import call

            return call(method, *args, **kwargs)
        if (
            _len_torch_dispatch_stack()
            or _is_torch_function_mode_enabled()
            or _is_tracing()
            or _are_functorch_transforms_active()
        ):
            require_eager(name)
        return method(*args, **kwargs)

    # The compiler limits how often it compiles one code object, so each method gets its own.
    run.__code__ = run.__code__.replace(co_name=f"eager_{method.__name__}")
    return cast(_Method, functools.wraps(method)(run))


def _mark_each(tensors: Sequence[torch.Tensor]) -> None:
    for tensor in tensors:
        if not tensor.is_inference():
            increment_version(tensor)


mark_overwritten = increment_version if torch.__version__ >= "2.6" else _mark_each
"""Tells autograd that a kernel has overwritten these tensors."""


def without_compiling() -> contextlib.AbstractContextManager[Any]:
    """Inside it, what torch.compile has wrapped runs as it was written. That needs torch 2.6."""
    if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
        stance: contextlib.AbstractContextManager[Any] = torch.compiler.set_stance("force_eager")
        return stance
    return contextlib.nullcontext()


def require_eager(what: str) -> None:
    """Raises under a tracer. A mode that only observes, as `watch`'s does, is allowed."""
    if not torch.compiler.is_dynamo_compiling() and (tracer := _tracer()):
        raise TracingError(
            f"{what} cannot be used under {tracer}: torch cannot see into its kernels. "
            "Call it outside, or use torch.compile without fullgraph=True."
        )


def _tracer() -> str | None:
    if _is_tracing():
        return "torch.jit.trace"
    if _are_functorch_transforms_active():
        return "vmap or another torch.func transform"
    active = torch._C._get_dispatch_mode
    if active(_Key.PROXY) or torch._ops._get_dispatch_mode_pre_dispatch(_Key.PROXY):
        return "make_fx or torch.export"
    if active(_Key.FAKE):
        return "FakeTensorMode"
    return "functionalisation" if active(_Key.FUNCTIONAL) else None
