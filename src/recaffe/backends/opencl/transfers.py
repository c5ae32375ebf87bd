"""Moving dense arrays between the host and a device."""

from __future__ import annotations

import functools
import itertools
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import pyopencl as cl

from recaffe.backends.gpu import staging
from recaffe.backends.gpu.kernel import power_of_two
from recaffe.backends.gpu.staging import Bytes

_SMALL_BYTES = 1 << 16
# Up to a chunk, the bus takes less time than waiting for another queue would.
_CHUNK_BYTES, _CHUNK_LANES = 4 << 20, 4
_LANDING_BYTES, _LANDINGS = 64 << 20, 4
# The share of the device's memory that the landings may take.
_LANDING_SHARE = 1 / 32
# Pinned memory is scarce, so larger results go the driver's slower way.
_MOST_PINNED_RESULT_BYTES = 64 << 20


def _is_done(event: cl.Event) -> bool:
    return event.command_execution_status <= cl.command_execution_status.COMPLETE


def _map(queue: cl.CommandQueue, buffer: cl.Buffer, use: Any, start: int, size: int) -> Any:
    """Map part of a buffer, as bytes whose `base` unmaps them.

    PyOpenCL's annotation leaves out the event that follows them in its result.
    """
    return cl.enqueue_map_buffer(queue, buffer, use, start, (size,), np.dtype(np.uint8))[0]


class Transfers:
    """Copies for a device that shares the host's memory, whose buffers are simply mapped."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue, self._lock = queue, threading.Lock()
        # Dropping one of these events would wait for it.
        self._small: deque[cl.Event] = deque()

    def write(self, buffer: cl.Buffer, start: int, source: Bytes) -> None:
        with self._lock:
            if source.size > _SMALL_BYTES:
                self._write_large(buffer, start, source)
                return
            while self._small and _is_done(self._small[0]):
                self._small.popleft()
            self._small.append(
                cl.enqueue_copy(
                    self._queue, buffer, source.copy(), dst_offset=start, is_blocking=False
                )
            )

    def read(self, buffer: cl.Buffer, start: int, target: Bytes) -> None:
        mapped = _map(self._queue, buffer, cl.map_flags.READ, start, target.size)
        with mapped.base:
            staging.copy(target, mapped)

    def start_read(self, buffer: cl.Buffer, start: int, target: Bytes) -> Callable[[], None]:
        """Start a copy to the host, and return what waits for it.

        Later kernels may write the buffer meanwhile.
        """
        event = cl.enqueue_copy(self._queue, target, buffer, src_offset=start, is_blocking=False)
        self._queue.flush()
        return event.wait

    def _write_large(self, buffer: cl.Buffer, start: int, source: Bytes) -> None:
        mapped = _map(self._queue, buffer, cl.map_flags.WRITE_INVALIDATE_REGION, start, source.size)
        with mapped.base:
            staging.copy(mapped, source)


class _Lane:
    """Memory for one transfer at a time, and the event that ends it."""

    def __init__(self, allocate: Callable[[int], Any]) -> None:
        self._allocate, self._memory, self._size = allocate, None, 0
        self.done: cl.Event | None = None

    def take(self, size: int) -> Any:
        if self.done:
            self.done.wait()
        if self._size < size:
            self._memory, self._size = self._allocate(power_of_two(size)), power_of_two(size)
        return self._memory


class StagedTransfers(Transfers):
    """Copies through pinned memory, for a device with memory of its own.

    Each chunk of a large array crosses the bus while the next is copied to pinned memory. It goes
    on a second queue to a landing that no kernel uses, so earlier kernels may still be running.
    Only the short copy to its place waits its turn among them.
    """

    def __init__(self, queue: cl.CommandQueue) -> None:
        super().__init__(queue)
        self._bus = cl.CommandQueue(queue.context)
        affordable = int(queue.device.global_mem_size * _LANDING_SHARE / _LANDINGS)
        self._landing_bytes = min(1 << affordable.bit_length() - 1, _LANDING_BYTES)
        on_device = functools.partial(cl.Buffer, queue.context, cl.mem_flags.READ_WRITE)
        self._landings = itertools.cycle([_Lane(on_device) for _ in range(_LANDINGS)])
        self._chunks = itertools.cycle([_Lane(self._pinned) for _ in range(_CHUNK_LANES)])
        self._idle_results: list[_Lane] = []

    def read(self, buffer: cl.Buffer, start: int, target: Bytes) -> None:
        self.start_read(buffer, start, target)()

    def start_read(self, buffer: cl.Buffer, start: int, target: Bytes) -> Callable[[], None]:
        if target.size > _MOST_PINNED_RESULT_BYTES:
            return super().start_read(buffer, start, target)
        with self._lock:
            lane = self._idle_results.pop() if self._idle_results else _Lane(self._pinned)
        pinned = lane.take(target.size)[: target.size]
        arrive = super().start_read(buffer, start, pinned)

        def wait() -> None:
            arrive()
            staging.copy(target, pinned)
            self._idle_results.append(lane)

        return wait

    def _write_large(self, buffer: cl.Buffer, start: int, source: Bytes) -> None:
        if source.size <= _CHUNK_BYTES:
            self._cross(self._queue, buffer, start, source)
            return
        for first in range(0, source.size, self._landing_bytes):
            lane, part = next(self._landings), source[first : first + self._landing_bytes]
            landing = lane.take(part.size)
            for at in range(0, part.size, _CHUNK_BYTES):
                sent = self._cross(self._bus, landing, at, part[at : at + _CHUNK_BYTES])
            lane.done = cl.enqueue_copy(
                self._queue,
                buffer,
                landing,
                byte_count=part.size,
                dst_offset=start + first,
                wait_for=[sent],
            )
            self._queue.flush()

    def _cross(
        self, queue: cl.CommandQueue, buffer: cl.Buffer, start: int, chunk: Bytes
    ) -> cl.Event:
        lane = next(self._chunks)
        pinned = lane.take(chunk.size)[: chunk.size]
        staging.stage(pinned, chunk)
        lane.done = sent = cl.enqueue_copy(
            queue, buffer, pinned, dst_offset=start, is_blocking=False
        )
        queue.flush()
        return sent

    def _pinned(self, size: int) -> Any:
        host = cl.Buffer(self._queue.context, cl.mem_flags.ALLOC_HOST_PTR, size)
        return _map(self._bus, host, cl.map_flags.READ | cl.map_flags.WRITE, 0, size)
