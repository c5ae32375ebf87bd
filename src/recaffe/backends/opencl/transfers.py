"""Moving dense arrays between the host and a device."""

from __future__ import annotations

import threading
from collections import deque
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

_SMALL_BYTES = 1 << 16
_CHUNK_BYTES = 1 << 23
_MOST_CHUNKS = 32
# The share of the device's memory that chunks on their way may take.
_STAGING_SHARE = 1 / 64

Bytes = NDArray[np.uint8]


def _is_done(event: cl.Event) -> bool:
    return event.command_execution_status <= cl.command_execution_status.COMPLETE


def _map(
    queue: cl.CommandQueue, buffer: cl.Buffer, use: cl.map_flags, start: int, size: int
) -> Any:
    """Bytes whose `base` unmaps them. PyOpenCL's annotation leaves out the event that follows."""
    return cl.enqueue_map_buffer(queue, buffer, use, start, (size,), np.dtype(np.uint8))[0]


class Transfers:
    """For a device that shares the host's memory, whose buffers are simply mapped."""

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
            target[:] = mapped

    def _write_large(self, buffer: cl.Buffer, start: int, source: Bytes) -> None:
        mapped = _map(self._queue, buffer, cl.map_flags.WRITE_INVALIDATE_REGION, start, source.size)
        with mapped.base:
            mapped[:] = source


class StagedTransfers(Transfers):
    """For a device with memory of its own.

    A chunk crosses the bus from pinned memory on a second queue, while earlier kernels still run.
    Only the short copy to its place waits its turn among them.
    """

    def __init__(self, queue: cl.CommandQueue) -> None:
        super().__init__(queue)
        self._bus = cl.CommandQueue(queue.context)
        affordable = int(queue.device.global_mem_size * _STAGING_SHARE) // _CHUNK_BYTES
        self._most_chunks = min(max(affordable, 2), _MOST_CHUNKS)
        # Pinned memory, device memory, and the events of their last use. The oldest is first.
        self._chunks: deque[tuple[Bytes, cl.Buffer, cl.Event, cl.Event]] = deque()

    def read(self, buffer: cl.Buffer, start: int, target: Bytes) -> None:
        cl.enqueue_copy(self._queue, target, buffer, src_offset=start)

    def _write_large(self, buffer: cl.Buffer, start: int, source: Bytes) -> None:
        for first in range(0, source.size, _CHUNK_BYTES):
            part = source[first : first + _CHUNK_BYTES]
            pinned, staging = self._free_chunk()
            pinned[: part.size] = part
            sent = cl.enqueue_copy(self._bus, staging, pinned[: part.size], is_blocking=False)
            self._bus.flush()
            placed = cl.enqueue_copy(
                self._queue,
                buffer,
                staging,
                byte_count=part.size,
                dst_offset=start + first,
                wait_for=[sent],
            )
            self._queue.flush()
            self._chunks.append((pinned, staging, sent, placed))

    def _free_chunk(self) -> tuple[Bytes, cl.Buffer]:
        chunks, context = self._chunks, self._queue.context
        if chunks and (len(chunks) == self._most_chunks or _is_done(chunks[0][-1])):
            pinned, staging, _, placed = chunks.popleft()
            placed.wait()
            return pinned, staging
        host = cl.Buffer(context, cl.mem_flags.ALLOC_HOST_PTR, _CHUNK_BYTES)
        pinned = _map(self._bus, host, cl.map_flags.WRITE, 0, _CHUNK_BYTES)
        return pinned, cl.Buffer(context, cl.mem_flags.READ_WRITE, _CHUNK_BYTES)
