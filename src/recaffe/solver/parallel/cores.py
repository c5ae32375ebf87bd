"""Dividing a machine's cores among the ranks on it."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path


def allowed() -> list[int]:
    """The processors that this process may use, with each core's hardware threads together."""
    if not hasattr(os, "sched_getaffinity"):
        return list(range(os.cpu_count() or 1))
    return sorted(os.sched_getaffinity(0), key=lambda cpu: (_first_sibling(cpu), cpu))


def share(masks: Sequence[list[int]], index: int) -> list[int]:
    """One rank's processors, given those that each rank on the machine is allowed.

    A launcher that binds its ranks has done the dividing, and their masks then differ.
    """
    mask = masks[index]
    count, place = masks.count(mask), masks[:index].count(mask)
    # Ranks wait for the slowest, so an uneven share would gain nothing.
    each = max(len(mask) // count, 1)
    start = place * each % len(mask)
    return mask[start : start + each]


def claim(processors: Sequence[int]) -> None:
    """Keep to these, unless RECAFFE_THREADS has decided. Call it before opening a back end."""
    if os.environ.get("RECAFFE_THREADS"):
        return
    os.environ["RECAFFE_THREADS"] = str(len(processors))
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, processors)


def _first_sibling(cpu: int) -> int:
    try:
        text = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return cpu
    return min(map(int, re.findall(r"\d+", text)), default=cpu)
