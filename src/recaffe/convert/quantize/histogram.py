"""Choosing the range in which 256 levels best hold a stream of values."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

_STEPS = 255
_CHUNK = 1 << 20
# The parts of each extreme that are tried as its end of the range.
_SHRINKS = np.geomspace(1, 1 / 16, 33)


class Histogram:
    """Counts values by the upper half of their bits: bins under 1% wide, at any magnitude."""

    def __init__(self) -> None:
        self._counts = np.zeros(1 << 16, np.int64)
        self.low = self.high = 0.0

    def add(self, values: NDArray[np.float32]) -> None:
        """Count these values. NaN among them makes both extremes NaN."""
        flat = np.ravel(values)
        self.low, self.high = float(flat.min(initial=self.low)), float(flat.max(initial=self.high))
        for start in range(0, flat.size, _CHUNK):
            bins = flat[start : start + _CHUNK].view(np.uint32) >> 16
            self._counts += np.bincount(bins, minlength=self._counts.size)

    def best_range(self) -> tuple[float, float]:
        """The low and high, around zero, with the least squared error of rounding and clipping."""
        (bins,) = np.nonzero(self._counts)
        middles = (bins.astype(np.uint32) << 16 | 1 << 15).view(np.float32)
        values = np.clip(middles.astype(np.float64), self.low, self.high)
        counts = self._counts[bins]

        def error(ends: tuple[float, float]) -> float:
            clipped = values - np.clip(values, *ends)
            # What is far smaller than a step becomes zero, and loses only itself.
            rounded = np.minimum(((ends[1] - ends[0]) / _STEPS) ** 2 / 12, values**2)
            return float(counts @ (clipped**2 + rounded))

        lows, highs = (dict.fromkeys((end * _SHRINKS).tolist()) for end in (self.low, self.high))
        return min(((low, high) for low in lows for high in highs), key=error)
