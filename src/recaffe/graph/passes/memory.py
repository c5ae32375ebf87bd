"""Place buffers by liveness, so that memory whose last reader has run is used again."""

from __future__ import annotations

import bisect
import sys
from collections import defaultdict
from typing import NamedTuple

from recaffe.graph.passes.layout import Buffer, Layout, Step, elementwise_inputs

ALIGNMENT = 256


class MemoryPlan(NamedTuple):
    """A program's slots are its inputs, then each of `lasting`, then each part of the arena."""

    arena_bytes: list[int]
    # Outputs and constants.
    lasting: list[Buffer]


def plan_memory(layout: Layout, input_count: int, largest_part: int = sys.maxsize) -> MemoryPlan:
    """Sets the slot and offset of every buffer. One beyond `largest_part` gets a part to itself."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for number, step in enumerate(layout.steps):
        for buffer in [view.memory for view in step.inputs + step.outputs] + step.scratch:
            first.setdefault(buffer, number)
            last[buffer] = number
    outputs = dict.fromkeys(view.memory for view in layout.outputs)
    lasting = [*outputs, *(b for b in first if b.constant is not None and b not in outputs)]
    for slot, buffer in enumerate(lasting, input_count):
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
    first_slot = input_count + len(lasting)
    parts: list[_Part] = []
    for number in range(len(layout.steps)):
        for buffer in births[number]:
            part = next((x for x in parts if x.size_with(buffer.nbytes) <= largest_part), None)
            if part is None:
                parts.append(part := _Part())
            buffer.slot, buffer.offset = first_slot + parts.index(part), part.take(buffer.nbytes)
        for buffer in deaths[number]:
            parts[buffer.slot - first_slot].release(buffer.offset, buffer.nbytes)
    for buffer, heir in reversed(heirs.items()):
        buffer.slot, buffer.offset = heir.slot, heir.offset
    return MemoryPlan([part.size for part in parts], lasting)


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


class _Part:
    """One allocation of the arena: best fit, growing at the top."""

    def __init__(self) -> None:
        self.size = 0
        self._holes: list[tuple[int, int]] = []

    def size_with(self, size: int) -> int:
        """What `take(size)` would make of this part's size."""
        size += -size % ALIGNMENT
        return max(self.size, self._room(size)[0] + size)

    def take(self, size: int) -> int:
        size += -size % ALIGNMENT
        start, end = room = self._room(size)
        if start < end:
            self._holes.remove(room)
        if start + size < end:
            bisect.insort(self._holes, (start + size, end))
        self.size = max(self.size, start + size)
        return start

    def _room(self, size: int) -> tuple[int, int]:
        """The smallest hole that is large enough, or else what is free at the top."""
        if fitting := [hole for hole in self._holes if hole[1] - hole[0] >= size]:
            return min(fitting, key=lambda hole: hole[1] - hole[0])
        at_top = self._holes and self._holes[-1][1] == self.size
        return self._holes[-1] if at_top else (self.size, self.size)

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
