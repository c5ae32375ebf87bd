"""A plan's launches, each with a kernel object whose arguments stay set between runs."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import pyopencl as cl

from recaffe.backends.base import Timing
from recaffe.backends.gpu.kernel import ALIGNMENT, Launch
from recaffe.backends.gpu.overflow import Overflow
from recaffe.backends.opencl.failures import explained
from recaffe.backends.opencl.programs import Programs
from recaffe.backends.pipeline import Executable
from recaffe.graph.passes.layout import Buffer
from recaffe.graph.tensor import Origin
from recaffe.graph.views import View


class Queues(Protocol):
    """What running needs of a device."""

    name: str
    queue: cl.CommandQueue
    programs: Programs
    unchecked: set[Overflow]

    @property
    def timed_queue(self) -> cl.CommandQueue: ...


class Lowered(NamedTuple):
    """What became of one step."""

    launches: Sequence[Launch]
    origins: tuple[Origin, ...] = ()
    description: str = ""
    flops: int = 0


class OpenClExecutable(Executable):
    def __init__(
        self, backend: Queues, steps: Sequence[Lowered], overflow: Overflow | None = None
    ) -> None:
        self._backend, self._steps, self._overflow = backend, steps, overflow
        self._launches = [launch for step in steps for launch in step.launches]
        backend.programs.announce(self._launches)
        self._calls: list[tuple[cl.Kernel, tuple[int, ...], tuple[int, ...]]] = []
        # For each slot: a kernel, the number of an argument, and bytes from the slot's start.
        self._pointers: dict[int, list[tuple[cl.Kernel, int, int]]] = defaultdict(list)
        self._bound: dict[int, tuple[int, int]] = {}

    def bind(self, slots: Sequence[View]) -> None:
        with explained(self._backend.name):
            for launch in self._launches[len(self._calls) :]:
                self._prepare(launch)
            for slot, pointers in self._pointers.items():
                view = slots[slot]
                assert view.offset % ALIGNMENT == 0, "the compiler copies such inputs"
                place = view.memory.serial, view.offset * view.item_size
                if self._bound.get(slot) != place:
                    for kernel, number, distance in pointers:
                        _point(kernel, number, view.memory.buffer, place[1] + distance)
                    self._bound[slot] = place

    def run(self, timings: list[Timing] | None) -> None:
        backend, enqueue = self._backend, cl.enqueue_nd_range_kernel
        if self._overflow:
            backend.unchecked.add(self._overflow)
        with explained(backend.name):
            if timings is None:
                queue = backend.queue
                for call in self._calls:
                    enqueue(queue, *call)
                queue.flush()
                return
            backend.queue.finish()
            events = iter([enqueue(backend.timed_queue, *call) for call in self._calls])
            backend.timed_queue.finish()
            for step in self._steps:
                own = [event.profile for event in itertools.islice(events, len(step.launches))]
                seconds = sum(profile.end - profile.start for profile in own) * 1e-9
                timings.append(Timing(step.origins, step.description, seconds, step.flops))

    def _prepare(self, launch: Launch) -> None:
        kernel, number = self._backend.programs.kernel(launch), 0
        for argument in launch.arguments:
            if not isinstance(argument, View):
                kernel.set_arg(number, argument)
                number += 1
                continue
            memory, distance = argument.memory, argument.offset * argument.item_size
            if isinstance(memory, Buffer):
                self._pointers[memory.slot].append((kernel, number, memory.offset + distance))
            else:
                _point(kernel, number, memory.buffer, distance)
            number += 2
        x, y, z = launch.groups
        self._calls.append((kernel, (x * launch.group_size, y, z), (launch.group_size, 1, 1)))


def _point(kernel: cl.Kernel, number: int, buffer: cl.Buffer, distance: int) -> None:
    kernel.set_arg(number, buffer)
    kernel.set_arg(number + 1, np.uint64(distance))
