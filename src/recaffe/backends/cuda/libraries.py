"""Finding NVIDIA's C libraries, and calling them with their statuses checked."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
from collections.abc import Mapping
from typing import Any

from recaffe.errors import DeviceError

INSTALL = 'run pip install "recaffe[cuda]", or "recaffe[cuda12]" for an older card or driver'

# A signature has a letter for each argument: an int or enum, a 64-bit size, or a pointer.
_TYPES = {"i": ctypes.c_int, "q": ctypes.c_int64, "p": ctypes.c_void_p}


class CallFailed(DeviceError):
    """A library returned a status other than success."""


class Library:
    """The functions in `signatures`, named without their `prefix`, which all return a status."""

    def __init__(
        self, path: str, prefix: str, signatures: Mapping[str, str], describe: str | None = None
    ) -> None:
        self.raw = ctypes.CDLL(path)
        self._prefix, self._describe = prefix, describe
        self._functions = {name: getattr(self.raw, prefix + name) for name in signatures}
        for name, letters in signatures.items():
            self._functions[name].argtypes = [_TYPES[letter] for letter in letters]

    def call(self, name: str, *arguments: Any) -> None:
        if status := self._functions[name](*arguments):
            raise CallFailed(f"{self._prefix}{name} failed: {self._explained(status)}")

    def create(self, name: str, *after: Any, before: tuple[Any, ...] = ()) -> int:
        """Call a function that returns a handle through a pointer."""
        handle = ctypes.c_void_p()
        self.call(name, *before, ctypes.byref(handle), *after)
        return handle.value or 0

    def _explained(self, status: int) -> str:
        if self._describe is None:
            return f"status {status}"
        describe = getattr(self.raw, self._prefix + self._describe)
        describe.restype = ctypes.c_char_p
        return str(describe(status).decode())


def cuda_major() -> int:
    """The major version of the CUDA whose libraries are installed."""
    if importlib.util.find_spec("cupy") is None:
        raise DeviceError(f"CUDA needs CuPy, cuDNN and cuBLAS; {INSTALL}")
    find("nvrtc")
    from cupy.cuda import nvrtc

    return int(nvrtc.getVersion()[0])


@functools.cache
def find(name: str) -> str:
    """The path of a library, from its wheel or a toolkit, with all that it needs loaded."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return str(load_nvidia_dynamic_lib(name).abs_path)
    except (ImportError, RuntimeError) as error:
        raise DeviceError(f"NVIDIA's {name} library cannot be loaded; {INSTALL}") from error
