"""Cutting long launches short. Windows resets a GPU that is busy with one for two seconds.

Work is counted in flops, and a byte that is moved counts for the flops that take as long.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from recaffe.backends.gpu.kernel import Launch
from recaffe.graph.ops import Shape
from recaffe.graph.views import View

# As on a GPU of 0.4 TFLOP/s beside one channel of DDR3.
_FLOPS_A_BYTE = 32
# These only move data, for the products of their step.
_AUXILIARIES = ("winograd", "total")


class Box(NamedTuple):
    """Some of a launch's work-groups."""

    start: Shape
    counts: Shape


def work(launch: Launch, step_flops: int) -> int:
    """An upper bound on a launch's work, in FLOPs."""
    moved = sum(min(x.size, x.span) * x.item_size for x in launch.arguments if isinstance(x, View))
    return moved * _FLOPS_A_BYTE + (0 if launch.label in _AUXILIARIES else step_flops)


def boxes(groups: Shape, whole_work: int, most_work: float) -> list[Box]:
    """All of `groups`, in boxes that each do up to `most_work`, or are a single group."""
    if whole_work <= most_work:
        return [Box((0, 0, 0), groups)] if all(groups) else []
    room, sides = int(math.prod(groups) * most_work / whole_work), []
    for count in groups:
        sides.append(max(min(count, room), 1))
        room //= sides[-1]
    spans = [
        [(start, min(side, count - start)) for start in range(0, count, side)]
        for count, side in zip(groups, sides, strict=True)
    ]
    return [Box(*zip(*span, strict=True)) for span in itertools.product(*spans)]
