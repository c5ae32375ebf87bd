"""NVIDIA GPUs: cuDNN and cuBLAS for the heavy ops, NVRTC for the rest, replayed as CUDA graphs."""

from __future__ import annotations

import functools
import importlib.util
import logging

from recaffe.backends.base import Backend
from recaffe.backends.cuda import driver
from recaffe.backends.cuda.libraries import INSTALL
from recaffe.errors import DeviceError


def gpu_indices() -> range:
    try:
        return range(_count())
    except DeviceError as error:
        # Whoever has both the driver and CuPy wants to know why they are of no use.
        if not isinstance(error, driver.NoDriver) and importlib.util.find_spec("cupy"):
            _warn_once(str(error))
        return range(0)


def open_device(index: int) -> Backend:
    if index >= (count := _count()):
        known = ", ".join(f"cuda:{number}" for number in range(count))
        raise DeviceError(f"there is no cuda:{index}; this machine has {known}")
    from recaffe.backends.cuda.backend import CudaBackend
    from recaffe.backends.cuda.runtime import Runtime

    return CudaBackend(Runtime(index))


@functools.cache
def _warn_once(reason: str) -> None:
    logging.getLogger(__name__).warning("CUDA is not available: %s", reason)


def _count() -> int:
    count = driver.device_count()
    if importlib.util.find_spec("cupy") is None:
        raise DeviceError(f"CUDA needs CuPy, cuDNN and cuBLAS; {INSTALL}")
    return count
