"""Sums by channel that a heavy kernel takes on its way, which saves a pass over its output.

Each task has totals of its own, and those are added in order, so threads change no bit.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from recaffe.backends.cpu.kernels.copy import zero_launch
from recaffe.backends.cpu.kernels.launch import CACHE_LINE, Launch, Machine, NewScratch, round_up
from recaffe.backends.cpu.kernels.reduction import combining_launches
from recaffe.codegen.access import write_raw
from recaffe.codegen.builder import Builder, Value, Variable
from recaffe.graph.views import View


class PartialSums:
    """For each task and each of `totals`, a row of sums and a row of what rounding took from it."""

    def __init__(self, totals: Sequence[View], new_scratch: NewScratch) -> None:
        self._totals, self._new_scratch = totals, new_scratch
        self._rows = new_scratch((1, len(totals), 2, round_up(totals[0].size, CACHE_LINE // 4)))

    def arguments(self) -> dict[str, Any]:
        """What `add_to_sums` reads."""
        task, _, row, _ = self._rows.strides
        return {"sums": self._rows, "sums_task_step": task * 4, "sums_row_step": row * 4}

    def around(self, machine: Machine, launches: Sequence[Launch]) -> list[Launch]:
        """The launches that add to the sums, with those that clear them and then total them."""
        tasks, (task_step, sum_step, *_) = max(each.tasks for each in launches), self._rows.strides
        # Only the launches could say how many tasks there are.
        self._rows.memory.nbytes *= tasks
        rows = self._rows._replace(shape=(tasks, *self._rows.shape[1:]))
        parts = [
            View(rows.memory, n * sum_step, (tasks, total.size), (task_step, 1))
            for n, total in enumerate(self._totals)
        ]
        totals = [t._replace(shape=t.shape[1:2], strides=t.strides[1:2]) for t in self._totals]
        last = combining_launches(machine, "sum", parts, totals, self._new_scratch)
        name = launches[-1].name
        return [zero_launch(machine, rows), *launches, *(x._replace(name=name) for x in last)]


def add_to_sums(
    k: Builder, task: Value, column: Value, terms: Sequence[Variable], mask: Value | None
) -> None:
    """Add a vector to each of the task's sums, by Kahan's method: a task may add millions."""
    for number, term in enumerate(terms):
        row_step = k.late_argument("sums_row_step")
        place = k.late_argument("sums") + task * k.late_argument("sums_task_step")
        place = place + row_step * (2 * number) + column * 4
        before, addend = k.load(k.vector(), place), k.load(k.vector(), place, row_step) + term.get()
        after = before + addend
        lost = addend - (after - before)
        write_raw(k, after, place, mask)
        # An infinite sum must stay so.
        write_raw(k, k.select(lost - lost < 1, lost, 0), place + row_step, mask)
