"""What the operating system knows of this processor, and LLVM does not."""

from __future__ import annotations

import ctypes
import sys
from pathlib import Path

from recaffe.system import sysctl

_AT_HWCAP, _AT_HWCAP2 = 16, 26
_LINUX_BITS = {"dotprod": (_AT_HWCAP, 20), "i8mm": (_AT_HWCAP2, 13), "bf16": (_AT_HWCAP2, 14)}
_MACOS_NAMES = {"dotprod": b"FEAT_DotProd", "i8mm": b"FEAT_I8MM", "bf16": b"FEAT_BF16"}
_PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE = 43
_LINUX_CACHE_SIZE = Path("/sys/devices/system/cpu/cpu0/cache/index2/size")


def arm_features() -> list[str]:
    """The optional instructions that kernels can use on 64-bit Arm, by LLVM's names."""
    if sys.platform == "win32":
        is_present = ctypes.windll.kernel32.IsProcessorFeaturePresent
        return ["dotprod"] if is_present(_PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE) else []
    if sys.platform == "darwin":
        return [name for name, key in _MACOS_NAMES.items() if sysctl(b"hw.optional.arm." + key)]
    if sys.platform != "linux":
        return []
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    return [name for name, (key, bit) in _LINUX_BITS.items() if getauxval(key) >> bit & 1]


def second_level_bytes() -> int:
    """The size of a core's second-level cache, or 0 where that is not known."""
    if sys.platform == "darwin":
        return sysctl(b"hw.l2cachesize")
    if not _LINUX_CACHE_SIZE.is_file():
        return 0
    return int(_LINUX_CACHE_SIZE.read_text().strip().removesuffix("K")) << 10
