"""Copies to and from the device that wait for nothing, through pinned memory."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from cupy import cuda

from recaffe.backends.cuda import driver
from recaffe.backends.gpu import staging
from recaffe.backends.gpu.kernel import power_of_two
from recaffe.backends.gpu.staging import Bytes
from recaffe.errors import DeviceError

_SMALL_BYTES, _SMALL_LANES = 64 << 10, 64
# They are few, so that they stay in the processor's cache.
_LARGE_BYTES, _LARGE_LANES = 12 << 20, 3
_LANDING_BYTES, _LANDINGS = 64 << 20, 4
# Pinned memory is scarce, so larger results go the driver's slower way.
_MOST_PINNED_RESULT_BYTES = 64 << 20
# cudaErrorMemoryAllocation in driver_types.h.
_NO_MEMORY = 2


class _Lane:
    """Memory for one copy at a time."""

    def __init__(self, allocate: Callable[[int], Any]) -> None:
        self.done = cuda.Event(disable_timing=True)
        self._allocate, self._memory, self._size = allocate, None, 0

    def take(self, size: int) -> Any:
        # This wait is also what keeps the host from running far ahead of the device.
        self.done.synchronize()
        if self._size < size:
            self._memory, self._size = self._allocate(power_of_two(size)), power_of_two(size)
        return self._memory


class Transfers:
    """Copies between the host and one GPU. Each takes effect in the order of `stream`."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._side = stream, cuda.Stream(non_blocking=True)
        self._small, self._large = _ring(_SMALL_LANES, _pinned), _ring(_LARGE_LANES, _pinned)
        self._upload = driver.upload_function()
        # Device memory that is not pooled, because two streams use it.
        self._landings = _ring(_LANDINGS, cuda.Memory)
        self._results = cuda.PinnedMemoryPool()

    def send(self, target: int, source: Bytes, halves: bool = False) -> None:
        """Start a copy to the device. If it `halves`, float32 arrives as float16."""
        stream, side = self._stream, self._side
        if source.size <= _SMALL_BYTES or stream.done:
            self._cross(target, source, stream, halves)
            return
        # Earlier work may still read the target. The bus need not wait for that.
        for start, size, part in _pieces(source, _LANDING_BYTES, halves):
            lane = next(self._landings)
            try:
                landing = lane.take(size).ptr
            except cuda.runtime.CUDARuntimeError as error:
                if error.status != _NO_MEMORY:
                    raise
                # A full device only loses the overlap.
                self._cross(target + start, part, stream, halves)
                continue
            self._cross(landing, part, side, halves)
            stream.wait_event(side.record(lane.done))
            _copy(target + start, landing, size, stream)
            stream.record(lane.done)

    def fetch(self, target: Bytes, source: int) -> Callable[[], None]:
        """Start a copy to the host, and return what waits for it."""
        if target.size > _MOST_PINNED_RESULT_BYTES:
            _copy(target.ctypes.data, source, target.size, self._stream)
            self._stream.synchronize()
            return lambda: None
        pinned = np.frombuffer(self._results.malloc(target.size), np.uint8, target.size)
        _copy(pinned.ctypes.data, source, target.size, self._stream)
        done = self._stream.record(cuda.Event(disable_timing=True))

        def wait() -> None:
            done.synchronize()
            staging.copy(target, pinned)

        return wait

    def _cross(self, target: int, source: Bytes, stream: Any, halves: bool) -> None:
        is_small = source.size <= _SMALL_BYTES
        lanes, size = (self._small, _SMALL_BYTES) if is_small else (self._large, _LARGE_BYTES)
        for start, _, part in _pieces(source, size, halves):
            lane, onward = next(lanes), staging.Onward(self._upload, target + start, stream.ptr)
            if status := staging.stage(lane.take(size), part, onward, halves):
                raise DeviceError(f"cuMemcpyHtoDAsync failed: status {status}")
            stream.record(lane.done)


def _pieces(source: Bytes, most: int, halves: bool) -> Iterator[tuple[int, int, Bytes]]:
    """Each piece's start and size as it arrives, and its part of the source."""
    shrinking = 2 if halves else 1
    for start in range(0, source.size // shrinking, most):
        part = source[start * shrinking : (start + most) * shrinking]
        yield start, part.size // shrinking, part


def _ring(count: int, allocate: Callable[[int], Any]) -> Iterator[_Lane]:
    return itertools.cycle([_Lane(allocate) for _ in range(count)])


def _pinned(size: int) -> Bytes:
    return np.frombuffer(cuda.PinnedMemoryPointer(cuda.PinnedMemory(size), 0), np.uint8, size)


def _copy(target: int, source: int, size: int, stream: Any) -> None:
    cuda.runtime.memcpyAsync(target, source, size, cuda.runtime.memcpyDefault, stream.ptr)
