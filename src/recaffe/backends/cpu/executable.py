"""A plan's launches, run by one native call."""

from __future__ import annotations

import time
from collections.abc import Sequence

from recaffe.backends.base import DirectCall, Timing, address_of
from recaffe.backends.cpu.chains.bands import Chain
from recaffe.backends.cpu.direct_call import CpuDirectCall
from recaffe.backends.cpu.ops import Convolving
from recaffe.backends.cpu.rules import core_of
from recaffe.backends.cpu.schedule import Schedule
from recaffe.backends.cpu.table import Table
from recaffe.backends.cpu.team import ThreadPool
from recaffe.backends.pipeline import Executable
from recaffe.graph.cost import flops
from recaffe.graph.passes.layout import Step
from recaffe.graph.views import View


class _Bound:
    """A table with one caller's addresses."""

    def __init__(self, table: Table, bases: Sequence[int]) -> None:
        self._words = table.bound(bases)
        self.address = self._words.ctypes.data
        self.count, self.scratch_bytes = table.count, table.scratch_bytes


class CpuExecutable(Executable):
    def __init__(self, pool: ThreadPool, schedule: Schedule) -> None:
        self._pool, self._schedule = pool, schedule
        self._bases: list[int] = []
        self._tables: dict[Table, _Bound] = {}

    def twin(self) -> CpuExecutable:
        return CpuExecutable(self._pool, self._schedule)

    def bind(self, slots: Sequence[View]) -> None:
        self._bases = [address_of(view) for view in slots]
        self._tables = {}

    def direct_call(
        self, slots: Sequence[View], fed: Sequence[int], fetched: Sequence[View]
    ) -> DirectCall | None:
        return CpuDirectCall(self._pool, self._schedule, slots, fed, fetched)

    def run(self, timings: list[Timing] | None) -> None:
        schedule, pool = self._schedule, self._pool
        if not schedule.steps:
            return
        whole = schedule.for_team, schedule.machine.threads
        source, threads = schedule.choose(pool) if timings is None else whole
        if source not in self._tables:
            self._tables[source] = _Bound(source, self._bases)
        table = self._tables[source]
        if timings is None:
            pool.run(table.address, table.count, table.scratch_bytes, threads)
            return
        address = table.address
        for step, launches in zip(schedule.steps, schedule.lowered, strict=True):
            started = time.perf_counter()
            pool.run(address, len(launches), table.scratch_bytes, threads)
            seconds = time.perf_counter() - started
            address += 16 * len(launches)
            name = launches[-1].name if launches else ""
            timings.append(Timing(step.origins, name, seconds, _flops(step)))


def _flops(step: Step) -> int:
    core = core_of(step.op)
    if isinstance(core, Chain):
        return sum(_flops(link.step) for link in core.links)
    if isinstance(core, Convolving):
        return core.flops
    return flops(core, [view.shape for view in step.inputs], step.outputs[0].shape)
