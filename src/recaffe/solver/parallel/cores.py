"""Dividing a machine's cores among the ranks on it."""

from __future__ import annotations

import os
from collections.abc import Sequence

from recaffe.cores import within_quota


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


def claim(processors: Sequence[int], ranks: int) -> None:
    """Keep this process to these processors, and to one rank's part of any quota.

    RECAFFE_THREADS overrides it. Call it before opening a back end.
    """
    if os.environ.get("RECAFFE_THREADS"):
        return
    os.environ["RECAFFE_THREADS"] = str(within_quota(len(processors), ranks))
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, processors)
