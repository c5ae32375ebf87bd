"""OpenCV's targets, as devices and precisions."""

from __future__ import annotations

import logging

import numpy as np
from numpy.typing import NDArray

from recaffe import backends
from recaffe.backends.base import Options
from recaffe.dnn.constants import (
    DNN_BACKEND_CUDA,
    DNN_BACKEND_DEFAULT,
    DNN_BACKEND_OPENCV,
    DNN_TARGET_CPU,
    DNN_TARGET_CPU_FP16,
    DNN_TARGET_CUDA,
    DNN_TARGET_CUDA_FP16,
    DNN_TARGET_OPENCL,
    DNN_TARGET_OPENCL_FP16,
)
from recaffe.errors import DeviceError

logger = logging.getLogger(__name__)

_TARGETS = {
    DNN_TARGET_CPU: ("cpu", "float32"),
    DNN_TARGET_CPU_FP16: ("cpu", "fp16"),
    DNN_TARGET_OPENCL: ("opencl", "float32"),
    DNN_TARGET_OPENCL_FP16: ("opencl", "fp16"),
    DNN_TARGET_CUDA: ("cuda", "float32"),
    DNN_TARGET_CUDA_FP16: ("cuda", "fp16"),
}
_BACKENDS = {
    DNN_BACKEND_DEFAULT: (DNN_TARGET_OPENCL, DNN_TARGET_OPENCL_FP16, DNN_TARGET_CPU),
    DNN_BACKEND_OPENCV: (DNN_TARGET_OPENCL, DNN_TARGET_OPENCL_FP16, DNN_TARGET_CPU),
    DNN_BACKEND_CUDA: (DNN_TARGET_CUDA, DNN_TARGET_CUDA_FP16),
}


def getAvailableTargets(be: int) -> NDArray[np.int32] | tuple[()]:
    """The targets of this back end for which there is a device."""
    found = [target for target in _BACKENDS.get(be, ()) if _device(target)]
    return np.array(found, np.int32) if found else ()


def device_and_precision(target: int) -> tuple[str, str]:
    """The device and precision of a target.

    As in OpenCV, what the machine lacks gives way, with a warning, to float32 or the CPU.
    """
    if not (device := _device(target)):
        logger.warning("There is no device for target %d; using the CPU.", target)
        return "cpu", "float32"
    precision = _TARGETS[target][1]
    try:
        backends.select(device).compiler(Options(precision))
    except DeviceError as error:
        logger.warning("%s; using float32.", str(error).rstrip("."))
        return device, "float32"
    return device, precision


def _device(target: int) -> str | None:
    kind = _TARGETS[target][0] if target in _TARGETS else None
    if kind is None or kind == "cpu":
        return kind
    return next((name for name in backends.gpu_names() if name.startswith(kind)), None)
