"""A plan's launches as one table of words, which a native loop hands to the driver."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from recaffe.backends.opencl import driver
from recaffe.backends.opencl.driver import KernelObject
from recaffe.backends.opencl.watchdog import Box
from recaffe.codegen.builder import Builder, Value

# The words of a row. Each of the last three is the start of a size_t[3].
_KERNEL, _FLUSHES, _OFFSET, _GLOBAL_SIZE, _LOCAL_SIZE, _ROW = 0, 1, 2, 5, 8, 11
_SIZES = (_OFFSET, _GLOBAL_SIZE, _LOCAL_SIZE)
_ENQUEUE, _FLUSH = (ctypes.cast(f, ctypes.c_void_p).value for f in (driver.enqueue, driver.flush))  # type: ignore[arg-type]


class Command(NamedTuple):
    """One call of clEnqueueNDRangeKernel, and whether the device is then told to start."""

    kernel: KernelObject
    group_size: int
    box: Box
    flushes: bool

    def words(self) -> list[int]:
        (left, *offset), (across, *size) = self.box
        sizes = left * self.group_size, *offset, across * self.group_size, *size
        return [self.kernel.handle, self.flushes, *sizes, self.group_size, 1, 1]


class Replay:
    def __init__(self, commands: Sequence[Command]) -> None:
        # The table has only the handles of their kernels.
        self._commands = commands
        self._table = np.array([command.words() for command in commands], np.uint64)
        self._address = self._table.ctypes.data
        self._has_run = False

    def run(self, queue: cl.CommandQueue) -> None:
        if self._has_run:
            self._run_natively(queue)
            return
        # A plan that runs only once does not pay for loading LLVM.
        for number in range(len(self._commands)):
            self._enqueue(queue, number, None)
        self._has_run = True

    def event_of(self, queue: cl.CommandQueue, number: int) -> cl.Event:
        """Enqueue one command."""
        event = ctypes.c_void_p()
        self._enqueue(queue, number, ctypes.addressof(event))
        return cl.Event.from_int_ptr(event.value or 0, retain=False)

    def _enqueue(self, queue: cl.CommandQueue, number: int, event: int | None) -> None:
        command, row = self._commands[number], self._address + 8 * _ROW * number
        sizes = [row + 8 * word for word in _SIZES]
        status = driver.enqueue(queue.int_ptr, command.kernel.handle, 3, *sizes, 0, None, event)
        driver.check("clEnqueueNDRangeKernel", status)
        if command.flushes:
            queue.flush()

    def _run_natively(self, queue: cl.CommandQueue) -> None:
        from recaffe.codegen.routines import routine

        status = ctypes.c_int32()
        table = self._address, self._table.nbytes
        routine(_enqueue_all, 6)(queue.int_ptr, *table, _ENQUEUE, _FLUSH, ctypes.addressof(status))
        driver.check("clEnqueueNDRangeKernel", status.value)


def _enqueue_all(
    k: Builder, queue: Value, table: Value, size: Value, enqueue: Value, flush: Value, status: Value
) -> None:
    """The native loop that enqueues a table of commands.

    It stops at the first failure, whose code it leaves in `status`.
    """

    def call(function: Value, *arguments: Value) -> None:
        with k.when(k.load("i32", status).equals(0)):
            passed = ", ".join(map(str, arguments))
            k.store(k.emit("i32", f"call i32 {k.pointer(function).text}({passed})"), status)

    axes, no_events, null = k.constant("i32", 3), k.constant("i32", 0), k.integer(0)
    with k.loop(table, table + size, 8 * _ROW) as row:
        sizes = [row + 8 * word for word in _SIZES]
        call(enqueue, queue, k.word(row, _KERNEL), axes, *sizes, no_events, null, null)
        with k.when(k.word(row, _FLUSHES).differs(0)):
            call(flush, queue)
