"""CUDA source to machine code, through NVRTC and the disk cache. Needs no GPU."""

from __future__ import annotations

from cupy.cuda import nvrtc

from recaffe import cache
from recaffe.backends.cuda.libraries import find
from recaffe.backends.cuda.tensor_cores.instructions import has_warpgroups
from recaffe.errors import DeviceError


def version() -> str:
    # CuPy would load it too, but without saying what to install.
    find("nvrtc")
    return ".".join(map(str, nvrtc.getVersion()))


def machine_code(source: str, capability: int) -> bytes:
    """A cubin for a compute capability such as 90. Other threads run meanwhile."""
    # Instructions that later cards lack need the suffix.
    options = [
        f"--gpu-architecture=sm_{capability}{'a' * has_warpgroups(capability)}",
        "--std=c++17",
        "--disable-warnings",
    ]
    key = f"NVRTC {version()} {options}\n{source}"
    code = cache.load("cuda", key)
    if code is None:
        code = _compile(source, options)
        cache.store("cuda", key, code)
    return code


def _compile(source: str, options: list[str]) -> bytes:
    program = nvrtc.createProgram(source, "recaffe.cu", [], [])
    try:
        nvrtc.compileProgram(program, options)
        return bytes(nvrtc.getCUBIN(program))
    except nvrtc.NVRTCError as error:
        raise DeviceError(f"{error}\n{nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)
