"""Device buffers, and a count of them, since OpenCL cannot say how much memory is free."""

from __future__ import annotations

import ctypes
import gc
import itertools
import mmap
import weakref
from typing import Any

import pyopencl as cl
from numpy.typing import NDArray

from recaffe.backends.base import OutOfMemory
from recaffe.backends.opencl.failures import explained
from recaffe.backends.opencl.hardware import Hardware

_WIDEST_LOAD_BYTES = 16
# Less is copied in about the time that a driver takes to pin pages.
_LEAST_SHARED_BYTES = 1 << 20

_serials = itertools.count()


class DeviceMemory:
    """An allocation: `nbytes` of a buffer, from `start`."""

    __slots__ = ("__weakref__", "buffer", "nbytes", "serial", "start")

    def __init__(self, buffer: cl.Buffer, nbytes: int, start: int = 0) -> None:
        self.buffer, self.start, self.nbytes = buffer, start, nbytes
        # Tells allocations apart without keeping them alive.
        self.serial = next(_serials)


class Allocator:
    def __init__(self, name: str, context: cl.Context, hardware: Hardware) -> None:
        self._name, self._context = name, context
        self.total, self._largest = hardware.memory_bytes, hardware.largest_buffer
        place = cl.mem_flags.ALLOC_HOST_PTR if hardware.shares_memory else 0
        self._flags = cl.mem_flags.READ_WRITE | place
        self.used = 0

    def allocate(self, size: int) -> DeviceMemory:
        if self.used + size > self.total:
            gc.collect()
        if self.used + size > self.total:
            raise OutOfMemory(
                f"{self._name} is out of memory: {size / 2**20:,.0f} MiB more were needed, with "
                f"{self.used / 2**20:,.0f} of its {self.total / 2**20:,.0f} MiB in use. "
                "The precision fp16 needs less",
                self.used + size,
                self.total,
            )
        if size > self._largest:
            raise OutOfMemory(
                f"{self._name} allows {self._largest / 2**20:,.0f} MiB in one buffer, and one "
                f"blob or weight needs {size / 2**20:,.0f}. The precision fp16 needs less",
                size,
                self._largest,
            )
        with explained(self._name):
            memory = DeviceMemory(cl.Buffer(self._context, self._flags, max(size, 1)), size)
        self.used += size
        weakref.finalize(memory, self._release, size).atexit = False
        return memory

    def share(self, array: NDArray[Any]) -> DeviceMemory | None:
        """The array's own memory, for kernels to read. The caller keeps the array alive."""
        address, size = array.ctypes.data, array.nbytes
        # Drivers would copy anything but whole pages.
        before, after = address % mmap.PAGESIZE, -(address + size) % mmap.PAGESIZE
        is_usable = array.flags.c_contiguous and address % _WIDEST_LOAD_BYTES == 0
        if not is_usable or size < _LEAST_SHARED_BYTES or before + size + after > self._largest:
            return None
        pages = (ctypes.c_uint8 * (before + size + after)).from_address(address - before)
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.USE_HOST_PTR
        with explained(self._name):
            return DeviceMemory(cl.Buffer(self._context, flags, hostbuf=pages), size, before)

    def _release(self, size: int) -> None:
        self.used -= size
