"""A call that torch.compile leaves out of its graph.

It has a module of its own because the decorator imports the compiler, which takes over a second.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch

_WHY = (
    "The workbench's samplers, environments and agents run kernels that no graph can hold. "
    "Call them outside, or use torch.compile without fullgraph=True."
)
_TAKES_REASON = "reason" in inspect.signature(torch.compiler.disable).parameters


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


call: Callable[..., Any] = torch.compiler.disable(
    _call, **({"reason": _WHY} if _TAKES_REASON else {})
)
