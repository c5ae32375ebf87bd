"""Back ends, and choosing one by name."""

from __future__ import annotations

import functools
import importlib
import os

from recaffe.backends.base import Backend
from recaffe.errors import DeviceError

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
    return [
        f"{kind}:{index}"
        for kind in _GPU_KINDS
        for index in importlib.import_module(f"{__name__}.{kind}").gpu_indices()
    ]


@functools.cache
def _open(kind: str, index: int) -> Backend:
    backend: Backend = importlib.import_module(f"{__name__}.{kind}").open_device(index)
    return backend
