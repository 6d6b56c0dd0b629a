"""Turning what users hand over into NumPy arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def as_array(value: Any) -> NDArray[Any]:
    """Converts to NumPy, also from a tensor on any device, without importing its library."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if str(value.dtype).endswith("bfloat16") else value
        return np.asarray(value.numpy())
    if isinstance(value, list | tuple) and value and hasattr(value[0], "detach"):
        return np.stack([as_array(item) for item in value])
    if is_device_array(value):
        for download in ("copy_to_host", "get"):  # Numba's; CuPy's and PyCUDA's
            if hasattr(value, download):
                return np.asarray(getattr(value, download)())
    return np.asarray(value)


def is_device_array(value: Any) -> bool:
    """Whether it is an array on a GPU that is no tensor: Numba's, CuPy's or PyCUDA's."""
    return not hasattr(value, "detach") and hasattr(value, "__cuda_array_interface__")
