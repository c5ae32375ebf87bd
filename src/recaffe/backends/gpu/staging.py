"""Copying to and from pinned memory. One core moves a tenth of what the bus can take."""

from __future__ import annotations

import ctypes
import functools

import numpy as np
from numpy.typing import NDArray

from recaffe.backends.cpu.team import ThreadPool
from recaffe.codegen.builder import Builder
from recaffe.codegen.jit import Jit, Kernel
from recaffe.codegen.target import host_target
from recaffe.cores import thread_count

Bytes = NDArray[np.uint8]

_TASK_BYTES = 64 << 10
_LEAST_BYTES_A_THREAD = 128 << 10
_MOST_THREADS = 12
# One thread copies this much in the time that it takes to load LLVM and start the others.
_BYTES_BEFORE_HELP = 512 << 20

_copied_alone = 0


def copy(target: Bytes, source: Bytes) -> None:
    """Fill the start of `target`. Both are contiguous.

    It uses the CPU back end's kind of team, because waking a Python thread takes as long as
    copying half a megabyte.
    """
    global _copied_alone
    threads = source.size // _LEAST_BYTES_A_THREAD
    if threads < 2 or _copied_alone < _BYTES_BEFORE_HELP:
        target[: source.size] = source
        _copied_alone += source.size
        return
    assert target.size >= source.size
    pool, task, memmove = _team()
    block = (ctypes.c_int64 * 5)(task, memmove, target.ctypes.data, source.ctypes.data, source.size)
    launch = (ctypes.c_int64 * 2)(ctypes.addressof(block), -(-source.size // _TASK_BYTES))
    pool.run(ctypes.addressof(launch), 1, 0, threads)


def _copy_task(k: Builder) -> None:
    task, _ = k.parameters(2)
    memmove, target, source, size = map(k.argument, ("memmove", "target", "source", "size"))
    start = task * _TASK_BYTES
    places = k.pointer(target, start), k.pointer(source, start), k.min(size - start, _TASK_BYTES)
    k.emit("ptr", f"call ptr {k.pointer(memmove).text}({', '.join(map(str, places))})")


@functools.cache
def _team() -> tuple[ThreadPool, int, int]:
    """The threads, and the addresses of their task and of the C library's memmove."""
    jit, memmove = Jit(host_target()), ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
    pool = ThreadPool(jit, min(thread_count(), _MOST_THREADS))
    return pool, jit.load(Kernel(_copy_task)).address, memmove
