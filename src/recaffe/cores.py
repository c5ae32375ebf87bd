"""How many cores this process may keep busy, and which. Whatever starts threads asks here."""

from __future__ import annotations

import functools
import math
import os
import sys
from pathlib import Path

from recaffe import system
from recaffe.errors import DeviceError

_PROCESSORS = Path("/sys/devices/system/cpu")


def thread_count() -> int:
    """RECAFFE_THREADS, or else one for each usable processor, within the quota."""
    if asked := os.environ.get("RECAFFE_THREADS"):
        if not asked.isdecimal() or not 0 < int(asked) <= 1024:
            raise DeviceError(f"RECAFFE_THREADS is {asked!r}; it must be a number from 1 to 1024")
        return int(asked)
    return within_quota(len(usable_processors()))


def within_quota(threads: int, processes: int = 1) -> int:
    """Limit `threads` to one process's share of the CPU quota.

    A container sees every core of its host, but is throttled beyond its quota.
    """
    quota = system.cpu_quota()
    return threads if quota is None else min(threads, max(math.ceil(quota) // processes, 1))


def usable_processors() -> list[int]:
    """The processors that this process should use, with each core's hardware threads together.

    Cores of less than half the best speed are left out: every layer ends with its slowest task.
    """
    if sys.platform == "darwin":
        # Apple's efficiency cores are such. Intel's Macs have no levels.
        return list(range(system.sysctl(b"hw.perflevel0.logicalcpu") or os.cpu_count() or 1))
    allowed = _affinity()
    best = max(map(_speed, allowed))
    fast = [number for number in allowed if 2 * _speed(number) >= best]
    return sorted(fast, key=lambda number: (_first_sibling(number), number))


def _affinity() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    import psutil

    return set(psutil.Process().cpu_affinity())


@functools.cache
def _speed(number: int) -> int:
    """Linux's rating, in which the fastest kind of core has 1,024."""
    return min(system.numbers_in(_PROCESSORS / f"cpu{number}/cpu_capacity"), default=1024)


@functools.cache
def _first_sibling(number: int) -> int:
    siblings = _PROCESSORS / f"cpu{number}/topology/thread_siblings_list"
    return min(system.numbers_in(siblings), default=number)
