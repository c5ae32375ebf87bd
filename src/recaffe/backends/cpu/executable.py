"""A plan's launches, run by one native call."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence

from recaffe.backends.base import Timing
from recaffe.backends.cpu.chains.bands import Chain
from recaffe.backends.cpu.kernels.launch import Launch
from recaffe.backends.cpu.ops import Convolving
from recaffe.backends.cpu.rules import core_of
from recaffe.backends.cpu.table import Table
from recaffe.backends.cpu.team import ThreadPool
from recaffe.backends.pipeline import Executable
from recaffe.codegen.jit import Jit
from recaffe.graph.cost import flops
from recaffe.graph.passes.layout import Step
from recaffe.graph.views import View


class Schedule:
    """The launches for a team of `threads`, and those for a caller that has one core to itself.

    `lower_alone` gives a step's launches for one thread, or None if they would change any bit.
    """

    def __init__(
        self,
        jit: Jit,
        threads: int,
        steps: Sequence[Step],
        lowered: Sequence[Sequence[Launch]],
        lower_alone: Callable[[Step], Sequence[Launch] | None],
    ) -> None:
        self._jit, self._lower_alone = jit, lower_alone
        self.threads, self.steps, self.lowered = threads, steps, lowered
        self.for_team = Table(jit, [launch for group in lowered for launch in group])
        self._alone = self.for_team if threads == 1 else None
        self._first_to_ask = threading.Lock()

    def for_one_core(self) -> Table | None:
        """The table for a caller with one core.

        Made by the first caller that wants it. Until then the others get None.
        """
        if self._alone is None and self._first_to_ask.acquire(blocking=False):
            pairs = zip(self.steps, self.lowered, strict=True)
            groups = [self._lower_alone(step) or shared for step, shared in pairs]
            self._alone = Table(self._jit, [launch for group in groups for launch in group])
        return self._alone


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
        self._bases = [view.memory.address + view.offset * view.item_size for view in slots]
        self._tables = {}

    def run(self, timings: list[Timing] | None) -> None:
        schedule, pool = self._schedule, self._pool
        if not schedule.steps:
            return
        alone = schedule.for_one_core() if timings is None and pool.is_crowded() else None
        source, threads = (alone, 1) if alone else (schedule.for_team, schedule.threads)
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
