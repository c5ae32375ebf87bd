"""Kernels through OpenCL's C interface, for the calls that a plan makes thousands of times.

PyOpenCL generates Python code for each kernel object, takes tens of microseconds over a scalar
argument, and asks the driver for an event with every launch.
"""

from __future__ import annotations

import ctypes
import sys
import weakref
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int32, c_size_t, c_uint32, c_void_p
from typing import Any

import numpy as np
import pyopencl as cl

# A symbol is sought in a library's dependencies too, except on Windows.
_library = ctypes.CDLL("OpenCL.dll" if sys.platform == "win32" else cl._cl.__file__)


def _function(name: str, *parameters: Any, result: Any = c_int32) -> Callable[..., Any]:
    return ctypes.CFUNCTYPE(result, *parameters)((name, _library))


_create = _function("clCreateKernel", c_void_p, c_char_p, c_void_p, result=c_void_p)
_release = _function("clReleaseKernel", c_void_p)
_set_argument = _function("clSetKernelArg", c_void_p, c_uint32, c_size_t, c_char_p)
_group_info = _function(
    "clGetKernelWorkGroupInfo", c_void_p, c_void_p, c_uint32, c_size_t, c_void_p, c_void_p
)
_device_info = _function("clGetDeviceInfo", c_void_p, c_uint32, c_size_t, c_void_p, c_void_p)
enqueue = _function(
    "clEnqueueNDRangeKernel", *[c_void_p] * 2, c_uint32, *[c_void_p] * 3, c_uint32, *[c_void_p] * 2
)
flush = _function("clFlush", c_void_p)


class DriverError(Exception):
    """A direct call of the driver failed. Like PyOpenCL's errors, it has the driver's `code`."""

    def __init__(self, routine: str, code: int) -> None:
        name = cl.status_code.to_string(code, "status %d")  # type: ignore[operator]
        super().__init__(f"{routine} failed: {name}")
        self.code = code


def check(routine: str, code: int) -> None:
    if code:
        raise DriverError(routine, code)


def device_words(device: cl.Device, name: int) -> list[int]:
    """The answer to a query of the device, which is a bit field or a few sizes."""
    words, size = (ctypes.c_uint64 * 16)(), c_size_t()
    status = _device_info(device.int_ptr, name, ctypes.sizeof(words), words, byref(size))
    check("clGetDeviceInfo", status)
    return list(words[: size.value // 8])


class KernelObject:
    """One kernel of a built program, with arguments that stay set between launches."""

    def __init__(self, program: cl.Program, name: str) -> None:
        status = c_int32()
        self.handle: int = _create(program.int_ptr, name.encode(), byref(status))
        check("clCreateKernel", status.value)
        weakref.finalize(self, _release, self.handle).atexit = False

    def set_scalar(self, number: int, value: np.generic) -> None:
        self._set(number, value.tobytes())

    def set_pointer(self, number: int, buffer: cl.Buffer, distance: int) -> None:
        """Set a pointer, which is two arguments: a buffer, and the bytes from its start."""
        self._set(number, bytes(c_void_p(buffer.int_ptr)))
        self._set(number + 1, bytes(ctypes.c_uint64(distance)))

    def largest_group(self, device: cl.Device) -> int:
        """The work-items that a group of this kernel may have, given its need for registers."""
        size, name = c_size_t(), cl.kernel_work_group_info.WORK_GROUP_SIZE
        room = ctypes.sizeof(size)
        status = _group_info(self.handle, device.int_ptr, name, room, byref(size), None)
        check("clGetKernelWorkGroupInfo", status)
        return size.value

    def _set(self, number: int, value: bytes) -> None:
        check("clSetKernelArg", _set_argument(self.handle, number, len(value), value))
