"""Back ends, and choosing one by name."""

from __future__ import annotations

import functools
import importlib
import logging
import os

from recaffe.backends.base import Backend
from recaffe.errors import DeviceError, UsageError

# Each is a package here with `open_device(index)`. Those for GPUs, in order of preference, also
# have `gpu_indices()`, which is empty where the library or driver is missing.
_KINDS = ("cpu", "reference")
_GPU_KINDS = ("cuda", "opencl")


def select(name: str | None = None) -> Backend:
    """The back end of this name; by default that of RECAFFE_DEVICE, or else the CPU."""
    name = name or os.environ.get("RECAFFE_DEVICE") or "cpu"
    kind, _, index = name.strip().lower().partition(":")
    if kind not in _KINDS + _GPU_KINDS or (index and not (index.isdigit() and kind in _GPU_KINDS)):
        choices = ", ".join([*_KINDS, *(f"{gpu}:N" for gpu in _GPU_KINDS)])
        raise DeviceError(f"there is no device called {name!r}; choose one of {choices}")
    return _open(kind, int(index or 0))


def gpu_names() -> list[str]:
    """The devices that Caffe's GPU ids 0, 1, 2 ... stand for."""
    from recaffe.backends import cuda, opencl

    # A card that CUDA offers must not have a second number through OpenCL.
    names = [f"cuda:{index}" for index in cuda.gpu_indices()]
    return names + [f"opencl:{index}" for index in opencl.gpu_indices(with_nvidia=not names)]


def gpus_numbered(ids: str) -> list[str]:
    """The devices that a value of -gpu names."""
    names = gpu_names()
    numbers = [number.strip() for number in ids.split(",") if number]
    if ids != "all" and not (numbers and all(number.isdecimal() for number in numbers)):
        raise UsageError(f"-gpu takes numbers such as 0 or 0,1, or the word all; not {ids!r}.")
    if not names:
        raise DeviceError(
            f"-gpu {ids}: no GPU was found. Install its driver and recaffe[cuda] or "
            "recaffe[opencl], or leave out -gpu to use the CPU."
        )
    if absent := [number for number in numbers if number != "all" and int(number) >= len(names)]:
        known = ", ".join(f"{number} ({name})" for number, name in enumerate(names))
        raise DeviceError(f"-gpu {ids}: there is no GPU {absent[0]}; this machine has {known}.")
    return names if ids == "all" else [names[int(number)] for number in numbers]


def announce(name: str | None) -> None:
    """Log the device that is about to be used, as Caffe does."""
    name = select(name).name
    logging.getLogger(__name__).info("Use CPU." if name == "cpu" else f"Use device {name}.")


@functools.cache
def _open(kind: str, index: int) -> Backend:
    backend: Backend = importlib.import_module(f"{__name__}.{kind}").open_device(index)
    return backend
