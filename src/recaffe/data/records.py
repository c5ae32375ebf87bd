"""Batches of records that the host prepares one at a time, each with its own random choices."""

from collections.abc import Callable

import numpy as np

from recaffe.data.datum import describe_shape
from recaffe.data.sampling import Order, Samples
from recaffe.data.source import Batch, Loader, Spread
from recaffe.errors import DataError


class RecordLoader(Loader):
    """Batches of the arrays that `prepare` makes of each record.

    `advice` says how to make records of one size.
    """

    def __init__(
        self,
        count: int,
        prepare: Callable[[int, np.random.Generator], Batch],
        describe: Callable[[int], str],
        shuffle: bool,
        advice: str,
    ) -> None:
        self._count, self._prepare, self._describe = count, prepare, describe
        self._order, self._advice = Order([count], shuffle), advice
        self._layout = [(a.shape, a.dtype.name) for a in prepare(0, np.random.default_rng(0))]

    def __len__(self) -> int:
        return self._count

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the first record's first array."""
        return self._layout[0][0]

    def layout(self, batch_size: int) -> list[tuple[tuple[int, ...], str]]:
        return [((batch_size, *shape), dtype) for shape, dtype in self._layout]

    def load(self, samples: Samples, spread: Spread) -> Batch | None:
        jobs = list(zip(self._order.records(samples).tolist(), samples.generators(), strict=True))
        loaded = spread(lambda part: [self._prepare(*job) for job in jobs[part]], len(jobs))
        for (index, _), (image, *_) in zip(jobs, loaded, strict=True):
            if image.shape != loaded[0][0].shape:
                raise DataError(
                    f"{self._describe(index)} is {describe_shape(image.shape)}, unlike the rest "
                    f"of its batch. {self._advice}"
                )
        return tuple(map(np.stack, zip(*loaded, strict=True)))
