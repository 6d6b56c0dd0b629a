"""Reads the values that a script logs, without waiting for a GPU."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from workbench.watching.arrays import is_tensor

NOT_A_NUMBER = (TypeError, ValueError, RuntimeError, OverflowError)
"""What `as_scalar` raises for anything but one number."""


class InFlight:
    """A number that is being copied from a GPU, behind the work that computes it."""

    def __init__(self, tensor: Any) -> None:
        cuda = sys.modules["torch"].cuda
        self._copy = tensor.detach().reshape(()).to("cpu", non_blocking=True)
        self._event = cuda.Event()
        self._event.record(cuda.current_stream(tensor.device))
        self._value: float | None = None

    def has_arrived(self, asks_device: bool) -> bool:
        from workbench.watching.backends.torch.tensors import capturing

        return self._value is not None or (asks_device and not capturing() and self._event.query())

    def __float__(self) -> float:
        """Waits for it, unless it has arrived."""
        from workbench.watching.backends.torch.tensors import unobserved

        if self._value is None:
            if not self._event.query():
                self._event.synchronize()
            with unobserved():
                self._value = float(self._copy.item())
        return self._value

    def __int__(self) -> int:
        return int(float(self))


Scalar = float | InFlight


def as_scalar(value: Any) -> Scalar:
    if type(value) is float:
        return value
    if not is_tensor(value):
        return float(value.item() if hasattr(value, "item") else value)
    from workbench.watching.backends.torch.tensors import capturing, unobserved

    if value.numel() != 1 or value.is_complex() or capturing():
        raise ValueError("It is not one number that can be read now.")
    with unobserved():
        return InFlight(value) if value.is_cuda else float(value.item())


def flattened(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested dictionaries give names like `eval/return`."""
    for name, value in values.items():
        if type(value) is not float and isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{name}/")
        elif value is not None:
            yield f"{prefix}{name}", value


def scalars_in(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Scalar]:
    """Leaves out texts, arrays, pictures and all else that is not one number."""
    found = {}
    for name, value in flattened(values, prefix):
        try:
            if not isinstance(value, str | bytes):
                found[name] = as_scalar(value)
        except NOT_A_NUMBER:
            continue
    return found
