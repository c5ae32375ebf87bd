"""An endless, prefetched, resumable stream of batches."""

import os
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from recaffe.cores import thread_count
from recaffe.data.sampling import Samples
from recaffe.errors import DataError, RecaffeError

Batch: TypeAlias = tuple[NDArray[Any], ...]
# Calls a function on parts of `range(n)`, perhaps in parallel, and joins the lists it returns.
Spread: TypeAlias = Callable[[Callable[[slice], list[Any]], int], list[Any]]


class Schedule(NamedTuple):
    """How a source loads: `batches` to a job, with `ahead` jobs in the background.

    With none ahead, the consumer loads them itself: a thread costs more than a cheap batch does,
    because it competes with the step for the GIL.
    """

    batches: int = 1
    ahead: int = 4


class Loader(ABC):
    """Makes batches. It keeps no position, and any thread may call it."""

    @abstractmethod
    def __len__(self) -> int:
        """The number of records."""

    @abstractmethod
    def layout(self, batch_size: int) -> list[tuple[tuple[int, ...], str]]:
        """The shape and type of each array in a batch of records like the first."""

    @abstractmethod
    def load(self, samples: Samples, spread: Spread) -> Batch | None:
        """Arrays with a row a sample. Given several batches, None asks for one at a time."""

    def schedule(self, batch_size: int) -> Schedule:
        return Schedule()

    def advice(self) -> str:
        """What would make it faster."""
        return "Keep the data on a local SSD, and give the process more cores"


class Source:
    """An endless stream of batches. Of `world` processes, each takes every `world`-th sample.

    Threads start with the first batch, and end when the source is dropped.
    """

    def __init__(
        self,
        loader: Loader,
        batch_size: int,
        seed: int,
        *,
        rand_skip: int = 0,
        rank: int = 0,
        world: int = 1,
    ) -> None:
        self.loader, self.batch_size = loader, batch_size
        self._rank, self._world = rank, world
        self._schedule = loader.schedule(batch_size)
        self._seed = seed
        self._consumed = int(np.random.default_rng(seed).integers(rand_skip)) if rand_skip else 0
        self._ready: deque[Batch | RecaffeError] = deque()
        self._prefetcher: _Prefetcher | None = None

    def __len__(self) -> int:
        return len(self.loader)

    def __next__(self) -> Batch:
        if not self._ready:
            self._ready.extend(self._next_job())
        batch = self._ready.popleft()
        # A caller that survives a bad record goes on with the next batch.
        self._consumed += self.batch_size * self._world
        if isinstance(batch, RecaffeError):
            raise batch
        return batch

    @property
    def position(self) -> dict[str, int]:
        """What has been consumed, by all processes together. Assign it to resume there."""
        return {"seed": self._seed, "consumed": self._consumed}

    @position.setter
    def position(self, position: Mapping[str, int]) -> None:
        values = [position.get(name) for name in ("seed", "consumed")]
        if not all(isinstance(value, int) and 0 <= value < 2**64 for value in values):
            raise DataError(f"{position!r} is not a position in a data source.")
        self._seed, self._consumed = position["seed"], position["consumed"]
        self._ready.clear()
        self._prefetcher = None

    def _next_job(self) -> Sequence[Batch | RecaffeError]:
        if not self._schedule.ahead:
            return _run(self.loader, self._samples(0), _serially)
        prefetcher = self._prefetcher
        if prefetcher is None or prefetcher.process != os.getpid():
            prefetcher = _Prefetcher(self._schedule.ahead)
        # If the wait is interrupted, the queue is out of step with us, and is dropped.
        self._prefetcher = None
        while len(prefetcher.jobs) <= self._schedule.ahead:
            prefetcher.submit(self.loader, self._samples(len(prefetcher.jobs)))
        batches = prefetcher.jobs.popleft().result()
        self._prefetcher = prefetcher
        return batches

    def _samples(self, jobs_ahead: int) -> Samples:
        count = self._schedule.batches * self.batch_size
        own = np.arange(jobs_ahead * count, (jobs_ahead + 1) * count, dtype=np.int64)
        return Samples(self._seed, self._consumed + self._rank + own * self._world, self.batch_size)


def _run(loader: Loader, samples: Samples, spread: Spread) -> list[Batch | RecaffeError]:
    """A job's batches. An error takes the place of its own batch, and spoils no other."""
    size, count = samples.batch_size, len(samples.numbers)
    try:
        arrays = loader.load(samples, spread)
    except RecaffeError as error:
        if count == size:
            return [error]
        arrays = None
    if arrays is not None:
        return list(
            zip(*(a.reshape(count // size, size, *a.shape[1:]) for a in arrays), strict=True)
        )
    assert count > size
    singles = (samples._replace(numbers=numbers) for numbers in samples.numbers.reshape(-1, size))
    return [batch for single in singles for batch in _run(loader, single, spread)]


def _serially(function: Callable[[slice], list[Any]], count: int) -> list[Any]:
    return function(slice(0, count))


class _Prefetcher:
    """Assembles batches on a few threads, so the decoders have work while one is stacked."""

    def __init__(self, ahead: int) -> None:
        self.process = os.getpid()
        self.jobs: deque[Future[list[Batch | RecaffeError]]] = deque()
        threads = thread_count()
        at_once = min(max(threads // 4, 2), threads, ahead + 1)
        self._assemblers = ThreadPoolExecutor(at_once, "recaffe-prefetch")
        decoders = ThreadPoolExecutor(threads, "recaffe-decode")

        def spread(function: Callable[[slice], list[Any]], count: int) -> list[Any]:
            # Each part has a fixed cost under the GIL, so they are no more than the threads need.
            step = min(-(-count * at_once // threads), 32)
            parts = [slice(start, start + step) for start in range(0, count, step)]
            return list(chain.from_iterable(decoders.map(function, parts)))

        self._spread = spread
        weakref.finalize(self, _cancel, self.process, self.jobs)

    def submit(self, loader: Loader, samples: Samples) -> None:
        self.jobs.append(self._assemblers.submit(_run, loader, samples, self._spread))


def _cancel(process: int, jobs: deque[Future[Any]]) -> None:
    # Pools end their threads when collected. Shutting them down here could deadlock, since the
    # collector may call us inside one. A forked child has no threads, only their locks.
    if os.getpid() == process:
        for job in jobs:
            job.cancel()
