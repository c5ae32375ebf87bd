"""Place buffers by liveness, so that memory whose last reader has run is used again."""

from __future__ import annotations

import bisect
from collections import defaultdict
from typing import NamedTuple

from recaffe.graph.passes.layout import Buffer, Layout, Step, elementwise_inputs

ALIGNMENT = 256


class MemoryPlan(NamedTuple):
    """A program's slots are its inputs, then one arena, then each of `lasting`."""

    arena_bytes: int
    # Outputs and constants.
    lasting: list[Buffer]


def plan_memory(layout: Layout, input_count: int) -> MemoryPlan:
    """Sets the slot and offset of every buffer."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for number, step in enumerate(layout.steps):
        for buffer in [view.memory for view in step.inputs + step.outputs] + step.scratch:
            first.setdefault(buffer, number)
            last[buffer] = number
    outputs = dict.fromkeys(view.memory for view in layout.outputs)
    lasting = [*outputs, *(b for b in first if b.constant is not None and b not in outputs)]
    for slot, buffer in enumerate(lasting, input_count + 1):
        buffer.slot = slot
    for buffer in first:
        if buffer.input is not None:
            buffer.slot = buffer.input

    # A buffer that dies where another is born, element for element, becomes that one.
    heirs: dict[Buffer, Buffer] = {}
    for number, step in enumerate(layout.steps):
        for dying, born in _overwrites(step):
            is_free = dying.slot < 0 and last[dying] == number and dying not in heirs
            if is_free and born.input is None and first[born] == number:
                heirs[dying], first[born] = born, first[dying]

    births, deaths = defaultdict(list), defaultdict(list)
    for buffer in first:
        if buffer.slot < 0 and buffer not in heirs:
            births[first[buffer]].append(buffer)
            deaths[last[buffer]].append(buffer)
    arena = _Arena()
    for number in range(len(layout.steps)):
        for buffer in births[number]:
            buffer.slot, buffer.offset = input_count, arena.take(buffer.nbytes)
        for buffer in deaths[number]:
            arena.release(buffer.offset, buffer.nbytes)
    for buffer, heir in reversed(heirs.items()):
        buffer.slot, buffer.offset = heir.slot, heir.offset
    return MemoryPlan(arena.size, lasting)


def _overwrites(step: Step) -> list[tuple[Buffer, Buffer]]:
    safe = elementwise_inputs(step.op, len(step.inputs))
    pairs = []
    for position in safe:
        source = step.inputs[position]
        uses = [(i, view) for i, view in enumerate(step.inputs) if view.memory is source.memory]
        if all(i in safe and view == source for i, view in uses):
            for output in step.outputs:
                if source[1:] == output[1:] and source.memory.nbytes == output.memory.nbytes:
                    alone = sum(view.memory is output.memory for view in step.outputs) == 1
                    pairs += [(source.memory, output.memory)] * alone
    # Each new buffer can take over only one old one.
    return [(dying, born) for born, dying in {born: dying for dying, born in pairs}.items()]


class _Arena:
    """Best fit, growing at the top."""

    def __init__(self) -> None:
        self.size = 0
        self._holes: list[tuple[int, int]] = []

    def take(self, size: int) -> int:
        size += -size % ALIGNMENT
        fitting = [hole for hole in self._holes if hole[1] - hole[0] >= size]
        if fitting:
            start, end = hole = min(fitting, key=lambda hole: hole[1] - hole[0])
            self._holes.remove(hole)
            if start + size < end:
                bisect.insort(self._holes, (start + size, end))
            return start
        at_top = self._holes and self._holes[-1][1] == self.size
        start = self._holes.pop()[0] if at_top else self.size
        self.size = start + size
        return start

    def release(self, start: int, size: int) -> None:
        end = start + size + -size % ALIGNMENT
        if end == start:
            return
        index = bisect.bisect(self._holes, (start, end))
        if index < len(self._holes) and self._holes[index][0] == end:
            end = self._holes.pop(index)[1]
        if index and self._holes[index - 1][1] == start:
            index -= 1
            start = self._holes.pop(index)[0]
        self._holes.insert(index, (start, end))
