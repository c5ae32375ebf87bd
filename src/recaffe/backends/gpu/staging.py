"""Copying to and from pinned memory. One core moves a tenth of what the bus can take.

The threads are the CPU back end's kind of team, because waking a Python thread takes as long as
copying half a megabyte.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recaffe.backends.cpu.team import ThreadPool
from recaffe.codegen.builder import Builder
from recaffe.codegen.jit import Jit, Kernel
from recaffe.codegen.target import host_target
from recaffe.cores import thread_count

Bytes = NDArray[np.uint8]
# Into the cache; past it, for the device to read; and past it as float16.
_Manner = Literal["cached", "streamed", "halved"]

_TASK_BYTES = 64 << 10
_CHUNK_BYTES = 6 << 20
_LEAST_BYTES_A_THREAD = 128 << 10
_MOST_THREADS = 12
# One thread copies this much in the time that it takes to load LLVM and start the others.
_BYTES_BEFORE_HELP = 512 << 20
_LINE_BYTES, _BYTES_AHEAD = 64, 2048

_Send = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * 4)
_MEMMOVE = ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0

_copied_alone = 0


class Onward(NamedTuple):
    """The C function `send(address, pinned, size, stream)`, which returns 0 if all is well."""

    send: int
    address: int
    stream: int


def can_halve(source: NDArray[Any]) -> bool:
    """Whether `stage` could round this array to float16 as fast as it would copy it."""
    is_whole = source.dtype == np.float32 and source.nbytes % (2 * _LINE_BYTES) == 0
    if not (is_whole and _has_help(source.nbytes)):
        return False
    target = _team()[0].target
    return target.has("f16c") or not target.is_x86


def copy(target: Bytes, source: Bytes) -> None:
    """Fill the start of `target`. Both are contiguous."""
    if source.size >= 4 * _LEAST_BYTES_A_THREAD and _has_help(source.size):
        _by_team("cached", target, source, None)
    else:
        _alone(target, source)


def stage(pinned: Bytes, source: Bytes, onward: Onward | None = None, halves: bool = False) -> int:
    """As `copy`, for a device to read. If it `halves`, float32 becomes float16.

    Each chunk goes `onward` as soon as it is there, and crosses the bus while the next is copied.
    The result is then the last status that was not 0, if any.
    """
    address = pinned.ctypes.data
    if halves or _has_help(source.size):
        # The bus reads memory about twice as fast as it takes lines from several cores' caches.
        usual: _Manner = "cached" if address % _LINE_BYTES else "streamed"
        return _by_team("halved" if halves else usual, pinned, source, onward)
    _alone(pinned, source)
    return _Send(onward.send)(onward.address, address, source.size, onward.stream) if onward else 0


def _has_help(size: int) -> bool:
    return size >= 2 * _LEAST_BYTES_A_THREAD and _copied_alone >= _BYTES_BEFORE_HELP


def _alone(target: Bytes, source: Bytes) -> None:
    global _copied_alone
    target[: source.size] = source
    _copied_alone += source.size


def _by_team(manner: _Manner, target: Bytes, source: Bytes, onward: Onward | None) -> int:
    size, shrinking = source.size, 2 if manner == "halved" else 1
    assert target.size * shrinking >= size
    jit, pool = _team()
    copy_task = jit.load(Kernel(_copy_task, (manner,))).address
    pinned, origin = target.ctypes.data, source.ctypes.data
    step = _CHUNK_BYTES * shrinking if onward else size
    status, starts = ctypes.c_int64(), range(0, size, step)
    # The table of launches, and after it their blocks of arguments.
    table = (ctypes.c_int64 * (len(starts) * 16))()
    first_block = ctypes.addressof(table) + 8 * len(starts) * 4
    launches: list[Any] = []
    blocks: list[Any] = []
    for start in starts:
        count, place = min(step, size - start), start // shrinking
        launches += first_block + 8 * len(blocks), -(-count // _TASK_BYTES)
        blocks += copy_task, _MEMMOVE, pinned + place, origin + start, count
        if onward:
            launches += first_block + 8 * len(blocks), 1
            blocks += jit.load(Kernel(_send_task)).address, onward.send, onward.address + place
            blocks += pinned + place, count // shrinking, onward.stream, ctypes.addressof(status)
    table[: len(launches)] = launches
    table[len(starts) * 4 : len(starts) * 4 + len(blocks)] = blocks
    threads = max(size // _LEAST_BYTES_A_THREAD, 1)
    pool.run(ctypes.addressof(table), len(launches) // 2, 0, threads)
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


def _copy_task(k: Builder, manner: _Manner) -> None:
    task, _ = k.parameters(2)
    memmove, target, source, size = map(k.argument, ("memmove", "target", "source", "size"))
    start, shrinking = task * _TASK_BYTES, 2 if manner == "halved" else 1
    rest, end = start, k.min(size, start + _TASK_BYTES)
    if manner != "cached":
        rest = end - end % (_LINE_BYTES * shrinking)
        zero = k.opaque(k.integer(0)).cast("trunc", "i32")
        one_lane = k.emit("<1 x i32>", f"bitcast {zero} to <1 x i32>")
        unknown_zeros = k.shuffle(one_lane, one_lane, [0] * 16)
        with k.loop(start, rest, _LINE_BYTES * shrinking) as at:
            k.prefetch(source, at + _BYTES_AHEAD, nearest=False)
            words = k.load("<16 x i32>", source, at)
            if manner == "halved":
                k.prefetch(source, at + (_BYTES_AHEAD + _LINE_BYTES), nearest=False)
                halves = k.load("<32 x float>", source, at).cast("fptrunc", "half")
                # As they are, LLVM would store them through the cache.
                words = k.emit(words.type, f"bitcast {halves} to {words.type}") | unknown_zeros
            place = k.pointer(target, at // shrinking)
            k.statement(f"store {words}, {place}, align {_LINE_BYTES}, !nontemporal !{{i32 1}}")
        # Such stores are ordered by nothing less.
        if k.target.is_x86:
            k.intrinsic("x86.sse.sfence", "void")
    if manner != "halved":
        places = k.pointer(target, rest), k.pointer(source, rest), end - rest
        k.emit("ptr", f"call ptr {k.pointer(memmove).text}({', '.join(map(str, places))})")


@functools.cache
def _team() -> tuple[Jit, ThreadPool]:
    jit = Jit(host_target())
    return jit, ThreadPool(jit, min(thread_count(), _MOST_THREADS))
