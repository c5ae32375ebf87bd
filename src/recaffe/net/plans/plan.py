"""A traced function, bound to the synced memories that it reads and writes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence

from recaffe.backends.base import Compiler, DirectCall, Program, Timing
from recaffe.graph.passes.prune import prune
from recaffe.graph.tensor import Function, Tensor
from recaffe.graph.views import View
from recaffe.net.blobs.synced_memory import SyncedMemory, WeightStamp
from recaffe.net.plans.canvas import Canvases
from recaffe.net.wiring.trace import Trace


class Plan:
    """Reads memories, runs one program, and leaves its results in memories.

    `given` are values that the trace computes but that memories already hold. A `replayable` plan
    fetches even the inputs that its outputs do not need, since other values of its trace might.
    With `weights_version`, work on weights alone is repeated only when that number changes.
    With `canvases`, plans for similar sizes may share a program. `copies` are values that
    preserve inputs which will change, for replays to read instead.
    """

    def __init__(
        self,
        compiler: Compiler,
        stamp: WeightStamp,
        trace: Trace,
        outputs: Mapping[SyncedMemory, Tensor],
        given: Mapping[Tensor, SyncedMemory] | None = None,
        *,
        weights_version: Callable[[], int] | None = None,
        replayable: bool = False,
        canvases: Canvases | None = None,
        copies: Mapping[Tensor, Tensor] | None = None,
    ) -> None:
        self.copies = {value: SyncedMemory(trace.random_key.backend) for value in copies or {}}
        outputs = {**outputs, **{self.copies[v]: copy for v, copy in (copies or {}).items()}}
        self.trace = trace
        self._compiler, self._canvases = compiler, canvases
        self._outputs = list(outputs)
        self._updated = list(trace.updates)
        sources = {value: memory for memory, value in trace.reads.items()} | dict(given or {})
        updates = []
        for memory, value in trace.updates.items():
            target = trace.reads.get(memory)
            if target is None:
                target = trace.graph.input(value.shape)
                sources[target] = memory
            updates.append((target, value.reshape(target.shape)))
        function = prune(Function(list(sources), trace.graph.nodes, [*outputs.values()], updates))
        if not replayable:
            used = {value for node in function.nodes for value in node.inputs}
            used.update(function.results, (target for target, _ in updates))
            sources = {value: memory for value, memory in sources.items() if value in used}
        function.inputs = list(sources)
        stable = trace.weights - trace.updates.keys() if weights_version else set()
        function.stable = frozenset(value for value, memory in sources.items() if memory in stable)
        self._function = function
        self._stable_version = weights_version or int

        self._fetches = []
        for value, memory in sources.items():
            if memory in trace.updates and memory not in trace.reads:
                fetch = memory.storage
            elif memory in trace.updates or memory in outputs:
                fetch = memory.in_own_storage
            else:
                fetch = memory.on_device
            self._fetches.append((fetch, value.shape))
        places = enumerate(zip(sources.values(), self._fetches, strict=True))
        self._unstable = [(i, *fetch) for i, (memory, fetch) in places if memory not in stable]
        self._stamp, self._seen_stamp = stamp, -1
        self._version = 0
        self._results: Sequence[View] = ()
        self._programs: dict[Hashable, Program] = {}
        self._last: tuple[list[View], Program] | None = None

    def __del__(self) -> None:
        # A graph and its values refer to each other. Parted, they cost the collector nothing.
        self.trace.graph.nodes.clear()

    @property
    def held_bytes(self) -> int:
        return sum(program.held_bytes for program in self._programs.values())

    @property
    def is_in_use(self) -> bool:
        """Whether memories show its results, so that dropping it would free nothing."""
        return any(map(SyncedMemory.shows, self._outputs, self._results))

    def still_applies(self) -> bool:
        assumed = self.trace.assumed_zero
        return not assumed or [memory.is_zero for memory in assumed] == [*assumed.values()]

    def run(self, timings: list[Timing] | None = None) -> list[View]:
        """Run once, and return the inputs, from which `replay` can compute more."""
        stamp = self._stamp.value
        if self._last is not None and stamp == self._seen_stamp:
            inputs = self._last[0].copy()
            for index, fetch, shape in self._unstable:
                inputs[index] = fetch(shape)
        else:
            inputs = [fetch(shape) for fetch, shape in self._fetches]
            self._version = self._stable_version()
        if self._last is None or self._last[0] != inputs:
            layouts = tuple([(view.strides, view.dtype) for view in inputs])
            if layouts not in self._programs:
                self._programs[layouts] = self._compile(inputs)
            self._last = inputs, self._programs[layouts]
        inputs, program = self._last
        self._seen_stamp = stamp
        self._results = results = program.run(inputs, self._version, timings)
        for memory, view in zip(self._outputs, results, strict=True):
            memory.bind(view)
        for memory in self._updated:
            memory.written()
        for memory, source in self.trace.mirrors.items():
            memory.bind(source.on_device(source.shape))
        return inputs

    def direct_call(self, fed: Sequence[View], fetched: Sequence[View]) -> DirectCall | None:
        """As `Program.direct_call`. No memory hears of it, so the plan must keep no state."""
        if self._last is None or self._updated:
            return None
        return self._last[1].direct_call(fed, fetched)

    def _compile(self, inputs: Sequence[View]) -> Program:
        if self._canvases is None:
            return self._compiler.compile(self._function, inputs)
        return self._canvases.compile(self._compiler, self._function, inputs, self._outputs)

    def replay(self, inputs: Sequence[View], outputs: Mapping[SyncedMemory, Tensor]) -> None:
        """Compute other values of the run that had these inputs. Commits no state."""
        whole = self._function
        inputs = [
            self.copies[value].on_device(value.shape) if value in self.copies else view
            for value, view in zip(whole.inputs, inputs, strict=True)
        ]
        function = Function(whole.inputs, self.trace.graph.nodes, [*outputs.values()])
        function.stable = whole.stable
        program = self._compiler.compile(prune(function), inputs)
        for memory, view in zip(outputs, program.run(inputs, self._stable_version()), strict=True):
            memory.bind(view)
