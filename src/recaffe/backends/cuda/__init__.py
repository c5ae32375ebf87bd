"""NVIDIA GPUs: cuDNN and cuBLAS for the heavy ops, NVRTC for the rest, replayed as CUDA graphs."""

from __future__ import annotations

import functools
import importlib.util
import logging

from recaffe.backends.base import Backend
from recaffe.backends.cuda import driver
from recaffe.errors import DeviceError


def gpu_indices() -> list[int]:
    """The cards that CUDA can serve. OpenCL may serve the others."""
    try:
        obstacles = [_obstacle(index) for index in range(driver.device_count())]
    except DeviceError as error:
        # Whoever has both the driver and CuPy wants to know why they are of no use.
        if not isinstance(error, driver.NoDriver) and importlib.util.find_spec("cupy"):
            _warn_once(str(error))
        return []
    for obstacle in filter(None, obstacles):
        _warn_once(obstacle)
    return [index for index, obstacle in enumerate(obstacles) if not obstacle]


def open_device(index: int) -> Backend:
    if index >= (count := driver.device_count()):
        known = ", ".join(f"cuda:{number}" for number in range(count))
        raise DeviceError(f"there is no cuda:{index}; this machine has {known}")
    if obstacle := _obstacle(index):
        raise DeviceError(obstacle)
    from recaffe.backends.cuda.backend import CudaBackend
    from recaffe.backends.cuda.runtime import Runtime

    return CudaBackend(Runtime(index))


@functools.cache
def _warn_once(reason: str) -> None:
    logging.getLogger(__name__).warning("CUDA is not available: %s", reason)


def _obstacle(index: int) -> str | None:
    """Why CUDA cannot serve this card, if it cannot.

    A driver goes on serving cards for which CUDA's compiler no longer writes code.
    """
    from cupy.cuda import nvrtc, runtime

    facts = runtime.getDeviceProperties(index)
    capability = 10 * facts["major"] + facts["minor"]
    if capability in nvrtc.getSupportedArchs():
        return None
    is_old = capability < 75
    fix = "recaffe[cuda12] in place of recaffe[cuda]" if is_old else "a newer NVRTC"
    return (
        f"the installed CUDA cannot compile for the {facts['name'].decode()}, whose compute "
        f"capability is {capability / 10}. Install {fix}, or use the card through recaffe[opencl]"
    )
