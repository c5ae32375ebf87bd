"""A plan's launches, each with a kernel object whose arguments stay set between runs."""

from __future__ import annotations

import functools
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import pyopencl as cl

from recaffe.backends.base import Timing
from recaffe.backends.gpu.kernel import ALIGNMENT, Launch
from recaffe.backends.gpu.overflow import Overflow
from recaffe.backends.opencl import watchdog
from recaffe.backends.opencl.driver import KernelObject
from recaffe.backends.opencl.failures import explained
from recaffe.backends.opencl.hardware import Hardware
from recaffe.backends.opencl.programs import Programs
from recaffe.backends.opencl.replay import Command, Replay
from recaffe.backends.pipeline import Executable
from recaffe.graph.passes.layout import Buffer
from recaffe.graph.tensor import Origin
from recaffe.graph.views import View


class Queues(Protocol):
    """What running needs of a device."""

    name: str
    hardware: Hardware
    queue: cl.CommandQueue
    programs: Programs

    @property
    def unchecked(self) -> set[Overflow]: ...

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
        backend.programs.announce(launch for step in steps for launch in step.launches)
        self._bound: dict[int, tuple[int, int]] = {}

    def build(self) -> None:
        """Build the kernels now, and not when they are first bound."""
        with explained(self._backend.name):
            _ = self._commands

    def bind(self, slots: Sequence[View]) -> None:
        with explained(self._backend.name):
            for slot, pointers in self._commands.pointers.items():
                view = slots[slot]
                assert view.offset % ALIGNMENT == 0, "the compiler copies such inputs"
                place = view.memory.serial, view.memory.start + view.offset * view.item_size
                if self._bound.get(slot) != place:
                    for kernel, number, distance in pointers:
                        kernel.set_pointer(number, view.memory.buffer, place[1] + distance)
                    self._bound[slot] = place

    def run(self, timings: list[Timing] | None) -> None:
        backend = self._backend
        if self._overflow:
            backend.unchecked.add(self._overflow)
        with explained(backend.name):
            if timings is None:
                self._commands.replay.run(backend.queue)
                backend.queue.flush()
                return
            backend.queue.finish()
            measure = self._by_events if backend.hardware.times_events else self._by_the_host
            for step, seconds in zip(self._steps, measure(), strict=True):
                timings.append(Timing(step.origins, step.description, seconds, step.flops))

    @functools.cached_property
    def _commands(self) -> _Commands:
        return _Commands(self._backend, self._steps)

    def _by_events(self) -> list[float]:
        queue, commands = self._backend.timed_queue, self._commands
        events = [[commands.replay.event_of(queue, n) for n in own] for own in commands.of_steps]
        queue.finish()
        # A launch may be shorter than a tick of the device's clock, but none takes no time.
        return [1e-9 * sum(max(e.profile.end - e.profile.start, 1) for e in own) for own in events]

    def _by_the_host(self) -> list[float]:
        queue, commands, seconds = self._backend.queue, self._commands, []
        for own in commands.of_steps:
            started = time.perf_counter()
            for number in own:
                commands.replay.event_of(queue, number)
            queue.finish()
            seconds.append(time.perf_counter() - started)
        return seconds


class _Commands:
    """The steps as the driver is given them."""

    def __init__(self, backend: Queues, steps: Sequence[Lowered]) -> None:
        # For each slot: a kernel, the number of an argument, and bytes from the slot's start.
        self.pointers: dict[int, list[tuple[KernelObject, int, int]]] = defaultdict(list)
        # The numbers of each step's commands.
        self.of_steps: list[range] = []
        commands: list[Command] = []
        most, unflushed = backend.hardware.longest_launch, 0.0
        for step in steps:
            first = len(commands)
            for launch in step.launches:
                kernel = self._with_arguments(backend.programs.kernel(launch), launch)
                work = watchdog.work(launch, step.flops)
                for box in watchdog.boxes(launch.groups, work, most):
                    # A driver submits all that was queued as one, and the watchdog times that.
                    unflushed += work * math.prod(box.counts) / math.prod(launch.groups)
                    flushes = unflushed > most / 2
                    unflushed = 0.0 if flushes else unflushed
                    commands.append(Command(kernel, launch.group_size, box, flushes))
            self.of_steps.append(range(first, len(commands)))
        self.replay = Replay(commands)

    def _with_arguments(self, kernel: KernelObject, launch: Launch) -> KernelObject:
        number = 0
        for argument in launch.arguments:
            if not isinstance(argument, View):
                kernel.set_scalar(number, argument)
                number += 1
                continue
            memory, distance = argument.memory, argument.offset * argument.item_size
            if isinstance(memory, Buffer):
                self.pointers[memory.slot].append((kernel, number, memory.offset + distance))
            else:
                kernel.set_pointer(number, memory.buffer, memory.start + distance)
            number += 2
        return kernel
