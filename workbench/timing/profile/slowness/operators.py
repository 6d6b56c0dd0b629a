"""What torch's functions do on a GPU, by their names: which wait for it, and which launch nothing.

A name is that of a function or method, or of an operator without its overload.
"""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch

from workbench.timing.profile.slowness import advice

VALUE_READS = {
    "item": ".item()",
    "_local_scalar_dense": "a tensor used as a number or a condition",
    "tolist": ".tolist()",
    "numpy": ".numpy()",
    "__array__": "a tensor given to NumPy",
    "__float__": "float()",
    "__int__": "int()",
    "__complex__": "complex()",
    "__index__": advice.INTEGER,
}
"""They bring numbers to the host, which may be an environment's actions."""
OTHER_READS = {
    "__bool__": advice.CONDITION,
    "is_nonzero": advice.CONDITION,
    "__contains__": "`in` on a tensor",
    "__repr__": "printing a tensor",
    "__format__": "formatting a tensor",
    "equal": "torch.equal",
    "allclose": "torch.allclose",
}
SIZED_BY_VALUES = {
    "nonzero": "nonzero",
    "argwhere": "argwhere",
    "masked_select": "masked_select",
    "unique": "unique",
    "_unique2": "unique",
    "unique_consecutive": "unique_consecutive",
    "bincount": "bincount",
}
"""The host must wait to learn their result's size."""
CHECKED = {f"linalg_{name}" for name in ("inv", "cholesky", "solve", "eigh", "svd", "pinv")}
CHECKED |= {"inverse", "cholesky", "svd"}
"""They wait to learn whether they have failed."""
MOVES = frozenset(["to", "cpu", "cuda", "type_as", "tensor", "as_tensor", "asarray", "new_tensor"])
FACTORIES = frozenset(["zeros", "ones", "empty", "full", "rand", "randn", "eye", "linspace"])
INDEX_FACTORIES = frozenset(["arange", "randint", "randperm"])
_WITHOUT_LAUNCH = (
    "__get__",
    "__set__",
    "__iter__",
    "requires_grad_",
    "detach_",
    "unsqueeze_",
    "squeeze_",
)

_NUMBERS = (int, float, bool)

Test = Callable[[tuple[Any, ...], dict[str, Any]], bool]


def _argument(args: tuple[Any, ...], kwargs: dict[str, Any], at: int, name: str) -> Any:
    return args[at] if len(args) > at else kwargs.get(name)


SOMETIMES: dict[str, tuple[str, Test]] = {
    "where": ("torch.where with one argument", lambda args, kwargs: len(args) + len(kwargs) == 1),
    "one_hot": (
        "one_hot without num_classes",
        lambda args, kwargs: _argument(args, kwargs, 1, "num_classes") in (None, -1),
    ),
    "repeat_interleave": (
        "repeat_interleave without output_size",
        lambda args, kwargs: (
            isinstance(_argument(args, kwargs, 1, "repeats"), torch.Tensor | None)
            and kwargs.get("output_size") is None
        ),
    ),
    "normal": (
        "torch.normal, which checks its std",
        lambda args, kwargs: isinstance(_argument(args, kwargs, 1, "std"), torch.Tensor),
    ),
    "multinomial": (
        "multinomial, which checks its input",
        lambda args, kwargs: torch.__version__ < "2.5",
    ),
}
"""These wait only with some arguments."""


@cache
def launches(name: str) -> bool:
    """Whether a call that returns a new tensor runs a kernel. A view does not."""
    if name in _WITHOUT_LAUNCH or "empty" in name or name.startswith("broadcast_"):
        return False
    packet: Any = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()
    return not any(getattr(packet, overload).is_view for overload in overloads)


@cache
def writes(name: str) -> bool:
    """Whether it changes its first argument."""
    is_augmented = name.startswith("__i") and hasattr(int, f"__{name[3:]}")  # As `__iadd__` is.
    return is_augmented or (name.endswith("_") and not name.endswith("__"))


def is_mask(index: Any) -> bool:
    return isinstance(index, torch.Tensor) and index.dtype in (torch.bool, torch.uint8)


def tensors_among(values: Iterable[Any]) -> list[torch.Tensor]:
    """Looks into lists too, but not into long ones of numbers."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found += [value]
        elif isinstance(value, list | tuple) and (
            len(value) < 16 or type(value[0]) not in _NUMBERS
        ):
            found += tensors_among(value)
    return found
