"""Gathering a stream's items into batches, and keeping a GPU busy with them."""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from recaffe.data.threads import map_on_threads
from recaffe.errors import DataError, FileError
from recaffe.graph.ops import Shape
from recaffe.runtime.arguments import is_picture
from recaffe.vision.preparation import ImageBatch, Preparation, Prepared

Result = TypeVar("Result")
# Prepared pictures and their errors, or one item of another kind, or pictures already stacked.
Group = list[Any] | ImageBatch

# One batch is computed while the next crosses the bus. More would only delay a live source.
_IN_FLIGHT = 2


class Batcher:
    """Gathers a stream's items into groups, of up to `batch` pictures or one other item.

    The model's one input is like `usual`.
    """

    def __init__(self, usual: Shape, preparation: Callable[[], Preparation], batch: int) -> None:
        self._usual, self._preparation, self._batch = usual, preparation, batch
        self._is_ready = functools.cache(lambda shape: preparation().takes_as_it_is(shape))

    def copied(self, items: Iterable[Any]) -> Iterator[Group]:
        """Groups of copies, which may wait although the source fills the same array again."""
        return _neighbours(map_on_threads(self._prepare, map(_snapshot, items)), self._batch)

    def uncopied(self, items: Iterable[Any]) -> Iterator[Group]:
        """Groups that must each be sent before the next is asked for, which spares a copy."""
        for kind, run in itertools.groupby(items, self._kind):
            if kind == "other":
                yield from ([item] for item in run)
            elif isinstance(kind, str):
                yield from self.copied(run)
            else:
                yield from _stacked(run, np.empty((self._batch, 1, *kind), np.uint8))

    def _kind(self, item: Any) -> str | Shape:
        """A picture's shape, if the host need not touch it."""
        if not is_picture(item, self._usual):
            return "other"
        is_array = isinstance(item, np.ndarray) and item.ndim == 3
        return item.shape if is_array and self._is_ready(item.shape) else "picture"

    def _prepare(self, item: Any) -> Any:
        if not is_picture(item, self._usual):
            return item
        try:
            return self._preparation()(item)
        except (DataError, FileError) as error:
            return error


def in_flight(started: Iterable[Callable[[], Result]]) -> Iterator[Result]:
    """Each result in turn, waited for only once the work after it has been started."""
    pending: deque[Callable[[], Result]] = deque()
    for wait in _failing_in_turn(started):
        pending.append(wait)
        if len(pending) == _IN_FLIGHT:
            yield pending.popleft()()
    while pending:
        yield pending.popleft()()


def _failing_in_turn(started: Iterable[Callable[[], Result]]) -> Iterator[Callable[[], Result]]:
    """The same items, with any error as a last item, so that earlier results are not lost."""

    def fail(error: Exception) -> Result:
        raise error

    try:
        yield from started
    except Exception as error:
        yield functools.partial(fail, error)


def _snapshot(item: Any) -> Any:
    if isinstance(item, Mapping):
        return {name: _snapshot(value) for name, value in item.items()}
    if isinstance(item, list | tuple):
        return [_snapshot(value) for value in item]
    return item.copy() if isinstance(item, np.ndarray | bytearray) else item


def _neighbours(items: Iterable[Any], batch: int) -> Iterator[list[Any]]:
    """Neighbouring pictures, up to `batch` of them, and every other item by itself."""
    pictures: list[Any] = []
    try:
        for item in items:
            joins = isinstance(item, Prepared | Exception)
            if joins:
                pictures.append(item)
            if pictures and (len(pictures) == batch or not joins):
                yield pictures
                pictures = []
            if not joins:
                yield [item]
    except Exception:
        # The pictures before a failure still get their results.
        if pictures:
            yield pictures
        raise
    if pictures:
        yield pictures


def _stacked(pictures: Iterable[Any], stack: Any) -> Iterator[ImageBatch]:
    count = 0
    try:
        for picture in pictures:
            stack[count, 0] = picture
            count = (count + 1) % len(stack)
            if not count:
                yield ImageBatch(stack)
    except Exception:
        if count:
            yield ImageBatch(stack[:count])
        raise
    if count:
        yield ImageBatch(stack[:count])
