"""A kernel's declared signature. Both builds and every launch's checks come from it."""

from dataclasses import dataclass
from pathlib import Path

import torch

KERNEL_FOLDER = Path(__file__).parent / "kernels"

ITEMS = "items"
"""In a shape: the launch's own shape, which may have several axes."""

C_TYPES = {
    torch.bool: "wb::u8",
    torch.int32: "int",
    torch.int64: "wb::i64",
    torch.float32: "float",
    torch.float64: "double",
}
_SCALAR_FORMATS = {torch.int32: "i", torch.int64: "q", torch.float32: "f"}


@dataclass(frozen=True)
class Scalar:
    """A number that is passed by value."""

    name: str
    dtype: torch.dtype


@dataclass(frozen=True)
class Array:
    """A contiguous tensor, passed as a pointer. A name in `shape` is that of a Scalar."""

    name: str
    dtype: torch.dtype
    shape: tuple[int | str, ...] = (ITEMS,)
    writes: bool = False


@dataclass(frozen=True)
class Rows:
    """A read-only tensor [items, width], of which each call gets its own row.

    With a number for `width` the row is a `wb::Row`, the CPU vectorises across rows, and
    a GPU stages them in shared memory. With the name of a Scalar it is a plain pointer.
    """

    name: str
    dtype: torch.dtype
    width: int | str

    @property
    def shape(self) -> tuple[int | str, ...]:
        return (ITEMS, self.width)


@dataclass(frozen=True)
class Draws:
    """The item's random words, from the launch's Control."""

    words: int


Parameter = Scalar | Array | Rows


@dataclass(frozen=True)
class Kernel:
    """An inline function of an index, and what follows the index in its parameter list.

    With `faults`, the function returns a `wb::Fault`. A `guard` is a second function, of the
    index and the first argument, that returns one; on the CPU it sees every item before the
    kernel changes anything.
    """

    source: Path
    function: str
    arguments: tuple[Parameter | Draws, ...]
    defines: tuple[tuple[str, int | str], ...] = ()
    edit: tuple[str, str] | None = None
    """A piece of the source, and what to build in its place."""
    text: str | None = None
    """Generated from the source, and built in its place."""
    faults: bool = False
    guard: str | None = None
    sequel: "Kernel | None" = None
    """Of the same source, for rare work: it runs for each item whose function returns true."""
    shortcut: str | None = None
    """A header that defines `WB_SHORTCUT` for a CPU with AVX2: a faster way through a tile."""
    work_per_item: int = 1
    """Roughly in array elements. Small launches stay on one CPU thread."""
    warp_per_item: bool = False
    """On a GPU, so that the loads along a wide row coalesce. See `wb::LANES`."""

    def read_source(self) -> str:
        text = self.text or self.source.read_text(encoding="utf-8")
        if self.edit and text.count(self.edit[0]) != 1:
            raise ValueError(f"{self.edit[0]!r} is not in {self.source.name} exactly once")
        return text.replace(*self.edit) if self.edit else text

    @property
    def parameters(self) -> list[Parameter]:
        """The arguments that a launch supplies."""
        return [argument for argument in self._all_arguments if not isinstance(argument, Draws)]

    @property
    def draws(self) -> bool:
        return any(isinstance(argument, Draws) for argument in self._all_arguments)

    @property
    def _all_arguments(self) -> list[Parameter | Draws]:
        return [*dict.fromkeys(self.arguments + (self.sequel.arguments if self.sequel else ()))]

    @property
    def can_fault(self) -> bool:
        return self.faults or self.guard is not None

    @property
    def needs_control(self) -> bool:
        return self.draws or self.can_fault

    @property
    def format(self) -> str:
        """The `struct` format of a launch: the item count, the Control, then the parameters."""
        codes = (
            _SCALAR_FORMATS[p.dtype] if isinstance(p, Scalar) else "P" for p in self.parameters
        )
        return "qP" + "".join(codes)
