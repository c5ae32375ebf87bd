"""The OpenCL 1.2 back end: our own kernels, on any device. PyOpenCL loads when it is first used."""

from __future__ import annotations

from importlib.util import find_spec

from recaffe.backends.base import Backend
from recaffe.errors import DeviceError


def gpu_indices() -> list[int]:
    """Those of `device_indices` that are not CPUs, and that CUDA does not offer as well."""
    if not find_spec("pyopencl"):
        return []
    from recaffe.backends.opencl import discovery

    return [index for index, device in enumerate(discovery.devices()) if discovery.is_gpu(device)]


def device_indices() -> list[int]:
    """Raises an error that says what to do, if there are none."""
    _require_pyopencl()
    from recaffe.backends.opencl import discovery

    discovery.find(0)
    return list(range(len(discovery.devices())))


def open_device(index: int) -> Backend:
    _require_pyopencl()
    from recaffe.backends.opencl import discovery
    from recaffe.backends.opencl.backend import OpenClBackend

    return OpenClBackend(f"opencl:{index}", discovery.find(index))


def _require_pyopencl() -> None:
    if not find_spec("pyopencl"):
        raise DeviceError('OpenCL devices need PyOpenCL: pip install "recaffe[opencl]"')
