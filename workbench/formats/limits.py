"""How large an inspected file may be. docs/inspect.md states the same limits."""

from contextvars import ContextVar

from workbench.core.errors import InputError

MAX_FILE_BYTES = 256_000_000_000
MAX_TEXT_BYTES = 256_000_000
MAX_UNPACKED_BYTES = 8_000_000_000
"""What a file may grow by when it is decompressed."""
UNPACKING_RATION = ContextVar("unpacking", default=MAX_UNPACKED_BYTES)
"""The same limit for the current job. It is lower for a guest of the page."""
MAX_IN_MEMORY_BYTES = 1_000_000_000
"""The size of the few things that cannot be read a block at a time, such as one record."""
MAX_PAGE_DATASET_MB = 200
"""What a dataset in the page may take in memory. A small upload can unpack to far more."""
MAX_CELLS = 100_000_000
"""Of a table in JSON, Parquet or xlsx, where cells can take next to no space."""
MAX_NESTING = 64
MAX_AXES = 32
MAX_NAMES = 20_000
"""Arrays, series or columns in one file; files in one folder."""


def require_at_most(amount: int, limit: int, what: str) -> None:
    """`what` has a place for the amount, as in "it holds {} arrays"."""
    if amount > limit:
        raise InputError(f"{what.format(f'{amount:,}')}; the limit is {limit:,}.")


def require_unpackable(unpacked: int, packed: int) -> None:
    growth = min(MAX_UNPACKED_BYTES, UNPACKING_RATION.get())
    require_at_most(unpacked, packed + growth, "it unpacks to {} bytes")
