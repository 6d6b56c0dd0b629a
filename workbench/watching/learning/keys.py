"""Keys, by which a row of numbers is recognised wherever it turns up."""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray

Keys = NDArray[np.int64]

ZEROS = 0
"""The key of a row that is all zeros."""
UNKNOWN = 1
"""Stands for a row that was not seen."""

_AT_ONCE = 1 << 20


def keys_of(rows: torch.Tensor) -> torch.Tensor:
    """A 64-bit hash of each row of a matrix, on its device. Rows that are equal in float32 get the
    same one, whatever their type and the batch around them.
    """
    factors = _factors(rows.shape[1], rows.device)
    pieces = rows.detach().split(max(1, _AT_ONCE // rows.shape[1]))
    # Adding 0 turns −0 into 0.
    return torch.cat([((p.float() + 0.0).view(torch.int32) * factors).sum(1) for p in pieces])


@lru_cache(maxsize=16)
def _factors(width: int, device: torch.device) -> torch.Tensor:
    odd = np.random.PCG64(width).random_raw(width) | np.uint64(1)
    return torch.from_numpy(odd.view(np.int64)).to(device)


def equal_pairs(few: Keys, many: Keys, most: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """All i and j with `few[i] == many[j]`, ordered by i. To stay within `most` pairs, it leaves
    out some i altogether.
    """
    # A table of the top bits spares sorting `many`, which is long and differs at each call.
    wanted = np.zeros(1 << 18, bool)
    wanted[few >> 46] = True
    near = np.flatnonzero(wanted[many >> 46])
    near = near[np.argsort(many[near], kind="stable")]
    first, last = (np.searchsorted(many[near], few, side) for side in ("left", "right"))
    counts = np.where(few == UNKNOWN, 0, last - first)
    counts[counts.cumsum() > most] = 0
    within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    return np.repeat(np.arange(len(few)), counts), near[np.repeat(first, counts) + within]
