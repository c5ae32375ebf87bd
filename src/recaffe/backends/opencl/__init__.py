"""The OpenCL 1.2 back end: our own kernels, on any device. PyOpenCL loads when it is first used."""

from __future__ import annotations

from importlib.util import find_spec

from recaffe.backends.base import Backend
from recaffe.errors import DeviceError

_INSTALL = 'OpenCL devices need PyOpenCL: pip install "recaffe[opencl]"'


def device_indices() -> range:
    if not find_spec("pyopencl"):
        return range(0)
    from recaffe.backends.opencl import discovery

    return range(len(discovery.devices()))


def gpu_indices(*, with_nvidia: bool = True) -> list[int]:
    """The devices that are GPUs."""
    if not device_indices():
        return []
    from recaffe.backends.opencl import discovery, hardware

    return [
        index
        for index, device in enumerate(discovery.devices())
        if discovery.is_gpu(device) and (with_nvidia or device.vendor_id != hardware.NVIDIA)
    ]


def obstacles() -> list[str]:
    """Why there may be fewer devices than the machine has, and what to do."""
    if not find_spec("pyopencl"):
        return [_INSTALL]
    from recaffe.backends.opencl import discovery

    return discovery.obstacles()


def open_device(index: int) -> Backend:
    if not find_spec("pyopencl"):
        raise DeviceError(_INSTALL)
    from recaffe.backends.opencl import discovery
    from recaffe.backends.opencl.backend import OpenClBackend

    return OpenClBackend(f"opencl:{index}", discovery.find(index))
