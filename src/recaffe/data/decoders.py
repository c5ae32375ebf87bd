"""Decoding pictures in other processes, once a source has proved that it has many.

Pillow holds the GIL for half of its work on a small picture, so threads stop at about two cores.
These workers are not multiprocessing's, which would run the user's script again in each.
"""

from __future__ import annotations

import contextlib
import logging
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from recaffe.cores import thread_count
from recaffe.vision.decode import Pixels

Decode = Callable[[Any], Pixels]

# About as many as are decoded in the time that a worker takes to start.
_PICTURES_BEFORE_WORKERS = 1024
_LEAST_CORES, _MOST_WORKERS = 4, 32
_PIPE_BYTES = 256 << 10
_START = "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); import {0}; {0}.serve()"


class Decoders:
    """Decodes images in worker processes, for any thread.

    Workers start as calls overlap, and end when it is dropped.
    """

    def __init__(self) -> None:
        self._process, self._pictures = os.getpid(), 0
        # A frozen program's executable is no interpreter.
        cores = 0 if getattr(sys, "frozen", False) else thread_count()
        self._unstarted = threading.Semaphore(min(cores, _MOST_WORKERS) * (cores >= _LEAST_CORES))
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()

    def __reduce__(self) -> tuple[type[Decoders], tuple[()]]:
        return Decoders, ()

    def __call__(self, decode: Decode, items: Sequence[Any]) -> list[Pixels | None]:
        """`decode` of each item, or None where the caller must do it: then it sees any error."""
        self._pictures += len(items)
        # A forked child must not talk through its parent's pipes.
        if self._pictures > _PICTURES_BEFORE_WORKERS and os.getpid() == self._process:
            with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError, queue.Empty):
                is_new = self._idle.empty() and self._unstarted.acquire(blocking=False)
                worker = _Worker() if is_new else self._idle.get_nowait()
                results = worker.ask(decode, items)
                self._idle.put(worker)
                return results
        return [None] * len(items)


class _Worker:
    def __init__(self) -> None:
        child = subprocess.Popen(
            [sys.executable, "-c", _START.format(__name__)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            pipesize=_PIPE_BYTES,
        )
        weakref.finalize(self, _end, child)
        assert child.stdin and child.stdout
        self._requests, self._answers = child.stdin, child.stdout
        pickle.dump(sys.path, self._requests)

    def ask(self, decode: Decode, items: Sequence[Any]) -> list[Pixels | None]:
        pickle.dump((decode, items), self._requests)
        self._requests.flush()
        results: list[Pixels | None] = pickle.load(self._answers)
        return results


def _end(child: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError), child:
        child.kill()


def serve() -> None:
    """A worker's loop, which ends when its parent does."""
    from logging.handlers import BufferingHandler

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    warnings = BufferingHandler(sys.maxsize)
    logging.getLogger("recaffe").addHandler(warnings)

    def quietly(decode: Decode, item: Any) -> Pixels | None:
        warnings.flush()
        with contextlib.suppress(Exception):
            pixels = decode(item)
            return None if warnings.buffer else pixels
        return None

    with contextlib.suppress(EOFError):
        while True:
            decode, items = pickle.load(sys.stdin.buffer)
            pickle.dump([quietly(decode, item) for item in items], sys.stdout.buffer, protocol=5)
            sys.stdout.buffer.flush()
