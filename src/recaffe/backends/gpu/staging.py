"""Copying to and from pinned memory. One core moves a tenth of what the bus can take."""

from __future__ import annotations

import ctypes
import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from recaffe.backends.cpu.team import ThreadPool
from recaffe.codegen.builder import Builder
from recaffe.codegen.jit import Jit, Kernel
from recaffe.codegen.target import host_target
from recaffe.cores import thread_count

Bytes = NDArray[np.uint8]

_TASK_BYTES = 64 << 10
_CHUNK_BYTES = 6 << 20
_LEAST_BYTES_A_THREAD = 128 << 10
_MOST_THREADS = 12
# One thread copies this much in the time that it takes to load LLVM and start the others.
_BYTES_BEFORE_HELP = 512 << 20

_Send = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * 4)

_copied_alone = 0


class Onward(NamedTuple):
    """The C function `send(address, pinned, size, stream)`, which returns 0 if all is well."""

    send: int
    address: int
    stream: int


def copy(target: Bytes, source: Bytes, onward: Onward | None = None) -> int:
    """Fill the start of `target`. Both are contiguous.

    Each chunk goes `onward` as soon as it is there, and crosses the bus while the next is copied.
    The result is then the last status that was not 0, if any. It uses the CPU back end's kind of
    team, because waking a Python thread takes as long as copying half a megabyte.
    """
    global _copied_alone
    size, pinned = source.size, target.ctypes.data
    if size < 2 * _LEAST_BYTES_A_THREAD or _copied_alone < _BYTES_BEFORE_HELP:
        target[:size] = source
        _copied_alone += size
        return _Send(onward.send)(onward.address, pinned, size, onward.stream) if onward else 0
    assert target.size >= size
    pool, copy_task, send_task, memmove = _team()
    origin, step = source.ctypes.data, _CHUNK_BYTES if onward else size
    status, starts = ctypes.c_int64(), range(0, size, step)
    # The table of launches, and after it their blocks of arguments.
    table = np.empty(len(starts) * 16, np.int64)
    address = table.ctypes.data
    launches: list[int] = []
    blocks: list[int] = []
    first_block = address + 8 * len(starts) * 4
    for start in starts:
        count = min(step, size - start)
        launches += first_block + 8 * len(blocks), -(-count // _TASK_BYTES)
        blocks += copy_task, memmove, pinned + start, origin + start, count
        if onward:
            launches += first_block + 8 * len(blocks), 1
            blocks += send_task, onward.send, onward.address + start, pinned + start, count
            blocks += onward.stream, ctypes.addressof(status)
    table[: len(launches)] = launches
    table[len(starts) * 4 : len(starts) * 4 + len(blocks)] = blocks
    pool.run(address, len(launches) // 2, 0, size // _LEAST_BYTES_A_THREAD)
    return status.value


def _send_task(k: Builder) -> None:
    """The task that sends one chunk to the device.

    A launch of one task runs on the caller's thread, which has the device's context.
    """
    k.parameters(2)
    send, *arguments, status = map(k.argument, ("send", "to", "from", "size", "stream", "status"))
    result = k.emit("i32", f"call i32 {k.pointer(send).text}({', '.join(map(str, arguments))})")
    with k.when(result.differs(0)):
        k.store(result, status)


def _copy_task(k: Builder) -> None:
    task, _ = k.parameters(2)
    memmove, target, source, size = map(k.argument, ("memmove", "target", "source", "size"))
    start = task * _TASK_BYTES
    places = k.pointer(target, start), k.pointer(source, start), k.min(size - start, _TASK_BYTES)
    k.emit("ptr", f"call ptr {k.pointer(memmove).text}({', '.join(map(str, places))})")


@functools.cache
def _team() -> tuple[ThreadPool, int, int, int]:
    """The threads, and the addresses of their two tasks and of the C library's memmove."""
    jit, memmove = Jit(host_target()), ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
    pool = ThreadPool(jit, min(thread_count(), _MOST_THREADS))
    return pool, jit.load(Kernel(_copy_task)).address, jit.load(Kernel(_send_task)).address, memmove
