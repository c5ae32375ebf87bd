"""Which steps must wait for which, so that the rest can share the device."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

import numpy as np

from recaffe.backends.cuda.launch import Addresses
from recaffe.graph.passes.layout import Buffer, Step
from recaffe.graph.views import View


def dependencies(
    accesses: Sequence[tuple[Sequence[View], Sequence[View]]], address: Addresses
) -> list[list[int]]:
    """Given what each step reads and writes, the fewest earlier ones that it must follow."""
    buffers: dict[Buffer, int] = {}
    rows, ends = [], []
    for number, access in enumerate(accesses):
        for is_write, views in enumerate(access):
            for view in views:
                if view.size:
                    start, owner = address(view), buffers.setdefault(view.memory, len(buffers))
                    is_part = view.size * view.item_size < view.memory.nbytes
                    end = start + view.span * view.item_size
                    rows.append((start, end, is_write, owner if is_part else -1, number))
        ends.append(len(rows))
    starts, stops, writes, wholes, numbers = np.array(rows, np.int64).reshape(-1, 5).T

    found: list[list[int]] = []
    # Bit j of ancestors[i] says that step i follows step j, directly or not.
    ancestors: list[int] = []
    for first, last in zip([0, *ends], ends, strict=False):
        clashes = np.zeros(first, bool)
        for start, stop, is_write, whole, _ in rows[first:last]:
            clash = (starts[:first] < stop) & (stops[:first] > start)
            if not is_write:
                clash &= writes[:first] > 0
            elif whole >= 0:
                # The parts of a concatenation interleave, but each element is written once.
                clash &= (wholes[:first] != whole) | (writes[:first] == 0)
            clashes |= clash
        direct, implied = [], 0
        for earlier in np.unique(numbers[:first][clashes])[::-1].tolist():
            if not implied >> earlier & 1:
                direct.append(earlier)
                implied |= ancestors[earlier] | 1 << earlier
        found.append(direct)
        ancestors.append(implied)
    return found


def delay_reuse(steps: Sequence[Step], spare_bytes: int) -> None:
    """Keep dead buffers from being used again at once, at a cost of about `spare_bytes`.

    A step that writes where another has just read must wait for it, although it needs nothing
    from it. Large buffers are let go as usual: their kernels fill the device by themselves.
    """
    last: dict[Buffer, int] = {}
    for number, step in enumerate(steps):
        last |= dict.fromkeys([v.memory for v in step.inputs + step.outputs] + step.scratch, number)
    waiting: deque[Buffer] = deque()
    held = 0
    for buffer, number in sorted(last.items(), key=lambda item: item[1]):
        if buffer.nbytes <= spare_bytes // 8:
            waiting.append(buffer)
            held += buffer.nbytes
            while held > spare_bytes:
                steps[number].scratch.append(waiting.popleft())
                held -= steps[number].scratch[-1].nbytes
    if steps:
        steps[-1].scratch += waiting
