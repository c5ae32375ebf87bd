"""Calls to kernels, before their buffers have addresses."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from recaffe.backends.cpu.instruction_sets import instruction_set
from recaffe.backends.cpu.instruction_sets.base import InstructionSet, Multiplier
from recaffe.codegen.builder import Builder
from recaffe.codegen.jit import Kernel
from recaffe.codegen.processor import second_level_bytes
from recaffe.codegen.target import Target
from recaffe.graph.views import View

# Less is not worth another core's attention, or for the second a further task of its own.
_LEAST_CYCLES_A_THREAD = 6_000
_LEAST_CYCLES_A_TASK = 24_000
_TASKS_A_THREAD = 8
CACHE_LINE = 64
# With a smaller second level, the third is near enough to count on. A larger one is shared.
_LEAST_CACHE, _USUAL_CACHE, _MOST_CACHE = 512 << 10, 1 << 20, 2 << 20
# A step's `new_scratch`.
NewScratch = Callable[..., View]


class Call(NamedTuple):
    """A kernel with its arguments.

    Each argument becomes one word: an int as it is, a float as float32 bits, a View as its address,
    a Call as the address of its block, and a list as the address of its items' words.
    """

    kernel: Kernel
    arguments: Mapping[str, Any]


class Launch(NamedTuple):
    """A kernel of (task, scratch), for each task. They run in any order, on any thread."""

    call: Call
    tasks: int
    name: str
    # Aligned, and private to the thread.
    scratch_bytes: int = 0


class Relocatable(NamedTuple):
    """As an argument: a table of these launches, for a kernel that fills in its addresses.

    It is the numbers of launches, words and addresses, the words, and each address's position and
    slot. The kernel's scratch is followed by room for a copy of the words.
    """

    launches: Sequence[Launch]


class Machine(NamedTuple):
    target: Target
    threads: int
    # Of a core's second level.
    cache_bytes: int = _USUAL_CACHE

    @classmethod
    def here(cls, target: Target, threads: int) -> Machine:
        size = second_level_bytes() or _USUAL_CACHE
        return cls(target, threads, min(max(size, _LEAST_CACHE), _MOST_CACHE))

    @property
    def instructions(self) -> InstructionSet:
        return instruction_set(self.target)

    def multiplier(self, dtype: str = "float32") -> Multiplier:
        return self.instructions.multiplier(dtype)

    @property
    def lanes(self) -> int:
        return self.target.lanes

    @property
    def remoteness(self) -> float:
        """From 0 to 1: how much more data costs from another core than on a chip of two."""
        return min(max(self.threads - 2, 0) / 14, 1)

    def tasks_for(self, cycles: float) -> int:
        """The tasks for this much work: several a thread, so that others can relieve one."""
        if self.threads == 1:
            return 1
        tasks = min(int(cycles // _LEAST_CYCLES_A_TASK), self.threads * _TASKS_A_THREAD)
        helpers = min(int(cycles // _LEAST_CYCLES_A_THREAD), self.threads)
        return max(tasks - tasks % self.threads, helpers, 1)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return a + -a % multiple


def apart(size: int) -> int:
    """An odd number of cache lines, so that places this far apart fall in different sets."""
    return round_up(size, 2 * CACHE_LINE) + CACHE_LINE


def interleaved(launches: Sequence[Launch]) -> Launch:
    """Independent launches as one, whose task does that task of each."""
    pairs = [item for launch in launches for item in (launch.call, launch.tasks)]
    call = Call(Kernel(interleaving_kernel), {"pairs": pairs, "count": len(launches)})
    tasks = max(launch.tasks for launch in launches)
    return Launch(call, tasks, launches[0].name, max(each.scratch_bytes for each in launches))


def interleaving_kernel(k: Builder) -> None:
    task, scratch = k.parameters(2)
    with (
        k.loop(0, k.argument("count")) as index,
        k.when(task < k.word(k.argument("pairs"), index * 2 + 1)),
    ):
        k.call(k.word(k.argument("pairs"), index * 2), task, scratch)
