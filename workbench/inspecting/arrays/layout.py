"""Whether an array was filled in the other order: column-major, but read as row-major.

In memory, a row-major array repeats with the length of its last axis. One that really is
column-major repeats with the length of its first, and jumps where one column gives way to the next.
"""

import math

import numpy as np
from numpy.typing import NDArray

from workbench.formats.stored import Array

_STARTS, _SEAMS, _WINDOW = 400, 40, 24


class LayoutProbe:
    """A probe picks the `places` to sample in an array, and judges its order from their values."""

    def __init__(self, memory_shape: tuple[int, ...]) -> None:
        shape = [length for length in memory_shape if length > 1]
        size = math.prod(shape)
        self.places = np.empty(0, np.int64)
        if shape == shape[::-1] or size < 24:
            return
        first, last = self._first, self._last = shape[0], shape[-1]
        self._strides = [math.prod(shape[axis:]) for axis in range(1, len(shape))]
        rng = np.random.default_rng(0)

        def some(count: int) -> NDArray[np.int64]:
            return (
                np.unique(rng.integers(0, count, _STARTS)) if count > _STARTS else np.arange(count)
            )

        half = max(1, first // 2)
        lags = np.array([0, first, first - half, first + half, last, last - 1, last + 1])
        column = size // last
        width = max(1, min(_WINDOW, column // 3))
        self._width = width = width - width % last if width > last else width
        seams = (some(last - 1)[:: 1 + min(last, _STARTS) // _SEAMS] + 1) * column
        # Where the seams are also the starts of rows, they are compared with other such starts.
        stride = next((stride for stride in self._strides if column % stride == 0), 1)
        seams = seams if stride > 1 else seams[seams % last != 0]
        others = some(size // stride) * stride
        others = others[np.minimum(others % column, -others % column) >= width]
        window = np.arange(-width, width)
        # For each slower axis: the lag to a neighbour as read, as reversed, and half of that off.
        turned = [math.prod(shape[:axis]) for axis in range(1, len(shape))]
        neighbours = np.array(
            [
                [own, lag, lag - lag // 2, lag + lag // 2]
                for own, lag in zip(self._strides[::-1], turned, strict=True)
            ]
        )
        neighbours = np.append(0, neighbours if len(shape) > 2 else []).astype(np.int64)
        self._groups = [
            some(size - lags.max())[:, None] + lags,
            (some(column - 1)[:, None] + 1) * last + np.arange(-2, 2),
            seams[:, None] + window,
            others[:, None] + window,
            some(size - neighbours.max())[:, None] + neighbours,
        ]
        self.places = np.concatenate([group.ravel() for group in self._groups])

    def evidence(self, sample: Array) -> str | None:
        """Says why the array seems to be in the other order, from the values at `places`.

        Their magnitudes are compared too, since columns often differ in scale.
        """
        sample = np.nan_to_num(sample.astype(np.float64))
        if len(np.unique(sample)) < 16:
            return None
        views = [self._split(_ranks(channel)) for channel in (sample, np.abs(sample))]
        gaps = [np.abs(view[0][:, 1:] - view[0][:, :1]).mean(0) for view in views]
        if self._is_smoother_reversed(views[0][4]):
            return "its neighbouring values are far more alike with the axes reversed"
        divides = self._last % self._first == 0
        for (*_, last, shorter, longer), view in zip(gaps, views, strict=True):
            before, across, after = np.abs(np.diff(view[1])).mean(0)
            rows_show = across > 2 * max(before, after) and len(view[1]) > 2 * self._last
            if not divides and (last < 0.7 * min(shorter, longer) or rows_show):
                return None
        own_period = any(self._first % stride == 0 for stride in self._strides)
        for first, shorter, longer, last, *_ in gaps[:1] if divides else gaps:
            repeats = first < 0.5 * min(shorter, longer) and len(self._groups[0]) >= 24
            if repeats and not own_period and (divides or first < 0.5 * last):
                return f"in memory, its values repeat every {self._first:,} elements"
        if any(last < 0.7 * min(shorter, longer) for *_, last, shorter, longer in gaps):
            return None
        # A buffer that is only partly filled jumps too.
        unfilled = not self._split(sample)[2][:, self._width :].any()
        for _, _, seams, others, _ in views:
            if len(seams) and len(others) >= 5 and not unfilled and self._jumps(seams, others):
                return "in memory, its values jump wherever a column-major column would end"
        return None

    def _is_smoother_reversed(self, neighbours: Array) -> bool:
        """Judges a field of three axes or more, against lags that are merely shorter."""
        if neighbours.shape[1] == 1 or len(neighbours) < 100:
            return False
        gaps = np.abs(neighbours[:, 1:] - neighbours[:, :1]).mean(0).reshape(-1, 4)
        own, turned, beside = gaps[:, 0], gaps[:, 1], gaps[:, 2:].min(1)
        smoother = (turned < 1.1 * own).all() and turned.sum() < 0.65 * own.sum()
        return bool(smoother and (turned < 0.7 * beside).any() and (turned < beside).all())

    def _split(self, sample: Array) -> list[Array]:
        pieces = np.split(sample, np.cumsum([group.size for group in self._groups]))
        return [piece.reshape(g.shape) for piece, g in zip(pieces, self._groups, strict=False)]

    def _jumps(self, seams: Array, others: Array) -> bool:
        for width in {1, self._width}:
            at_seams, usual = (
                np.abs(
                    windows[:, self._width :][:, :width].mean(1)
                    - windows[:, : self._width][:, -width:].mean(1)
                )
                for windows in (seams, others)
            )
            rarity = -np.log(((usual >= at_seams[:, None]).sum(1) + 1) / (len(usual) + 1))
            beyond_chance = rarity.sum() - len(seams) > 3 * math.sqrt(len(seams)) + 4
            if beyond_chance and np.median(at_seams) > 1.5 * np.quantile(usual, 0.9):
                return True
            if np.median(at_seams) > (2.2 if len(usual) > 40 else 4) * usual.max():
                return True
        return False


def _ranks(values: Array) -> NDArray[np.float64]:
    return np.searchsorted(np.sort(values), values) / len(values)
