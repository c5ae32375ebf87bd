"""Which steps must wait for which, so that the rest can share the device."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from recaffe.backends.cuda.launch import Addresses
from recaffe.graph.passes.layout import Buffer, Step
from recaffe.graph.views import View

# A step's inputs, its outputs and its scratch.
Access = tuple[Sequence[View], Sequence[View], Sequence[View]]

# The driver's cost for each branch of a graph outgrows the gain in longer programs.
_MOST_FREE_STEPS = 150
# A step that moves more than this fills the device by itself.
LARGE_STEP_BYTES = 8 << 20
_SMALL_BUFFER_BYTES = 5 << 20


def dependencies(accesses: Sequence[Access], address: Addresses) -> list[list[int]]:
    """For each step, the fewest earlier ones that it must follow.

    A short program branches freely. A long one runs in two lanes: what lies on a path from one
    large step to another, and beside it the rest, such as the weights' casts and gradients.
    """
    after = _without_implied(_clashes(accesses, address))
    if len(after) <= _MOST_FREE_STEPS:
        return after
    sizes = [sum(v.size * v.item_size for v in [*reads, *writes]) for reads, writes, _ in accesses]
    is_large = [size > LARGE_STEP_BYTES for size in sizes]
    sources = _sources(accesses)
    follows_large, leads_to_large = is_large.copy(), [False] * len(after)
    for number, earlier in enumerate(sources):
        follows_large[number] |= any(follows_large[other] for other in earlier)
    for number in reversed(range(len(after))):
        for other in sources[number]:
            leads_to_large[other] |= is_large[number] or leads_to_large[number]
    last_in_lane: dict[bool, int] = {}
    for number, earlier in enumerate(after):
        lane = follows_large[number] and leads_to_large[number]
        earlier += [last_in_lane[lane]] if lane in last_in_lane else []
        last_in_lane[lane] = number
    return _without_implied(after)


def _sources(accesses: Sequence[Access]) -> list[list[int]]:
    """For each step, those that wrote what it reads."""
    writers: dict[Buffer, list[int]] = {}
    found = []
    for number, (inputs, outputs, _) in enumerate(accesses):
        found.append([other for view in inputs for other in writers.get(view.memory, ())])
        for view in outputs:
            writers.setdefault(view.memory, []).append(number)
    return found


def _clashes(accesses: Sequence[Access], address: Addresses) -> Iterator[list[int]]:
    buffers: dict[Buffer, int] = {}
    rows, ends = [], []
    for number, (inputs, outputs, scratch) in enumerate(accesses):
        for is_write, views in enumerate((inputs, [*outputs, *scratch])):
            for view in views:
                if view.size:
                    start, owner = address(view), buffers.setdefault(view.memory, len(buffers))
                    is_part = view.size * view.item_size < view.memory.nbytes
                    end = start + view.span * view.item_size
                    rows.append((start, end, is_write, owner if is_part else -1, number))
        ends.append(len(rows))
    starts, stops, writes, wholes, numbers = np.array(rows, np.int64).reshape(-1, 5).T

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
        yield np.unique(numbers[:first][clashes]).tolist()


def _without_implied(after: Iterable[list[int]]) -> list[list[int]]:
    found: list[list[int]] = []
    # Bit j of ancestors[i] says that step i follows step j, directly or not.
    ancestors: list[int] = []
    for earlier in after:
        direct, implied = [], 0
        for other in sorted(earlier, reverse=True):
            if not implied >> other & 1:
                direct.append(other)
                implied |= ancestors[other] | 1 << other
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
        if buffer.nbytes <= _SMALL_BUFFER_BYTES:
            waiting.append(buffer)
            held += buffer.nbytes
            while held > spare_bytes:
                steps[number].scratch.append(waiting.popleft())
                held -= steps[number].scratch[-1].nbytes
    if steps:
        steps[-1].scratch += waiting
