"""The way from a function to a program that every tuned back end takes.

share repeats -> fold -> select kernels -> hoist weight work -> fuse -> lay out -> lower -> place
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Generic, TypeVar

from recaffe.backends.base import Backend, Compiler, Options, Program, Timing
from recaffe.backends.tuning import Tuner
from recaffe.graph import ops
from recaffe.graph.passes.fold import fold_affine, fold_transposes
from recaffe.graph.passes.fuse import fuse
from recaffe.graph.passes.hoist import prepared_values
from recaffe.graph.passes.layout import LayoutRules, Step, lay_out
from recaffe.graph.passes.memory import plan_memory
from recaffe.graph.passes.prune import prune, share_repeats
from recaffe.graph.scalar import COPY
from recaffe.graph.tensor import Function, Node, Tensor
from recaffe.graph.views import View

# Whatever a back end makes of a step.
Lowered = TypeVar("Lowered")


class Executable(ABC):
    """Launches in order, whose arguments are offsets into numbered slots."""

    @abstractmethod
    def bind(self, slots: Sequence[View]) -> None:
        """Each slot starts at its view's offset. Called again whenever one has moved.

        The caller keeps the memory alive. Holding on to it here would pin outgrown arenas.
        """

    @abstractmethod
    def run(self, timings: list[Timing] | None) -> None: ...


class PipelineCompiler(Compiler, LayoutRules, Generic[Lowered]):
    def __init__(self, backend: Backend, options: Options) -> None:
        self.backend, self.options = backend, options
        self.arena = backend.empty((0,), "uint8")
        self.arena_count = 0
        self.tuner = Tuner(self.device_description(), options.precision, options.tune)
        self._numbers: dict[Hashable, int] = {}
        self._prepared: dict[int, tuple[_Preparation, int]] = {}

    def device_description(self) -> str:
        """All about the hardware and its driver that tuning results depend on."""
        return self.backend.name

    def select(self, function: Function) -> Function:
        """Rewrite ops into the back end's own, such as packing and a product of packed weights."""
        return function

    @abstractmethod
    def takes_epilogue(self, node: Node) -> bool: ...

    @abstractmethod
    def lower(self, step: Step) -> Lowered:
        """Choose kernels. Buffers have no place yet, and the step may still ask for scratch."""

    def extend_lifetimes(self, steps: Sequence[Step]) -> None:
        """Before buffers are placed, keep some alive for longer, as a later step's scratch."""

    @abstractmethod
    def link(self, steps: Sequence[Step], lowered: Sequence[Lowered]) -> Executable:
        """Every buffer now has its slot and offset."""

    def compile(self, function: Function, inputs: Sequence[View]) -> Program:
        function = share_repeats(fold_transposes(_with_types(function, inputs)))
        function = prune(share_repeats(self.select(fold_affine(function))))
        if not function.stable:
            return _Placed(self, function, inputs)

        views = dict(zip(function.inputs, inputs, strict=True))
        wanted = prepared_values(function, views, self._numbers)
        missing = {n: value for value, n in wanted.items() if n not in self._prepared}
        if missing:
            weights = [value for value in function.inputs if value in function.stable]
            part = prune(Function(weights, function.nodes, [*missing.values()]))
            preparation = _Preparation(self, part, [views[value] for value in weights])
            self._prepared.update({n: (preparation, i) for i, n in enumerate(missing)})
        sources = [self._prepared[number] for number in wanted.values()]
        extra = [preparation.program.outputs[index] for preparation, index in sources]
        rest = prune(replace(function, inputs=[*function.inputs, *wanted]))
        preparations = list(dict.fromkeys(preparation for preparation, _ in sources))
        return _Placed(self, rest, inputs, extra, preparations)


def _with_types(function: Function, inputs: Sequence[View]) -> Function:
    """An earlier program may have left a blob in a narrower type than the trace assumes."""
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
        self, compiler: PipelineCompiler[Lowered], function: Function, inputs: Sequence[View]
    ) -> None:
        self.program = _Placed(compiler, function, inputs)
        self._inputs = inputs
        self._version: int | None = None

    def refresh(self, version: int) -> None:
        if version != self._version:
            self.program.run(self._inputs)
            self._version = version


class _Placed(Program):
    def __init__(
        self,
        compiler: PipelineCompiler[Lowered],
        function: Function,
        inputs: Sequence[View],
        prepared: Sequence[View] = (),
        preparations: Sequence[_Preparation] = (),
    ) -> None:
        backend = compiler.backend
        function = fuse(function, compiler.takes_epilogue)
        layout = lay_out(function, [*inputs, *prepared], compiler)
        lowered = [compiler.lower(step) for step in layout.steps]
        compiler.extend_lifetimes(layout.steps)
        self._arena_bytes, lasting = plan_memory(layout, len(function.inputs))
        self._lasting = []
        for buffer in lasting:
            if buffer.constant is None:
                self._lasting.append(backend.empty((buffer.nbytes,), "uint8"))
            else:
                self._lasting.append(backend.empty(buffer.constant.shape))
                backend.upload(self._lasting[-1], buffer.constant)
        memories = {b: view.memory for b, view in zip(lasting, self._lasting, strict=True)}
        self.outputs = [view._replace(memory=memories[view.memory]) for view in layout.outputs]
        self.held_bytes = sum(buffer.nbytes for buffer in lasting)

        self._executable = compiler.link(layout.steps, lowered)
        self._compiler, self._prepared, self._preparations = compiler, prepared, preparations
        self._bound: tuple[Sequence[View], int] | None = None

    def run(
        self, inputs: Sequence[View], stable_version: int = 0, timings: list[Timing] | None = None
    ) -> Sequence[View]:
        for preparation in self._preparations:
            preparation.refresh(stable_version)
        compiler = self._compiler
        if compiler.arena.shape[0] < self._arena_bytes:
            # Let go of the old arena first, so that the two never add up.
            compiler.arena = compiler.backend.empty((0,), "uint8")
            compiler.arena = compiler.backend.empty((self._arena_bytes,), "uint8")
            compiler.arena_count += 1
        if self._bound != (inputs, compiler.arena_count):
            self._executable.bind([*inputs, *self._prepared, compiler.arena, *self._lasting])
            self._bound = inputs, compiler.arena_count
        self._executable.run(timings)
        return self.outputs
