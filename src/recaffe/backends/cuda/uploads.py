"""Copies to the device that wait for nothing, through pinned memory."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from cupy import cuda
from numpy.typing import NDArray

_SMALL_BYTES, _SMALL_LANES = 64 << 10, 64
_LARGE_BYTES, _LARGE_LANES = 32 << 20, 4


class _Lane:
    """Memory for one copy at a time."""

    def __init__(self) -> None:
        self.done = cuda.Event(disable_timing=True)
        self._pinned: NDArray[np.uint8] = np.empty(0, np.uint8)
        self._landing: Any = None

    def fill(self, source: NDArray[np.uint8]) -> int:
        # This wait is also what keeps the host from running far ahead of the device.
        self.done.synchronize()
        if self._pinned.size < source.size:
            memory = cuda.PinnedMemoryPointer(cuda.PinnedMemory(source.size), 0)
            self._pinned, self._landing = np.frombuffer(memory, np.uint8, source.size), None
        self._pinned[: source.size] = source
        return self._pinned.ctypes.data

    def landing(self) -> int:
        """Device memory of the same size. It is not pooled, because two streams use it."""
        if self._landing is None:
            self._landing = cuda.Memory(self._pinned.size)
        return int(self._landing.ptr)


class Uploads:
    """Each copy takes effect in the order of `stream`."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._side = stream, cuda.Stream(non_blocking=True)
        self._small = itertools.cycle([_Lane() for _ in range(_SMALL_LANES)])
        self._large = itertools.cycle([_Lane() for _ in range(_LARGE_LANES)])

    def send(self, target: int, source: NDArray[np.uint8]) -> None:
        stream, side, copy = self._stream, self._side, cuda.runtime.memcpyAsync
        for start in range(0, source.size, _LARGE_BYTES):
            part = source[start : start + _LARGE_BYTES]
            is_large = part.size > _SMALL_BYTES
            lane = next(self._large if is_large else self._small)
            origin = lane.fill(part)
            if is_large and not stream.done:
                # Earlier work may still read the target. The bus need not wait for that.
                copy(lane.landing(), origin, part.size, cuda.runtime.memcpyDefault, side.ptr)
                origin = lane.landing()
                stream.wait_event(side.record(lane.done))
            copy(target + start, origin, part.size, cuda.runtime.memcpyDefault, stream.ptr)
            stream.record(lane.done)
