"""The NVIDIA driver: whether it can serve us, and the few calls of it that CuPy lacks."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Sequence

from recaffe.backends.cuda.libraries import CallFailed, Library, cuda_major
from recaffe.errors import DeviceError

_FILE = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
# The first driver that runs each major version of CUDA.
_FIRST_DRIVERS = {12: 525, 13: 580}
_STREAM_SET_CAPTURE_DEPENDENCIES = 1
_EVENT_RECORD_EXTERNAL = 1

# What every driver has, however old.
FIRST_SIGNATURES = {"Init": "i", "DriverGetVersion": "p", "DeviceGetCount": "p"}
SIGNATURES = {
    "StreamGetCaptureInfo_v2": "pppppp",
    "StreamUpdateCaptureDependencies": "ppqi",
    "EventRecordWithFlags": "ppi",
    "MemcpyHtoDAsync_v2": "ppqp",
}


class NoDriver(DeviceError):
    """NVIDIA's driver is not installed, so the machine probably has none of its cards."""


def device_count() -> int:
    """How many GPUs the driver offers. If there is none, the error says why."""
    try:
        library = Library(_FILE, "cu", FIRST_SIGNATURES)
    except OSError:
        raise NoDriver(
            f"CUDA needs NVIDIA's driver, and there is no {_FILE}. Install driver 580 or later; "
            "in a container, start it with --gpus all"
        ) from None
    version, count = ctypes.c_int(), ctypes.c_int()
    library.call("DriverGetVersion", ctypes.byref(version))
    major, minor = divmod(version.value // 10, 100)
    if major < (needed := max(cuda_major() if major >= 12 else 0, 12)):
        instead = "recaffe[cuda12] in place of recaffe[cuda]" if major == 12 else "recaffe[opencl]"
        raise DeviceError(
            f"the NVIDIA driver is too old: it supports CUDA {major}.{minor}, and {needed} is "
            f"needed. Install driver {_FIRST_DRIVERS.get(needed, 580)} or later, or use {instead}"
        )
    try:
        library.call("Init", 0)
        library.call("DeviceGetCount", ctypes.byref(count))
    except CallFailed as error:
        raise DeviceError(
            f"the NVIDIA driver offers no GPU ({error}). Check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES, and restart the machine if the driver has just been updated"
        ) from None
    return count.value


@functools.cache
def _library() -> Library:
    return Library(_FILE, "cu", SIGNATURES)


def upload_function() -> int:
    """The address of the C function that starts a copy from pinned memory to the device."""
    return ctypes.cast(_library().raw.cuMemcpyHtoDAsync_v2, ctypes.c_void_p).value or 0


def captured_last(stream: int) -> list[int]:
    """The nodes of the graph under capture that the stream's next launch would wait for."""
    status, nodes, count = ctypes.c_int(), ctypes.POINTER(ctypes.c_void_p)(), ctypes.c_size_t()
    results = ctypes.byref(status), None, None, ctypes.byref(nodes), ctypes.byref(count)
    _library().call("StreamGetCaptureInfo_v2", stream, *results)
    return [nodes[index] for index in range(count.value)]


def capture_after(stream: int, nodes: Sequence[int]) -> None:
    """Make the stream's next launch wait for these nodes alone."""
    array = (ctypes.c_void_p * len(nodes))(*nodes) if nodes else None
    flags = _STREAM_SET_CAPTURE_DEPENDENCIES
    _library().call("StreamUpdateCaptureDependencies", stream, array, len(nodes), flags)


def capture_timestamp(stream: int, event: int) -> None:
    """Record `event` whenever the graph under capture runs, so that the host can read its time."""
    _library().call("EventRecordWithFlags", event, stream, _EVENT_RECORD_EXTERNAL)
