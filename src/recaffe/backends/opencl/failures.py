"""The driver's errors, in our words."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import pyopencl as cl

from recaffe.errors import DeviceError

LESS_MEMORY = (
    "Use a smaller batch, and raise iter_size by the same factor to train as before; use the "
    "precision fp16; or close other programs that use the device"
)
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
    except cl.Error as error:
        if error.code in _EXHAUSTED:
            raise DeviceError(f"{device} is out of memory ({error}). {LESS_MEMORY}") from None
        raise DeviceError(
            f"the driver of {device} failed ({error}). If memory is short, use a smaller batch; "
            "otherwise update the driver, or choose another device"
        ) from None
