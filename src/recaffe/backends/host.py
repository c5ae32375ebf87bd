"""Memory for the back ends that compute in this process."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe import system
from recaffe.backends.base import Backend, Memory
from recaffe.errors import DeviceError
from recaffe.graph.views import View

_ALIGNMENT = 64
# Kernels may read, but never use, a few vectors past the last element.
SLACK = 512


class HostMemory:
    __slots__ = ("address", "bytes", "nbytes")

    def __init__(self, size: int) -> None:
        try:
            raw = np.zeros(size + _ALIGNMENT + SLACK, np.uint8)
        except (MemoryError, ValueError):
            raise DeviceError(
                f"out of memory: {size / 2**30:.1f} GiB more were needed. Use a smaller batch, "
                "and raise iter_size by the same factor to train as before"
            ) from None
        start = raw.ctypes.data
        skipped = -start % _ALIGNMENT
        self.bytes = raw[skipped:]
        self.address: int = start + skipped
        self.nbytes = size


def as_array(view: View) -> NDArray[Any]:
    """The view's own elements. NumPy has no bfloat16, so those come as uint16."""
    item = view.item_size
    dtype = "uint16" if view.dtype == "bfloat16" else view.dtype
    offset = view.offset * item if view.size else 0
    return np.ndarray(
        view.shape, dtype, view.memory.bytes, offset, [s * item for s in view.strides]
    )


class HostBackend(Backend):
    def allocate(self, size: int) -> HostMemory:
        return HostMemory(size)

    def memory(self) -> Memory:
        import psutil

        ram = psutil.virtual_memory()
        available, total = ram.available, ram.total
        # Windows cannot count its swap where performance counters are switched off.
        with contextlib.suppress(RuntimeError, OSError):
            swap = psutil.swap_memory()
            available, total = available + swap.free, total + swap.total
        total = min(total, system.memory_limit() or total)
        return Memory(min(available, total), total)

    def upload(self, target: View, source: NDArray[Any]) -> None:
        as_array(target)[...] = source

    def download(self, source: View, target: NDArray[Any]) -> None:
        array = as_array(source)
        if source.dtype == "bfloat16":
            array = (array.astype(np.uint32) << 16).view(np.float32)
        target[...] = array
