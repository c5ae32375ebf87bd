"""A plan's launches, divided for a team of threads and for a caller with one core."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

from recaffe.backends.cpu.kernels.launch import Launch, Machine
from recaffe.backends.cpu.table import Table
from recaffe.backends.cpu.team import ThreadPool
from recaffe.codegen.jit import Jit
from recaffe.graph.passes.layout import Step


class Schedule:
    """The tables that all of a plan's callers share.

    `lower_alone` gives a step's launches for one thread, or None if they would change any bit.
    """

    def __init__(
        self,
        jit: Jit,
        machine: Machine,
        steps: Sequence[Step],
        lowered: Sequence[Sequence[Launch]],
        lower_alone: Callable[[Step], Sequence[Launch] | None],
    ) -> None:
        self.jit, self.machine, self._lower_alone = jit, machine, lower_alone
        self.steps, self.lowered = steps, lowered
        self.for_team = Table(jit, [launch for group in lowered for launch in group])
        self._alone = self.for_team if machine.threads == 1 else None
        self._first_to_ask = threading.Lock()

    def choose(self, pool: ThreadPool) -> tuple[Table, int]:
        """The table for a caller that starts now, and the most threads that it can use."""
        alone = (self._alone or self._for_one_core()) if pool.is_crowded() else None
        return (alone, 1) if alone else (self.for_team, self.machine.threads)

    def _for_one_core(self) -> Table | None:
        """Made by the first caller that wants it. Until then the others get None."""
        if self._first_to_ask.acquire(blocking=False):
            pairs = zip(self.steps, self.lowered, strict=True)
            groups = [self._lower_alone(step) or shared for step, shared in pairs]
            self._alone = Table(self.jit, [launch for group in groups for launch in group])
        return self._alone
