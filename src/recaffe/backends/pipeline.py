"""The way from a function to a program that every tuned back end takes.

share repeats -> fold -> select kernels -> hoist weight work -> fuse -> lay out -> lower -> place
"""

from __future__ import annotations

import copy
import threading
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from recaffe.backends.base import Backend, Compiler, DirectCall, Options, Program, Timing
from recaffe.backends.tuning import Tuner
from recaffe.graph import ops
from recaffe.graph.passes.fold import fold_affine, fold_transposes
from recaffe.graph.passes.fuse import fuse
from recaffe.graph.passes.hoist import prepared_values
from recaffe.graph.passes.layout import Layout, LayoutRules, Step, lay_out
from recaffe.graph.passes.memory import plan_memory
from recaffe.graph.passes.products import as_products
from recaffe.graph.passes.prune import prune, share_repeats, signature
from recaffe.graph.scalar import COPY
from recaffe.graph.tensor import Function, Node, Tensor
from recaffe.graph.views import View

# Whatever a back end makes of a step.
Lowered = TypeVar("Lowered")


class Executable(ABC):
    """Launches in order, whose arguments are offsets into numbered slots."""

    @abstractmethod
    def bind(self, slots: Sequence[View]) -> None:
        """Give the slots their memory, each from its view's offset.

        Called again whenever one has moved. The caller keeps the memory alive. Holding on to it
        here would pin outgrown arenas.
        """

    @abstractmethod
    def run(self, timings: list[Timing] | None) -> None: ...

    def direct_call(
        self, slots: Sequence[View], fed: Sequence[int], fetched: Sequence[View]
    ) -> DirectCall | None:
        """As `Program.direct_call`, with the numbers of the slots that are fed."""
        return None

    def twin(self) -> Executable:
        """The same launches, to be bound to other memory. For back ends with several callers."""
        raise NotImplementedError


class Arena:
    """The memory for intermediate values, which all of one caller's programs use in turn.

    It has several parts where the device limits the size of a buffer.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.parts: list[View] = []
        # Rises whenever the memory moves.
        self.moves = 0

    def reserve(self, sizes: Sequence[int]) -> None:
        parts, empty = self.parts, self._backend.empty
        for number, size in enumerate(sizes):
            if number == len(parts) or parts[number].shape[0] < size:
                self.moves += 1
                # Let go of the old memory first, so that the two never add up.
                parts[number : number + 1] = [empty((0,), "uint8")]
                parts[number] = empty((size,), "uint8")


class PipelineCompiler(Compiler, LayoutRules, Generic[Lowered]):
    def __init__(self, backend: Backend, options: Options) -> None:
        self.backend, self.options = backend, options
        self.arena = Arena(backend)
        self.tuner = Tuner(self.device_description(), options.precision, options.tune)
        # Forks share all that follows.
        self._lock = threading.RLock()
        self._numbers: dict[Hashable, int] = {}
        self._prepared: dict[int, tuple[_Preparation, int]] = {}
        # By their functions' signatures. Kept only once there is a fork that may want them too.
        self._compiled: WeakValueDictionary[Hashable, _Compiled] | None = None

    def fork(self) -> Compiler:
        if self._compiled is None and self.backend.most_callers > 1:
            self._compiled = WeakValueDictionary()
        other = copy.copy(self)
        other.arena = Arena(self.backend)
        return other

    def device_description(self) -> str:
        """All about the hardware and its driver that tuning results depend on."""
        return self.backend.name

    def select(self, function: Function) -> Function:
        """Rewrite ops into the back end's own, such as packing and a product of packed weights."""
        return function

    @abstractmethod
    def takes_epilogue(self, node: Node) -> bool: ...

    def takes_sums(self, node: Node) -> bool:
        """For training: whether this op's epilogue can also add up each channel."""
        return False

    def join_steps(self, layout: Layout) -> Layout:
        """For inference: replace runs of steps by ops of the back end's own that do them all."""
        return layout

    @abstractmethod
    def lower(self, step: Step) -> Lowered:
        """Choose kernels. Buffers have no place yet, and the step may still ask for scratch."""

    def extend_lifetimes(self, steps: Sequence[Step]) -> None:
        """Before buffers are placed, keep some alive for longer, as a later step's scratch."""

    @abstractmethod
    def link(self, steps: Sequence[Step], lowered: Sequence[Lowered]) -> Executable:
        """Join the lowered steps into an executable. Every buffer now has its slot and offset."""

    def compile(self, function: Function, inputs: Sequence[View]) -> Program:
        with self._lock:
            if self._compiled is None:
                return _Instance(self._compile(function, inputs), self.backend, self.arena)
            # Weights are told apart by their memory, and other inputs only by their layout.
            views = zip(function.inputs, inputs, strict=True)
            layouts = [v if x in function.stable else v._replace(memory=None) for x, v in views]
            key = signature(function), *layouts
            compiled = self._compiled[key] = self._compiled.get(key) or self._compile(
                function, inputs
            )
            return _Instance(compiled, self.backend, self.arena)

    def _compile(self, function: Function, inputs: Sequence[View]) -> _Compiled:
        function = share_repeats(fold_transposes(_with_types(function, inputs)))
        function = prune(share_repeats(self.select(as_products(fold_affine(function)))))
        if not function.stable:
            return _Compiled(self, function, inputs)

        views = dict(zip(function.inputs, inputs, strict=True))
        wanted = prepared_values(function, views, self._numbers)
        missing = {n: value for value, n in wanted.items() if n not in self._prepared}
        if missing:
            weights = [value for value in function.inputs if value in function.stable]
            part = prune(Function(weights, function.nodes, [*missing.values()]))
            preparation = _Preparation(self, part, [views[value] for value in weights], self._lock)
            self._prepared.update({n: (preparation, i) for i, n in enumerate(missing)})
        sources = [self._prepared[number] for number in wanted.values()]
        extra = [preparation.program.outputs[index] for preparation, index in sources]
        rest = prune(replace(function, inputs=[*function.inputs, *wanted]))
        preparations = list(dict.fromkeys(preparation for preparation, _ in sources))
        return _Compiled(self, rest, inputs, extra, preparations)


def _with_types(function: Function, inputs: Sequence[View]) -> Function:
    """The function with a cast for each input that arrives in another type than was traced.

    An earlier program may have left a blob in a narrower one.
    """
    values, casts = [], []
    for value, view in zip(function.inputs, inputs, strict=True):
        values.append(value)
        if view.dtype != value.dtype:
            values[-1] = Tensor(value.graph, value.shape, view.dtype)
            casts.append(Node(ops.Map(COPY), (values[-1],), (value,)))
    return replace(function, inputs=values, nodes=casts + function.nodes) if casts else function


class _Preparation:
    """Work on weights alone, shared by all the programs that need its results."""

    def __init__(
        self,
        compiler: PipelineCompiler[Lowered],
        function: Function,
        inputs: Sequence[View],
        lock: threading.RLock,
    ) -> None:
        compiled = _Compiled(compiler, function, inputs)
        self.program = _Instance(compiled, compiler.backend, compiler.arena)
        self._inputs, self._lock = inputs, lock
        self._version: int | None = None

    def refresh(self, version: int, arena: Arena) -> None:
        """Bring the results up to date, in the arena of the caller that needs them."""
        if version == self._version:
            return
        with self._lock:
            if version != self._version:
                self.program.arena = arena
                self.program.run(self._inputs)
                self._version = version


class _Compiled:
    """A function's launches and the places of its buffers, which all its instances share."""

    def __init__(
        self,
        compiler: PipelineCompiler[Lowered],
        function: Function,
        inputs: Sequence[View],
        prepared: Sequence[View] = (),
        preparations: Sequence[_Preparation] = (),
    ) -> None:
        takes_sums = (lambda _: False) if function.stable else compiler.takes_sums
        function = fuse(function, compiler.takes_epilogue, takes_sums)
        layout = lay_out(function, [*inputs, *prepared], compiler)
        layout = compiler.join_steps(layout) if function.stable else layout
        lowered = [compiler.lower(step) for step in layout.steps]
        compiler.extend_lifetimes(layout.steps)
        largest = compiler.backend.largest_buffer
        self.arena_bytes, self.lasting = plan_memory(layout, len(function.inputs), largest)
        self.outputs, self.prepared, self.preparations = layout.outputs, prepared, preparations
        self._executable = compiler.link(layout.steps, lowered)
        self._is_taken = False

    def new_executable(self) -> Executable:
        is_taken, self._is_taken = self._is_taken, True
        return self._executable.twin() if is_taken else self._executable


class _Instance(Program):
    """A compiled function with one caller's memory."""

    def __init__(self, compiled: _Compiled, backend: Backend, arena: Arena) -> None:
        self._compiled, self.arena = compiled, arena
        self._executable = compiled.new_executable()
        self._lasting = []
        for buffer in compiled.lasting:
            if buffer.constant is None:
                self._lasting.append(backend.empty((buffer.nbytes,), "uint8"))
            else:
                self._lasting.append(backend.empty(buffer.constant.shape))
                backend.upload(self._lasting[-1], buffer.constant)
        memories = {b: view.memory for b, view in zip(compiled.lasting, self._lasting, strict=True)}
        self.outputs = [view._replace(memory=memories[view.memory]) for view in compiled.outputs]
        self.held_bytes = sum(buffer.nbytes for buffer in compiled.lasting)
        self._bound: tuple[Sequence[View], Arena, int] | None = None

    def run(
        self, inputs: Sequence[View], stable_version: int = 0, timings: list[Timing] | None = None
    ) -> Sequence[View]:
        compiled, arena = self._compiled, self.arena
        for preparation in compiled.preparations:
            preparation.refresh(stable_version, arena)
        arena.reserve(compiled.arena_bytes)
        if self._bound != (inputs, arena, arena.moves):
            self._executable.bind(self._slots(inputs))
            self._bound = inputs, arena, arena.moves
        self._executable.run(timings)
        return self.outputs

    def direct_call(self, fed: Sequence[View], fetched: Sequence[View]) -> DirectCall | None:
        assert self._bound is not None
        inputs, written = [*self._bound[0]], [view.memory for view in self.outputs]
        if any(inputs.count(view) != 1 or not view.size for view in fed):
            return None
        if any(view.memory not in written or not view.size for view in fetched):
            return None
        return self._executable.direct_call(self._slots(inputs), [*map(inputs.index, fed)], fetched)

    def _slots(self, inputs: Sequence[View]) -> list[View]:
        return [*inputs, *self._compiled.prepared, *self._lasting, *self.arena.parts]
