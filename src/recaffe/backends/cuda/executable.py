"""A program's launches: issued one by one the first time, and from then on as one graph."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from recaffe.backends.base import Timing, address_of
from recaffe.backends.cuda.launch import Launch
from recaffe.backends.cuda.order import Access, dependencies
from recaffe.backends.pipeline import Executable
from recaffe.graph.passes.layout import Buffer
from recaffe.graph.tensor import Origin
from recaffe.graph.views import View

if TYPE_CHECKING:
    from recaffe.backends.cuda.runtime import Runtime

# A few, because an input may alternate between places.
_MOST_PLACEMENTS = 4


class Work(NamedTuple):
    """A lowered step."""

    launches: Sequence[Launch]
    access: Access
    origins: tuple[Origin, ...]
    flops: int


class CudaExecutable(Executable):
    def __init__(self, runtime: Runtime, work: Sequence[Work]) -> None:
        self._runtime, self._work = runtime, work
        self._placements: OrderedDict[tuple[int, ...], _Placement] = OrderedDict()

    def bind(self, slots: Sequence[View]) -> None:
        starts = tuple([address_of(slot) for slot in slots])
        known = self._placements.pop(starts, None)
        self._placements[starts] = self._placement = known or _Placement(
            self._runtime, self._work, starts
        )
        if len(self._placements) > _MOST_PLACEMENTS:
            self._placements.popitem(last=False)

    def run(self, timings: list[Timing] | None) -> None:
        if self._work:
            with self._runtime.current():
                self._placement.run(timings)


class _Placement:
    """The work with its slots at certain addresses, which a graph has built in."""

    def __init__(self, runtime: Runtime, work: Sequence[Work], starts: Sequence[int]) -> None:
        self._runtime, self._work, self._starts = runtime, work, starts
        self._has_run = False

    def run(self, timings: list[Timing] | None) -> None:
        if timings is not None:
            for work, seconds in zip(self._work, self._timed_graph(), strict=True):
                name = " + ".join(launch.label for launch in work.launches)
                timings.append(Timing(work.origins, name, seconds, work.flops))
        elif self._has_run:
            self._graph()
        else:
            # A size that is seen only once does not pay for a graph.
            self._runtime.start([x for work in self._work for x in work.launches], self._address)
            self._has_run = True

    @functools.cached_property
    def _graph(self) -> Callable[[], None]:
        after = dependencies([work.access for work in self._work], self._address)
        return self._runtime.record([work.launches for work in self._work], self._address, after)

    @functools.cached_property
    def _timed_graph(self) -> Callable[[], list[float]]:
        return self._runtime.record_timed([work.launches for work in self._work], self._address)

    def _address(self, view: View) -> int:
        memory = view.memory
        is_planned = isinstance(memory, Buffer)
        start = self._starts[memory.slot] + memory.offset if is_planned else memory.address
        return int(start + view.offset * view.item_size)
