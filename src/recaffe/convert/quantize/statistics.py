"""What a layer's input is like, channel by channel, and how best to quantise it."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from recaffe.graph.passes.rounding import MOST_CORRELATION, Refinement

Array = NDArray[np.float32]

# Unseen images reach beyond the largest values seen, and a quiet channel may yet wake up.
_HEADROOM, _LEAST_SHARE = 1.25, 1 / 16
# Equalising can cost a pass over the input, so the error must fall to this part of what it was.
_WORTH_EQUALISING = 0.6


class ChannelStatistics:
    def __init__(self, channels: int) -> None:
        self._items = self._count = 0
        self._sums, self._squares = np.zeros((2, channels))
        # Each channel's largest magnitude, in the even items and in the odd ones.
        self._largest = np.zeros((2, channels))
        # Of the squared differences between neighbours along the last axis.
        self._differences, self._pairs = 0.0, 0

    def add(self, x: Array, lag: int = 1) -> None:
        """Take in a batch.

        `x` is (items, channels, ...), and neighbouring taps are `lag` pixels apart.
        """
        flat = x.reshape(len(x), x.shape[1], -1)
        self._count += len(flat) * flat.shape[2]
        self._sums += flat.sum((0, 2))
        self._squares += np.einsum("ncp,ncp->c", flat, flat)
        halves = np.arange(self._items, self._items + len(flat)) % 2
        np.maximum.at(self._largest, halves, np.maximum(flat.max(2), -flat.min(2)))
        self._items += len(flat)
        if x.ndim > 2 and x.shape[-1] > lag:
            steps = (x[..., lag:] - x[..., :-lag]).ravel()
            self._differences += float(np.einsum("i,i", steps, steps))
            self._pairs += steps.size

    @property
    def variances(self) -> NDArray[np.float64]:
        return np.asarray(self._squares / self._count - (self._sums / self._count) ** 2).clip(0)

    def refinement(self) -> Refinement:
        variance, correlation = float(self.variances.mean()), 0.0
        if self._pairs and variance:
            correlation = 1 - self._differences / self._pairs / (2 * variance)
        # A GPU compiles a kernel for each value, so there are few.
        correlation = min(max(round(correlation * 5) / 5, 0), MOST_CORRELATION)
        return Refinement(_short(self._sums / self._count), (), correlation)

    def shares(self, weights: Array, groups: int, extent: float, step: float) -> tuple[float, ...]:
        """The equalisation with the least expected error, or none if it would gain little.

        `extent` is the largest magnitude in the input's range, whose bytes are `step` apart.
        """
        used = self._reach(extent)
        taps = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
        energy, peaks = np.einsum("goct,goct->goc", taps, taps), np.abs(taps).max(3)
        variances = self.variances.reshape(groups, 1, -1)
        signal = np.maximum((energy * variances).sum(2), 1e-30)

        def error(power: float) -> float:
            shares = (used**power).reshape(groups, 1, -1)
            of_inputs = (energy * (shares * step) ** 2).sum(2)
            weight_steps = (peaks * shares).max(2) / 127
            of_weights = weight_steps**2 * taps.shape[3] * (variances / shares**2).sum(2)
            return float(np.minimum((of_inputs + of_weights) / 12 / signal, 1).mean())

        best = min((0.25, 0.5, 0.75, 1.0), key=error)
        return _short(used**best) if error(best) < _WORTH_EQUALISING * error(0) else ()

    def _reach(self, extent: float) -> NDArray[np.float64]:
        """The part of `extent` that each channel may reach, on inputs that have not been seen.

        Late in a net a channel is loud only for a few classes, and clipping it loses the answer.
        So all get the room that any would have needed, had only half the items been seen.
        """
        less, more = np.sort(np.clip(self._largest / extent, _LEAST_SHARE, 1), 0)
        return np.asarray(more * max((more / less).max(), _HEADROOM)).clip(max=1)


def _short(values: NDArray[np.float64]) -> tuple[float, ...]:
    return tuple(float(f"{value:.4g}") for value in values)
