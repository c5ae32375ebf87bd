"""A plan's launches as one table of words, run by one native call."""

from __future__ import annotations

import copy
import struct
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from recaffe.backends.base import Timing
from recaffe.backends.cpu.kernels.launch import Call, Launch
from recaffe.backends.cpu.ops import Convolving
from recaffe.backends.cpu.rules import core_of
from recaffe.backends.cpu.team import ThreadPool
from recaffe.backends.pipeline import Executable
from recaffe.codegen.jit import Jit
from recaffe.graph.cost import flops
from recaffe.graph.passes.layout import Step
from recaffe.graph.views import View

# The slot of addresses that point into the table itself.
_TABLE = -1


class CpuExecutable(Executable):
    def __init__(
        self,
        jit: Jit,
        pool: ThreadPool,
        threads: int,
        steps: Sequence[Step],
        lowered: Sequence[Sequence[Launch]],
    ) -> None:
        self._jit, self._pool, self._threads = jit, pool, threads
        self._steps, self._lowered = steps, lowered
        launches = [launch for group in lowered for launch in group]
        self._count = len(launches)
        self._scratch_bytes = max((launch.scratch_bytes for launch in launches), default=0)
        self._words: list[int] = []
        self._addresses: list[int] = []
        self._slots: list[int] = []
        self._written: dict[int, int] = {}
        self._append([item for launch in launches for item in (launch.call, launch.tasks)])
        self._table = np.array(self._words, np.int64)
        self._address = self._table.ctypes.data
        self._positions = np.array(self._addresses, np.intp)
        self._offsets = self._table[self._positions]
        del self._words, self._addresses, self._written

    def _append(self, items: Sequence[Any]) -> int:
        """Write the items' words side by side, and return where, in bytes."""
        words = self._words
        start = len(words)
        words += items
        for position, item in enumerate(items, start):
            kind = type(item)
            if kind is int:
                continue
            if kind is float:
                words[position] = _float_bits(item)
                continue
            if kind is View:
                slot = item.memory.slot
                words[position] = item.memory.offset + item.offset * item.item_size
            elif kind is Call:
                if id(item) not in self._written:
                    address, names = self._jit.load(item.kernel)
                    block = [address, *[item.arguments[name] for name in names]]
                    self._written[id(item)] = self._append(block)
                slot, words[position] = _TABLE, self._written[id(item)]
            elif kind is list:
                if id(item) not in self._written:
                    self._written[id(item)] = self._append(item)
                slot, words[position] = _TABLE, self._written[id(item)]
            else:
                continue
            self._addresses.append(position)
            self._slots.append(slot)
        return start * 8

    def twin(self) -> CpuExecutable:
        other = copy.copy(self)
        other._table = self._table.copy()
        other._address = other._table.ctypes.data
        return other

    def bind(self, slots: Sequence[View]) -> None:
        bases = [view.memory.address + view.offset * view.item_size for view in slots]
        self._table[self._positions] = (
            self._offsets + np.array([*bases, self._address])[self._slots]
        )

    def run(self, timings: list[Timing] | None) -> None:
        if timings is None:
            self._pool.run(self._address, self._count, self._scratch_bytes, self._threads)
            return
        address = self._address
        for step, launches in zip(self._steps, self._lowered, strict=True):
            started = time.perf_counter()
            self._pool.run(address, len(launches), self._scratch_bytes, self._threads)
            seconds = time.perf_counter() - started
            address += 16 * len(launches)
            core, shapes = core_of(step.op), [view.shape for view in step.inputs]
            work = (
                core.flops
                if isinstance(core, Convolving)
                else flops(core, shapes, step.outputs[0].shape)
            )
            timings.append(
                Timing(step.origins, launches[-1].name if launches else "", seconds, work)
            )


def _float_bits(value: float) -> int:
    with np.errstate(over="ignore"):
        return int(struct.unpack("i", np.float32(value).tobytes())[0])
