"""Give every value a place in a buffer and an order of axes, and make views cost nothing.

The parts of a concatenation or padding are written straight into it, and updates straight over
their targets, wherever the producer can. Everything else is mended by a copy, which is a map.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from recaffe.graph import ops
from recaffe.graph.scalar import COPY, ZERO
from recaffe.graph.tensor import ITEM_SIZES, Function, Node, Origin, Tensor, replaced
from recaffe.graph.views import Order, View, channels_last, dense_strides, plain_order

_COPY = ops.Map(COPY)
_ZERO = ops.Map(ZERO)


@dataclass(eq=False)
class Buffer:
    """Memory as the plan sees it. The memory pass says where it is."""

    nbytes: int
    # The number of the input that it stands for.
    input: int | None = None
    constant: NDArray[Any] | None = None
    # One of the program's allocations, and a distance in bytes from its start.
    slot: int = -1
    offset: int = 0


@dataclass
class Step:
    """One op on views of buffers. It is never a view op, a constant, Concat or Pad."""

    op: ops.Op
    inputs: list[View]
    outputs: list[View]
    origins: tuple[Origin, ...]
    scratch: list[Buffer] = field(default_factory=list)

    def new_scratch(self, shape: ops.Shape, dtype: str = "float32") -> View:
        """Dense memory, holding anything, for this step alone."""
        view = _new_view(shape, dtype, None)
        self.scratch.append(view.memory)
        return view


class Layout(NamedTuple):
    steps: list[Step]
    outputs: list[View]


class LayoutRules:
    """What a back end's kernels need. Maps and reductions must take and write any strides."""

    def input_order(self, node: Node, position: int) -> Order | None:
        """The order that this input should be dense in, or None if any strides will do."""
        return None

    def accepts(self, node: Node, position: int, view: View, order: Order) -> bool:
        """Whether the kernel can do with `view`, having asked for `order`."""
        return view.is_dense(order)

    def output_order(self, node: Node) -> Order | None:
        """The order in which the kernel writes, or None if it can write any."""
        return None

    def writes_with_gaps(self, node: Node) -> bool:
        """Whether an output can be a box within a larger array of its order."""
        return isinstance(node.op, ops.Map)

    def usual_order(self, rank: int) -> Order:
        return channels_last(rank)


def lay_out(function: Function, inputs: Sequence[View], rules: LayoutRules) -> Layout:
    """Give every value a buffer and strides.

    Only the shapes, strides and types of `inputs` matter.
    """
    return _Layout(function, inputs, rules).run()


def elementwise_inputs(op: ops.Op, count: int) -> range:
    """The inputs of which each output element needs only the element in its own place."""
    if isinstance(op, ops.Fused):
        return range(op.arity, count)
    return range(count if isinstance(op, ops.Map) else 0)


def _new_view(shape: ops.Shape, dtype: str, order: Order | None) -> View:
    buffer = Buffer(math.prod(shape) * ITEM_SIZES[dtype])
    return View(buffer, 0, shape, dense_strides(shape, order), dtype)


def _part_starts(node: Node) -> list[ops.Shape]:
    if isinstance(node.op, ops.Pad):
        return [node.op.start]
    assert isinstance(node.op, ops.Concat)
    starts, offset = [], 0
    for part in node.inputs:
        starts.append(replaced((0,) * part.ndim, node.op.axis, offset))
        offset += part.shape[node.op.axis]
    return starts


class _Layout:
    def __init__(self, function: Function, inputs: Sequence[View], rules: LayoutRules) -> None:
        self.function, self.rules = function, rules
        self.steps: list[Step] = []
        self.views = {
            value: View(Buffer(0, input=number), 0, view.shape, view.strides, view.dtype)
            for number, (value, view) in enumerate(zip(function.inputs, inputs, strict=True))
        }
        self.copies: dict[tuple[View, Order], View] = {}
        # What consumers would like: an order, a place in a larger array, or an input to replace.
        self.preferred_orders: dict[Tensor, Order] = {}
        self.containers: dict[Tensor, tuple[Tensor, ops.Shape]] = {}
        self.targets = {value: target for target, value in function.updates}
        for node in reversed(function.nodes):
            self._note_preferences(node)

        sources = {value: value for value in function.inputs}
        self.last_reads: dict[Tensor, float] = {}
        for number, node in enumerate(function.nodes):
            self.last_reads.update({sources[v]: number for v in node.inputs if v in sources})
            if isinstance(node.op, ops.VIEWS) and node.inputs[0] in sources:
                sources[node.outputs[0]] = sources[node.inputs[0]]
        self.last_reads.update({sources[v]: math.inf for v in function.results if v in sources})

    def _note_preferences(self, node: Node) -> None:
        output = node.outputs[0]
        if isinstance(node.op, ops.Concat | ops.Pad):
            for part, start in zip(node.inputs, _part_starts(node), strict=True):
                self.containers[part] = output, start
        elif isinstance(node.op, ops.Reshape):
            if output in self.targets:
                self.targets.setdefault(node.inputs[0], self.targets[output])
        elif not isinstance(node.op, ops.Map):
            for position, value in enumerate(node.inputs):
                if (order := self.rules.input_order(node, position)) is not None:
                    self.preferred_orders[value] = order

    def run(self) -> Layout:
        for number, node in enumerate(self.function.nodes):
            inputs, output = [self.views[value] for value in node.inputs], node.outputs[0]
            if isinstance(node.op, ops.VIEWS):
                self.views[output] = self._view(node, inputs[0])
            elif isinstance(node.op, ops.Constant):
                self.views[output] = _new_view(output.shape, output.dtype, None)
                self.views[output].memory.constant = node.op.array
            elif isinstance(node.op, ops.Concat | ops.Pad):
                self._assemble(node, inputs)
            else:
                self._compute(number, node, inputs)

        outputs = [self._private(self.views[value]) for value in self.function.outputs]
        late = [
            (self._private(self.views[value]), self.views[target])
            for target, value in self.function.updates
            if self.views[value].memory is not self.views[target].memory
            or not self.views[value].is_dense()
        ]
        for source, target in late:
            self._add(_COPY, [source], [target], self.steps[-1].origins if self.steps else ())
        return Layout(self.steps, outputs)

    def _private(self, view: View) -> View:
        return view if view.memory.input is None else self._copy(view, view.order, ())

    def _view(self, node: Node, source: View) -> View:
        shape = node.outputs[0].shape
        if isinstance(node.op, ops.Permute):
            return source.permute(node.op.axes)
        if isinstance(node.op, ops.Slice):
            return source.box(node.op.start, shape)
        view = source.reshape(shape)
        if view is None:
            view = self._copy(source, plain_order(len(source.shape)), node.origins).reshape(shape)
        assert view is not None
        return view

    def _assemble(self, node: Node, parts: list[View]) -> None:
        output = node.outputs[0]
        whole = self._container(output, max(parts, key=lambda part: part.size).order)
        for part, start in zip(parts, _part_starts(node), strict=True):
            place = whole.box(start, part.shape)
            if part != place:
                self._add(_COPY, [part], [place], node.origins)
        if isinstance(node.op, ops.Pad):
            rest, zeros = whole, (0,) * output.ndim
            for axis in whole.order:
                first = node.op.start[axis]
                last = first + parts[0].shape[axis]
                for low, high in ((0, first), (last, output.shape[axis])):
                    size = replaced(rest.shape, axis, high - low)
                    self._add(_ZERO, [], [rest.box(replaced(zeros, axis, low), size)], node.origins)
                inside = replaced(rest.shape, axis, last - first)
                rest = rest.box(replaced(zeros, axis, first), inside)

    def _container(self, value: Tensor, order: Order) -> View:
        if value not in self.views:
            order = self.preferred_orders.get(value, order)
            place = self._place_in_container(value, order, any_order=False)
            self.views[value] = place or _new_view(value.shape, value.dtype, order)
        return self.views[value]

    def _place_in_container(self, value: Tensor, order: Order, any_order: bool) -> View | None:
        if value not in self.containers:
            return None
        container, start = self.containers[value]
        whole = self._container(container, order)
        steps = [whole.strides[axis] for axis in order if whole.shape[axis] > 1]
        fits = whole.dtype == value.dtype and (any_order or steps == sorted(steps, reverse=True))
        return whole.box(start, value.shape) if fits else None

    def _compute(self, number: int, node: Node, inputs: list[View]) -> None:
        rules = self.rules
        if not isinstance(node.op, ops.Map):
            for position, view in enumerate(inputs):
                order = rules.input_order(node, position)
                if order is not None and not rules.accepts(node, position, view, order):
                    inputs[position] = self._copy(view, order, node.origins)
        required = rules.output_order(node)
        natural = required if required is not None else self._natural_order(node, inputs)
        for value in node.outputs:
            order = natural if required is not None else self.preferred_orders.get(value, natural)
            place = self._place_over_target(number, node, value, inputs, required)
            if place is None and rules.writes_with_gaps(node):
                place = self._place_in_container(value, order, any_order=required is None)
            self.views[value] = place or _new_view(value.shape, value.dtype, order)
        self._add(node.op, inputs, [self.views[value] for value in node.outputs], node.origins)

    def _natural_order(self, node: Node, inputs: list[View]) -> Order:
        """The order of a full-sized operand, and for choice of one that a kernel wrote.

        An update keeps to its targets' order instead, so that only the gradient is transposed.
        """
        shape = node.op.shape if isinstance(node.op, ops.Reduce) else node.outputs[0].shape
        full = [view for view in inputs if view.shape == shape]
        is_update = any(value in self.targets for value in node.outputs)
        full.sort(key=lambda view: (view.memory.input is not None) != is_update)
        return full[0].order if full else self.rules.usual_order(len(shape))

    def _place_over_target(
        self, number: int, node: Node, value: Tensor, inputs: list[View], required: Order | None
    ) -> View | None:
        target = self.targets.get(value)
        if target is None or self.last_reads.get(target, -1) > number:
            return None
        place = self.views[target].reshape(value.shape)
        if place is None or place.dtype != value.dtype:
            return None
        if required is not None and not place.is_dense(required):
            return None
        safe = elementwise_inputs(node.op, len(inputs))
        for position, view in enumerate(inputs):
            same = view.shape == place.shape and view.is_dense()
            if view.memory is place.memory and not (position in safe and same):
                return None
        return place

    def _copy(self, source: View, order: Order, origins: tuple[Origin, ...]) -> View:
        # An input's memory may have been updated since it was last copied.
        if (source, order) not in self.copies or source.memory.input is not None:
            self.copies[source, order] = _new_view(source.shape, source.dtype, order)
            self._add(_COPY, [source], [self.copies[source, order]], origins)
        return self.copies[source, order]

    def _add(
        self, op: ops.Op, inputs: list[View], outputs: list[View], origins: tuple[Origin, ...]
    ) -> None:
        if 0 not in outputs[0].shape:
            self.steps.append(Step(op, inputs, outputs, origins))
