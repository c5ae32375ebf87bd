"""A plan and the copies out of it as one native call, which reads the caller's arrays in place.

Python that runs between passes finds its caches cold and holds the GIL, so with many callers it
limits their total rate.
"""

from __future__ import annotations

import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe.backends.base import address_of
from recaffe.backends.cpu.schedule import Schedule
from recaffe.backends.cpu.table import Table
from recaffe.backends.cpu.team import ThreadPool
from recaffe.backends.cpu.transfers import copying_table
from recaffe.backends.host import SLACK, as_array
from recaffe.graph.views import View


class CpuDirectCall:
    """Runs a schedule on `slots`, with arrays in the place of those numbered in `fed`."""

    def __init__(
        self,
        pool: ThreadPool,
        schedule: Schedule,
        slots: Sequence[View],
        fed: Sequence[int],
        fetched: Sequence[View],
    ) -> None:
        self._pool, self._schedule, self._fed, self._fetched = pool, schedule, fed, fetched
        # The tables have only addresses, so this keeps the memory alive.
        self._slots = slots
        self._bases = [address_of(view) for view in slots]
        self._copies = [(as_array(slots[number]), self._bases[number]) for number in fed]
        self._tables: dict[Table, _Joined] = {}

    def __call__(self, arrays: Sequence[NDArray[Any]]) -> list[NDArray[np.float32]]:
        source, threads = self._schedule.choose(self._pool)
        joined = self._tables.get(source) or self._join(source, threads)
        results = [np.empty(view.shape, np.float32) for view in self._fetched]
        addresses = [array.ctypes.data for array in (*arrays, *results)]
        for number, array in enumerate(arrays):
            # Kernels read a little past their operands, where the next page may not exist.
            if -(addresses[number] + array.nbytes) % mmap.PAGESIZE < SLACK:
                copy, addresses[number] = self._copies[number]
                copy[...] = array
        joined.point_at(addresses)
        self._pool.run(joined.address, joined.count, joined.scratch_bytes, threads)
        return results

    def _join(self, source: Table, threads: int) -> _Joined:
        jit, machine = self._schedule.jit, self._schedule.machine._replace(threads=threads)
        parts = [(source, self._bases, self._fed)]
        for view in self._fetched:
            parts.append((copying_table(jit, machine, view), [address_of(view), 0], [1]))
        self._tables[source] = _Joined(parts)
        return self._tables[source]


class _Joined:
    """Tables to be run in turn. Each has its slots' addresses, and the slots that change."""

    def __init__(self, parts: Sequence[tuple[Table, Sequence[int], Sequence[int]]]) -> None:
        self._bound = [table.bound(bases) for table, bases, _ in parts]
        launches = []
        # For each changing slot: a table's words, and the position and offset of each address.
        self._uses: list[tuple[memoryview, list[list[int]]]] = []
        for (table, _, changing), words in zip(parts, self._bound, strict=True):
            launches.append(words[: 2 * table.count])
            for slot in changing:
                positions = table.positions[table.slots == slot]
                uses = np.stack([positions, table.words[positions]], 1).tolist()
                self._uses.append((words.data, uses))
        self._launches = np.concatenate(launches)
        self.address, self.count = self._launches.ctypes.data, len(self._launches) // 2
        self.scratch_bytes = max(table.scratch_bytes for table, _, _ in parts)

    def point_at(self, addresses: Sequence[int]) -> None:
        for address, (words, uses) in zip(addresses, self._uses, strict=True):
            for position, offset in uses:
                words[position] = address + offset
