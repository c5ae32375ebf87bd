"""Finding OpenCL devices, and the reason when there are none."""

from __future__ import annotations

import contextlib
import functools
import glob
import os

import pyopencl as cl

from recaffe.errors import DeviceError

# A word of each platform's name, and the library that provides it.
_DRIVERS = {
    "NVIDIA": "libnvidia-opencl.so.1",
    "AMD": "libamdocl64.so",
    "Intel": "libigdrcl.so",
    "rusticl": "libRusticlOpenCL.so.1",
    "Portable": "libpocl.so.2",
}
_LIBRARY_FOLDERS = (
    "/usr/lib*",
    "/usr/lib/*-linux-gnu",
    "/usr/lib/*-linux-gnu/intel-opencl",
    "/usr/local/nvidia/lib64",
    "/opt/rocm/lib",
)


@functools.cache
def devices() -> list[cl.Device]:
    """Every OpenCL device. GPUs come first, so `opencl:0` is one if the machine has any."""
    found: list[cl.Device] = []
    for platform in _platforms():
        with contextlib.suppress(cl.Error):
            found += platform.get_devices()
    # A driver that is registered twice offers each of its devices twice.
    return sorted(dict.fromkeys(found), key=lambda device: not is_gpu(device))


def is_gpu(device: cl.Device) -> bool:
    return bool(device.type & cl.device_type.GPU) and not device.type & cl.device_type.CPU


def find(index: int) -> cl.Device:
    found = devices()
    if index < len(found):
        return found[index]
    known = ", ".join(f"opencl:{n} ({device.name.strip()})" for n, device in enumerate(found))
    raise DeviceError(
        " ".join([f"there is no opencl:{index}; this machine has {known or 'none'}.", *obstacles()])
    )


def obstacles() -> list[str]:
    advice = _unregistered_drivers()
    if advice or devices():
        return advice
    if names := [platform.name for platform in _platforms()]:
        return [
            f"The OpenCL driver ({', '.join(names)}) sees no device. Check that this user may open "
            "the GPU (on Linux, the groups render and video), and that a container was given it."
        ]
    return [
        "No OpenCL driver is installed. Install your GPU's: on Debian and Ubuntu, "
        "intel-opencl-icd, mesa-opencl-icd or nvidia-opencl-icd. pocl-opencl-icd runs on the CPU."
    ]


def _unregistered_drivers() -> list[str]:
    """What to do about each driver that is on the disk, but that the loader does not offer."""
    offered = " ".join(platform.name for platform in _platforms())
    own = [glob.escape(p) for p in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if p]
    vendors = os.environ.get("OCL_ICD_VENDORS") or "/etc/OpenCL/vendors"
    advice = []
    for word, library in _DRIVERS.items():
        paths = [
            p for folder in (*own, *_LIBRARY_FOLDERS) for p in glob.glob(f"{folder}/{library}")
        ]
        if paths and word not in offered:
            advice.append(
                f"The driver {paths[0]} is installed, but is not registered or found no device. "
                f"To register it, write its path into {vendors}/{word.lower()}.icd, or into such "
                "a file in a folder that OCL_ICD_VENDORS names."
            )
    return advice


def _platforms() -> list[cl.Platform]:
    try:
        return list(cl.get_platforms())
    except cl.Error:
        return []
