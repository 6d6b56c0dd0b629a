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
    return np.asarray(value)
