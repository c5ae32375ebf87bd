"""How many cores this process may keep busy."""

from __future__ import annotations

import contextlib
import math
import os
from pathlib import Path

from recaffe.errors import DeviceError


def thread_count() -> int:
    """RECAFFE_THREADS, or else every core that this process may use."""
    if asked := os.environ.get("RECAFFE_THREADS"):
        if not asked.isdecimal() or not 0 < int(asked) <= 1024:
            raise DeviceError(f"RECAFFE_THREADS is {asked!r}; it must be a number from 1 to 1024")
        return int(asked)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # A container sees every core of its host, but is throttled beyond its quota.
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(cores or 1, math.ceil(quota / period))
    return cores or 1
