"""Which record each sample shows, and its random choices.

A source is an endless stream of samples, numbered from 0. All about a sample follows from the
seed and its number, so batches can be made ahead, in any order, by any number of processes.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Samples(NamedTuple):
    """One or more whole batches."""

    seed: int
    numbers: NDArray[np.int64]
    batch_size: int

    def random(self, count: int) -> NDArray[np.int64]:
        """(count, samples) random 62-bit integers: SplitMix64, which can start anywhere."""
        counters = self.numbers.astype(np.uint64) * count + np.arange(count, dtype="u8")[:, None]
        bits = (counters + 1) * np.uint64(0x9E3779B97F4A7C15) + _scrambled(self.seed)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            bits = (bits ^ bits >> shift) * np.uint64(factor)
        return np.asarray((bits ^ bits >> 31) >> 2, np.int64)

    def generators(self) -> list[np.random.Generator]:
        """A stream for each sample, where it makes more choices than can be counted ahead."""
        return [np.random.default_rng([self.seed, 1, number]) for number in self.numbers.tolist()]


@lru_cache(maxsize=64)
def _scrambled(seed: int) -> np.uint64:
    return np.uint64(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])


class Order:
    """Records in order, or reshuffled each epoch. Each of `groups`, such as a file, stays whole."""

    def __init__(self, groups: Sequence[int], shuffle: bool) -> None:
        self._count = sum(groups)
        self._shuffle = shuffle
        self._permutation = lru_cache(maxsize=2)(partial(_permutation, tuple(groups)))

    def records(self, samples: Samples) -> NDArray[np.int64]:
        epochs, records = np.divmod(samples.numbers, self._count)
        if self._shuffle:
            distinct, starts = np.unique(epochs, return_index=True)
            for epoch, part in zip(distinct.tolist(), np.split(records, starts[1:]), strict=True):
                part[:] = self._permutation(samples.seed, epoch)[part]
        return records


def _permutation(groups: tuple[int, ...], seed: int, epoch: int) -> NDArray[np.int64]:
    generator = np.random.default_rng([seed, epoch])
    starts = np.cumsum([0, *groups])
    order = generator.permutation(len(groups))
    return np.concatenate([starts[group] + generator.permutation(groups[group]) for group in order])
