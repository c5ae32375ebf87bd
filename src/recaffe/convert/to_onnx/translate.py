"""Each op as ONNX nodes. All values are float32, as in Caffe."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from recaffe.convert.constants import Constants
from recaffe.convert.to_onnx import qdq, spatial
from recaffe.convert.to_onnx.builder import BOOL, FLOAT, INT64, OPSET, Builder, Operand, Value
from recaffe.convert.to_onnx.hosts import host_rule
from recaffe.convert.to_onnx.idioms import Biased, Mean, MeanPool, Operator
from recaffe.convert.to_onnx.probes import Line, Probes, Size, Unsteady, place
from recaffe.convert.to_onnx.sizes import Sizes
from recaffe.convert.to_onnx.tracing import HostCall, output_names
from recaffe.errors import DefinitionError
from recaffe.formats.calibration import Range
from recaffe.graph import ops
from recaffe.graph.scalar import Expression
from recaffe.graph.tensor import Node, Tensor, broadcast_shape
from recaffe.net.net import Net
from recaffe.net.wiring.wired_layer import errors_at
from recaffe.version import __version__

_COMPARISONS = {"lt": "Less", "le": "LessOrEqual", "eq": "Equal"}
# Protobuf's limit, less room for the nodes.
_MOST_BYTES = (2 << 30) - (32 << 20)
_TO_THE_END = np.iinfo(np.int64).max


class Translator:
    def __init__(self, net: Net, probes: Probes, ranges: Mapping[str, Range]) -> None:
        self._net, self._probes, self._ranges = net, probes, ranges
        # An output computed in place on an input cannot share its name.
        self._outputs = [f"{n}_out" if n in net.inputs else n for n in output_names(net)]
        self._g = g = Builder([*net.inputs, *self._outputs])
        self._sizes = Sizes(g, probes)
        self._constants = Constants(probes.memories)
        self._values = {value: Value(g, name) for name, value in probes.inputs.items()}
        # The comparison behind each float of 0 or 1.
        self._truths: dict[Value, Value] = {}
        for (name, axis), size in probes.free_axes.items():
            g.scope = name
            self._sizes.free.setdefault(size, Value(g, name).size(axis))

    def model(self) -> onnx.ModelProto:
        net, probes = self._net, self._probes
        for twins in probes.nodes:
            node = twins[0]
            if self._is_steady(twins) and self._constants.absorb(node):
                continue
            self._g.scope = node.origins[0].layer if node.origins else ""
            with errors_at(place(net.origin, node)):
                self._values.update(zip(node.outputs, self._translate(twins), strict=True))
        outputs = [
            (self._declared(name, value), self._value(value))
            for name, value in zip(self._outputs, probes.function.outputs, strict=True)
        ]
        if self._g.constant_bytes > _MOST_BYTES:
            raise DefinitionError(f"{net.origin}: the weights exceed the 2 GiB of one ONNX file")
        inputs = [self._declared(name, value) for name, value in probes.inputs.items()]
        graph = self._g.graph(net.name or Path(net.origin).stem, inputs, outputs)
        return helper.make_model_gen_version(
            graph,
            opset_imports=[helper.make_opsetid("", OPSET)],
            producer_name="recaffe",
            producer_version=__version__,
        )

    def _declared(self, name: str, value: Tensor) -> onnx.ValueInfoProto:
        def described(size: Size) -> int | str:
            if not isinstance(size, Line):
                return size
            terms = [free if slope == 1 else f"{slope:.0f}*{free}" for free, slope in size.slopes]
            return " + ".join(terms + [f"{size.offset:.0f}"] * bool(size.offset))

        return helper.make_tensor_value_info(name, FLOAT, [*map(described, self._shape(value))])

    def _is_steady(self, twins: Sequence[Node]) -> bool:
        op = twins[0].op
        if isinstance(op, ops.Constant):
            return all(np.array_equal(op.array, array, equal_nan=True) for array in _arrays(twins))
        # The reference back end knows only the graph's own ops.
        is_plain = type(op).__module__ == ops.__name__
        is_same = all(node.op == op for node in twins)
        return is_plain and is_same and self._probes.is_steady(twins[0].outputs[0])

    def _shape(self, value: Tensor) -> tuple[Size, ...]:
        return self._probes.shape(value)

    def _value(self, value: Tensor) -> Value:
        if value not in self._values:
            self._values[value] = self._g.value(np.asarray(self._constants[value], np.float32))
        return self._values[value]

    def _translate(self, twins: Sequence[Node]) -> Sequence[Value]:
        g, node = self._g, twins[0]
        op, y = node.op, node.outputs[0]
        inputs = self._quantized(node) or [self._value(value) for value in node.inputs]
        match op:
            case ops.Constant():
                return [self._sizes.table(_arrays(twins))]
            case ops.Map():
                return [self._map(twins, inputs)]
            case ops.Reduce("sum"):
                return [g.ReduceSum(inputs[0], _reduced_axes(node))]
            case ops.Reduce("max"):
                return [g.ReduceMax(inputs[0], axes=_reduced_axes(node))]
            case ops.Slice() | ops.Pad():
                return [self._box(twins, inputs[0])]
        if any(twin.op != op for twin in twins):
            raise Unsteady
        match op.core if isinstance(op, Biased) else op:
            case Operator(name, attributes, constants):
                return g.node(name, 1, *inputs, *constants, **dict(attributes))
            case HostCall(wired):
                rule = host_rule(wired.layer)
                assert rule and rule.write
                results = rule.write(g, wired.layer, inputs, [x.shape for x in node.inputs])
                if rule.rows_axis is not None:
                    self._sizes.free[self._probes.free_rows[wired]] = results[0].size(
                        rule.rows_axis
                    )
                return results
            case ops.Reshape():
                return [self._reshape(inputs[0], self._shape(node.inputs[0]), self._shape(y))]
            case ops.Permute(axes):
                return [g.Transpose(inputs[0], perm=axes)]
            case ops.Concat(axis):
                return [g.Concat(*inputs, axis=axis)]
            case ops.MatrixProduct():
                return [g.Gemm(*inputs)]
            case Mean() if y.ndim == 4 and _reduced_axes(node) == [2, 3]:
                return [g.GlobalAveragePool(inputs[0])]
            case Mean():
                return [g.ReduceMean(inputs[0], axes=_reduced_axes(node))]
            case ops.Gather(axes):
                return [self._gather(node, axes, inputs)]
            case ops.ScatterAdd(axes):
                return [self._scatter(node, axes, inputs)]
            case windowed:
                return self._slide(windowed, node, inputs)

    def _quantized(self, node: Node) -> list[Value] | None:
        """The operands in int8, if the node is a calibrated layer's product."""
        core = node.op.core if isinstance(node.op, Biased) else node.op
        if not isinstance(core, qdq.PRODUCTS) or self._g.scope not in self._ranges:
            return None
        x, *weights = node.inputs
        if x in self._constants or not all(value in self._constants for value in weights):
            return None
        arrays, ends = [self._constants[value] for value in weights], self._ranges[self._g.scope]
        return qdq.quantized_operands(self._g, core, self._value(x), x.shape[1], arrays, ends)

    def _slide(self, op: ops.Op, node: Node, inputs: list[Value]) -> Sequence[Value]:
        g, x = self._g, inputs[0]
        given, made = node.inputs[0].shape[2:], node.outputs[0].shape[2:]
        if self._shape(node.inputs[0])[2:] != given:
            raise Unsteady
        match op:
            case ops.Convolution(window, groups):
                return [spatial.convolution(g, inputs, window, groups, given, made)]
            case ops.ConvolutionDataGradient(window, groups):
                return [spatial.deconvolution(g, inputs, window, groups, made, given)]
            case MeanPool(window):
                return [spatial.mean_pool(g, x, window, given, made)]
            case ops.SumPool(window):
                taps = float(math.prod(window.kernel))
                return [spatial.mean_pool(g, x, window, given, made) * taps]
            case ops.MaxPool(window):
                maxima = spatial.max_pool(g, x, window, given, made)
                if len(node.outputs) == 1:
                    return [maxima]
                return [maxima, spatial.winning_taps(g, x, maxima, window, given, made)]
        raise DefinitionError(f"it uses {type(op).__name__}, which has no ONNX form here")

    def _map(self, twins: Sequence[Node], inputs: Sequence[Value]) -> Value:
        node, y = twins[0], twins[0].outputs[0]
        expressions = [twin.op.expression for twin in twins if isinstance(twin.op, ops.Map)]
        result = self._expression(expressions, inputs)
        if "int" in y.dtype:
            limits = np.iinfo(y.dtype)
            result = self._g.Clip(self._g.Round(result), float(limits.min), float(limits.max))
        if broadcast_shape([(), *(x.shape for x in node.inputs)]) != y.shape:
            return self._expanded(result, y)
        return result

    def _expression(self, twins: Sequence[Expression], inputs: Sequence[Value]) -> Value:
        if len({tuple(step[:2] for step in twin.instructions) for twin in twins}) > 1:
            raise Unsteady
        values: list[Value] = []
        for steps in zip(*(twin.instructions for twin in twins), strict=True):
            name, arguments, number = steps[0]
            if name == "load":
                values.append(inputs[int(number)])
            elif name == "const":
                values.append(self._g.value(self._sizes.number([step.value for step in steps])))
            else:
                values.append(self._scalar(name, [values[index] for index in arguments]))
        return values[twins[0].results[0]]

    def _scalar(self, name: str, operands: Sequence[Value]) -> Value:
        g = self._g
        if name == "where":
            condition, *choices = operands
            return g.Where(self._truths.get(condition) or condition.cast(BOOL), *choices)
        if name == "log1p":
            return g.Log(operands[0] + 1.0)
        if name == "ne":
            truth = g.Not(g.Equal(*operands))
        elif name in _COMPARISONS:
            (truth,) = g.node(_COMPARISONS[name], 1, *operands)
        else:
            return g.node(name.capitalize(), 1, *operands)[0]
        result = truth.cast(FLOAT)
        self._truths[result] = truth
        return result

    def _expanded(self, x: Value, like: Tensor) -> Value:
        return self._g.Expand(x, self._sizes.vector(self._shape(like)))

    def _reshape(self, x: Value, old: Sequence[Size], new: Sequence[Size]) -> Value:
        """Write a Reshape, to a constant shape if possible, which toolchains follow more easily."""
        kept = [isinstance(n, Line) and n in old[axis : axis + 1] for axis, n in enumerate(new)]
        sizes = [0 if keep else size for size, keep in zip(new, kept, strict=True)]
        free = sum(isinstance(size, Line) for size in sizes)
        if 0 in new or free + any(kept) > 1:
            return self._g.Reshape(x, self._sizes.vector(new), allowzero=1)
        return x.reshape(*(-1 if isinstance(size, Line) else size for size in sizes))

    def _box(self, twins: Sequence[Node], x: Value) -> Value:
        """A Slice or a Pad: both place a smaller box in a larger one."""
        is_pad = isinstance(twins[0].op, ops.Pad)
        starts, stops, rests = [], [], []
        for op, (given,), (made,), _ in twins:
            assert isinstance(op, ops.Slice | ops.Pad)
            small, large = (given, made) if is_pad else (made, given)
            starts.append(op.start)
            stops.append(np.add(op.start, small.shape).tolist())
            rests.append(np.subtract(large.shape, stops[-1]).tolist())
        start, stop, rest = map(self._probes.sizes, (starts, stops, rests))
        vector = self._sizes.vector
        if is_pad:
            return self._g.Pad(x, vector(start + rest))
        axes = [axis for axis in range(len(start)) if start[axis] or rest[axis]]
        ends = [stop[axis] if rest[axis] else _TO_THE_END for axis in axes]
        return self._g.Slice(x, vector([start[axis] for axis in axes]), vector(ends), axes)

    def _gather(self, node: Node, axes: ops.Shape, inputs: Sequence[Value]) -> Value:
        (table, *indices), (x, *values) = node.inputs, inputs
        # If each index varies along its own axis alone, whole rows are taken.
        if all(i.size == i.shape[axis] for axis, i in zip(axes, indices, strict=True)):
            for axis, value in zip(axes, values, strict=True):
                rows = self._index(value, self._shape(table)[axis]).reshape(-1)
                x = self._g.Gather(x, rows, axis=axis)
            return x
        return self._g.Gather(x.reshape(-1), self._flat_index(table, axes, values))

    def _scatter(self, node: Node, axes: ops.Shape, inputs: Sequence[Value]) -> Value:
        g, (table,) = self._g, node.outputs
        places = self._expanded(self._flat_index(table, axes, inputs[1:]), node.inputs[0])
        zeros = self._expanded(g.value(0.0), table).reshape(-1)
        total = g.ScatterElements(zeros, places.reshape(-1), inputs[0].reshape(-1), reduction="add")
        return self._reshape(total, (), self._shape(table))

    def _flat_index(self, table: Tensor, axes: ops.Shape, indices: Sequence[Value]) -> Value:
        given = dict(zip(axes, indices, strict=True))
        flat = self._g.value(np.zeros((1,) * table.ndim, np.int64))
        for axis, size in enumerate(self._shape(table)):
            if axis in given:
                coordinate = self._index(given[axis], size)
            else:
                coordinate = self._sizes.positions(size, axis, table.ndim)
            flat = flat * self._sizes.vector([size]) + coordinate
        return flat

    def _index(self, value: Value, size: Size) -> Value:
        g = self._g
        last: Operand = (
            g.value(self._sizes.vector([size])).reshape().cast(FLOAT) - 1.0
            if isinstance(size, Line)
            else size - 1.0
        )
        return g.Min(g.Where(g.Greater(value, 0.0), value, 0.0), last).cast(INT64)


def _arrays(twins: Sequence[Node]) -> list[np.typing.NDArray[np.float32]]:
    return [node.op.array for node in twins if isinstance(node.op, ops.Constant)]


def _reduced_axes(node: Node) -> list[int]:
    sizes = zip(node.inputs[0].shape, node.outputs[0].shape, strict=True)
    return [axis for axis, (before, after) in enumerate(sizes) if before != after]
