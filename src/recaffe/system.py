"""The limits and facts that Linux and macOS keep, and Python's library does not report."""

from __future__ import annotations

import contextlib
import ctypes
import re
from pathlib import Path, PurePosixPath

_CONTROL_GROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def cpu_quota() -> float | None:
    """How many processors' time the container or service may use, if that is limited."""
    pairs = [numbers_in(folder / "cpu.max") for folder in _control_groups("")]
    pairs += [
        numbers_in(folder / "cpu.cfs_quota_us") + numbers_in(folder / "cpu.cfs_period_us")
        for folder in _control_groups("cpu")
    ]
    # No limit is "max" in version 2, and -1 in version 1.
    return min((p[0] / p[1] for p in pairs if len(p) == 2 and p[0] > 0), default=None)


def memory_limit() -> int | None:
    """How many bytes the container or service may hold, if that is limited."""
    files = [folder / "memory.max" for folder in _control_groups("")]
    files += [folder / "memory.limit_in_bytes" for folder in _control_groups("memory")]
    return min((limit for file in files for limit in numbers_in(file)), default=None)


def numbers_in(path: Path) -> list[int]:
    """The integers in one of Linux's small files, or none if the file is absent."""
    try:
        return [int(word) for word in re.findall(r"(?<!\d)-?\d+", path.read_text())]
    except OSError:
        return []


def sysctl(name: bytes) -> int:
    """One of macOS's numbers, or 0 if it has none of this name."""
    value, length = ctypes.c_uint64(0), ctypes.c_size_t(8)
    arguments = ctypes.byref(value), ctypes.byref(length), None, ctypes.c_size_t(0)
    ctypes.CDLL(None).sysctlbyname(name, *arguments)
    return value.value


def _control_groups(controller: str) -> list[Path]:
    """This process's group and those above it, since each may set a limit.

    Version 1 has a tree for each `controller`; version 2 has one, whose name is empty.
    """
    own = PurePosixPath()
    with contextlib.suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                own = PurePosixPath(path.lstrip("/"))
    return [_CONTROL_GROUPS / controller / group for group in (own, *own.parents)]
