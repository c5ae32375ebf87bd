"""The driver's errors, in our words."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import pyopencl as cl

from recaffe.backends.base import OutOfMemory
from recaffe.backends.opencl.driver import DriverError
from recaffe.errors import DeviceError

# Drivers allocate on first use, so any call may be the one to find that memory has run out.
_EXHAUSTED = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_HOST_MEMORY,
    cl.status_code.INVALID_BUFFER_SIZE,
)


@contextmanager
def explained(device: str) -> Iterator[None]:
    try:
        yield
    except (cl.Error, DriverError) as error:
        if error.code in _EXHAUSTED:
            raise OutOfMemory(
                f"{device} is out of memory ({error}). Close other programs on it, or use fp16"
            ) from None
        raise DeviceError(
            f"the driver of {device} failed ({error}). If memory is short, use a smaller batch; "
            "otherwise update the driver, or choose another device"
        ) from None
