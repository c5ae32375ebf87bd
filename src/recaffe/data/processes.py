"""`map` on worker processes, for work that the GIL would hold to one core."""

import logging
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor
from typing import Any

from recaffe.cores import thread_count
from recaffe.data.threads import Item, Result, map_on
from recaffe.errors import RecaffeError


def map_on_processes(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Each item's result, in order, from worker processes. For long work.

    Each process gets one copy of `function`, and what it logs is logged here.
    """
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    workers = min(thread_count(), 60)  # Windows can wait for no more.
    if workers == 1:
        yield from map(function, items)
        return
    # A fork is ready at once, where a new Python must import everything. Only Linux's system
    # libraries survive one, and another thread might be holding a lock.
    may_fork = sys.platform == "linux" and threading.active_count() == 1
    context = multiprocessing.get_context("fork" if may_fork else "spawn")
    pool = ProcessPoolExecutor(workers, context, _start_worker, (function,))
    try:
        for result, records in map_on(pool, _work, items):
            for record in records:
                if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
                    logger.handle(record)
            yield result
    except BrokenExecutor:
        raise RecaffeError(
            "A worker process was killed, perhaps for want of memory. "
            "Set RECAFFE_THREADS to use fewer."
        ) from None


# These two are used only in worker processes.
_function: Callable[[Any], Any]
_records: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()


def _start_worker(function: Callable[[Any], Any]) -> None:
    from logging.handlers import QueueHandler

    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    # A fork has its parent's handlers, of signals and of the log.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    logger = logging.getLogger("recaffe")
    logger.handlers, logger.propagate = [QueueHandler(_records)], False
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    import multiprocessing

    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _work(item: Any) -> tuple[Any, list[logging.LogRecord]]:
    return _function(item), [_records.get() for _ in range(_records.qsize())]
