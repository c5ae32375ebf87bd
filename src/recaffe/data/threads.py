"""`map` on all cores, in order, holding only a few results for each."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import TypeVar

from recaffe.cores import thread_count

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_on_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Each item's result, in order, from threads: quick to start, but held back by the GIL."""
    if thread_count() == 1:
        return map(function, items)
    return map_on(ThreadPoolExecutor(thread_count(), "recaffe-map"), function, items)


def map_on(
    pool: Executor, function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    pending: deque[Future[Result]] = deque()
    limit = 2 * thread_count() + 2
    try:
        for future in _submitted(pool, function, items):
            pending.append(future)
            # A live source, such as a camera, gets each result as soon as it is ready.
            while pending and (len(pending) > limit or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _submitted(
    pool: Executor, function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Future[Result]]:
    """A future for each item. An error of `items` waits its turn, so no result is lost."""
    try:
        for item in items:
            yield pool.submit(function, item)
    except Exception as error:
        failed: Future[Result] = Future()
        failed.set_exception(error)
        yield failed
