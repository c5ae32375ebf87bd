"""Sharing programs among input sizes, for a net that keeps meeting new ones.

Compiling for a small image costs more than running on it. So the image goes in the corner of a
canvas a little larger, whose program is already there.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from recaffe.backends.base import Backend, Compiler, DirectCall, Program, Timing
from recaffe.graph import ops
from recaffe.graph.cost import flops
from recaffe.graph.tensor import Function
from recaffe.graph.views import View
from recaffe.net.blobs.synced_memory import SyncedMemory
from recaffe.net.plans.enlarge import Enlargement, enlarge, plan_enlargement

# A net that has met no more sizes than this compiles for each.
EXACT_SIZES = 12
# A size that has come this often gets a program of its own.
RUNS_BEFORE_EXACT = 4
# With more arithmetic than this for each op, the larger canvas costs more than compiling does.
_MOST_FLOPS_AN_OP = 50e6
_CHEAP = (ops.Map, *ops.VIEWS)
_MOST_CANVASES = 256
_MOST_BYTES = 96 << 20


class Canvases:
    def __init__(self) -> None:
        self._sizes_met: Counter[Hashable] = Counter()
        self._known: dict[Hashable, _Canvas] = {}

    def compile(
        self,
        compiler: Compiler,
        function: Function,
        inputs: Sequence[View],
        memories: Sequence[SyncedMemory],
    ) -> Program:
        """A program for the function: its own, or a larger one that similar sizes share.

        A run may overwrite what others left in the same `memories`.
        """
        owner = tuple(memories)
        self._sizes_met[owner] += 1
        is_worthwhile = memories and self._sizes_met[owner] > EXACT_SIZES and _is_light(function)
        enlargement = plan_enlargement(function) if is_worthwhile else None
        if enlargement is None:
            return compiler.compile(function, inputs)
        is_stretched = [value in enlargement.stretches for value in function.inputs]
        layouts = [None if s else view[3:] for s, view in zip(is_stretched, inputs, strict=True)]
        key = owner, enlargement.key, tuple(layouts)
        canvas = self._known.get(key)
        if canvas is None:
            self._make_room()
            canvas = _Canvas(memories[0].backend, compiler, function, inputs, enlargement)
            self._known[key] = canvas
        canvas.last_use = self._sizes_met.total()
        return _OnCanvas(canvas, function, enlargement, lambda x: compiler.compile(function, x))

    def _make_room(self) -> None:
        held = sum(canvas.held_bytes for canvas in self._known.values())
        while len(self._known) >= _MOST_CANVASES or held > _MOST_BYTES:
            oldest, _ = min(self._known.items(), key=lambda item: item[1].last_use)
            held -= self._known.pop(oldest).held_bytes


def _is_light(function: Function) -> bool:
    heavy = [node for node in function.nodes if not isinstance(node.op, _CHEAP)]
    work = [flops(n.op, [x.shape for x in n.inputs], n.outputs[0].shape) for n in heavy]
    return sum(work) < _MOST_FLOPS_AN_OP * len(function.nodes)


class _Canvas:
    def __init__(
        self,
        backend: Backend,
        compiler: Compiler,
        function: Function,
        inputs: Sequence[View],
        enlargement: Enlargement,
    ) -> None:
        self._backend, self.last_use = backend, 0
        self._images = {
            index: backend.empty(enlargement.shape(value), value.dtype)
            for index, value in enumerate(function.inputs)
            if value in enlargement.stretches
        }
        self._true_sizes = backend.empty((len(enlargement.true_sizes),))
        self._program = compiler.compile(enlarge(function, enlargement), self._arguments(inputs))
        images = sum(view.memory.nbytes for view in self._images.values())
        self.held_bytes: int = self._program.held_bytes + images

    def run(
        self,
        inputs: Sequence[View],
        true_sizes: Sequence[int],
        stable_version: int,
        timings: list[Timing] | None,
    ) -> Sequence[View]:
        for index, view in self._images.items():
            image = np.empty(inputs[index].shape, view.dtype)
            self._backend.download(inputs[index], image)
            whole = np.zeros(view.shape, view.dtype)
            whole[tuple(map(slice, image.shape))] = image
            self._backend.upload(view, whole)
        self._backend.upload(self._true_sizes, np.array(true_sizes, np.float32))
        return self._program.run(self._arguments(inputs), stable_version, timings)

    def _arguments(self, inputs: Sequence[View]) -> list[View]:
        return [*(self._images.get(i, view) for i, view in enumerate(inputs)), self._true_sizes]


class _OnCanvas(Program):
    def __init__(
        self,
        canvas: _Canvas,
        function: Function,
        enlargement: Enlargement,
        compile_exactly: Callable[[Sequence[View]], Program],
    ) -> None:
        self._canvas, self._compile_exactly = canvas, compile_exactly
        self._shapes = [value.shape for value in function.outputs]
        self._true_sizes = enlargement.true_sizes
        self._runs = 0
        self._exact: Program | None = None

    def run(
        self, inputs: Sequence[View], stable_version: int = 0, timings: list[Timing] | None = None
    ) -> Sequence[View]:
        if self._runs < RUNS_BEFORE_EXACT:
            self._runs += 1
            outputs = self._canvas.run(inputs, self._true_sizes, stable_version, timings)
            return [v._replace(shape=s) for v, s in zip(outputs, self._shapes, strict=True)]
        if self._exact is None:
            self._exact = self._compile_exactly(inputs)
            self.held_bytes = self._exact.held_bytes
        return self._exact.run(inputs, stable_version, timings)

    def direct_call(self, fed: Sequence[View], fetched: Sequence[View]) -> DirectCall | None:
        return self._exact.direct_call(fed, fetched) if self._exact else None
