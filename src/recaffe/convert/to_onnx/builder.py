"""Writing ONNX nodes as Python expressions: `g.Relu(x * 2.0)`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

# ScatterElements can add from 16 on. From 18 on, more attributes become inputs.
OPSET = 17
FLOAT, INT64, BOOL = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64, onnx.TensorProto.BOOL
# Constants up to this many values are stored once however often they are used.
_SHARED_SIZE = 16


@dataclass(frozen=True)
class Value:
    builder: Builder
    name: str

    # Makes NumPy arrays defer to our reflected operators.
    __array_ufunc__ = None

    def __add__(self, other: Operand) -> Value:
        return self.builder.Add(self, other)

    def __sub__(self, other: Operand) -> Value:
        return self.builder.Sub(self, other)

    def __mul__(self, other: Operand) -> Value:
        return self.builder.Mul(self, other)

    def __truediv__(self, other: Operand) -> Value:
        return self.builder.Div(self, other)

    def reshape(self, *shape: int) -> Value:
        """The value in another shape, where 0 copies a size and -1 takes what is left."""
        return self.builder.Reshape(self, shape)

    def slice(self, axis: int, start: int, stop: int) -> Value:
        return self.builder.Slice(self, [start], [stop], [axis])

    def size(self, axis: int) -> Value:
        """The size of an axis, as an int64 array of one element."""
        return self.builder.Shape(self).slice(0, axis, axis + 1)

    def cast(self, to: int) -> Value:
        return self.builder.Cast(self, to=to)


# Whole numbers become int64 constants, and other numbers float32.
Operand = Value | ArrayLike


class Builder:
    """Collects the nodes and constants of an ONNX graph.

    Each capitalised attribute is the ONNX operator of that name.
    """

    def __init__(self, reserved_names: Iterable[str]) -> None:
        # What new nodes are named after: the layer being written.
        self.scope = ""
        self._nodes: list[onnx.NodeProto] = []
        self._arrays: dict[str, np.ndarray[Any, Any]] = {}
        self._shared: dict[object, Value] = {}
        self._taken = set(reserved_names)
        self._counts: Counter[str] = Counter()

    def __getattr__(self, operator: str) -> Callable[..., Value]:
        if not operator[0].isupper():
            raise AttributeError(operator)
        return lambda *inputs, **attributes: self.node(operator, 1, *inputs, **attributes)[0]

    def node(
        self, operator: str, count: int, *inputs: Operand | None, **attributes: Any
    ) -> list[Value]:
        """A node with `count` outputs. An input of None is left out."""
        names = ["" if value is None else self.value(value).name for value in inputs]
        outputs = [self._fresh(operator) for _ in range(count)]
        self._nodes.append(helper.make_node(operator, names, outputs, outputs[0], **attributes))
        return [Value(self, name) for name in outputs]

    def value(self, operand: Operand) -> Value:
        if isinstance(operand, Value):
            return operand
        array = np.asarray(operand)
        is_whole = array.dtype.kind in "iu" or (isinstance(operand, tuple | list) and not operand)
        array = np.asarray(array, np.int64 if is_whole else np.float32)
        is_small = array.size <= _SHARED_SIZE
        key = (array.dtype, array.shape, array.tobytes()) if is_small else object()
        if key not in self._shared:
            self._shared[key] = Value(self, self._fresh("constant"))
            self._arrays[self._shared[key].name] = array
        return self._shared[key]

    def raw(self, array: np.ndarray[Any, Any]) -> Value:
        """A constant that keeps its own type."""
        name = self._fresh("constant")
        self._arrays[name] = array
        return Value(self, name)

    @property
    def constant_bytes(self) -> int:
        return sum(array.nbytes for array in self._arrays.values())

    def graph(
        self,
        name: str,
        inputs: Sequence[onnx.ValueInfoProto],
        outputs: Sequence[tuple[onnx.ValueInfoProto, Value]],
    ) -> onnx.GraphProto:
        """The finished graph: only what the outputs need, each under its declared name."""
        computed = {output for node in self._nodes for output in node.output}
        renamed: dict[str, str] = {}
        for declared, value in outputs:
            if value.name in renamed or value.name not in computed:
                value = self.Identity(value)
            renamed[value.name] = declared.name
        needed, nodes = set(renamed), []
        for node in reversed(self._nodes):
            if not needed.isdisjoint(node.output):
                needed.update(node.input)
                nodes.append(_renamed(node, renamed))
        graph = helper.make_graph(nodes[::-1], name, inputs, [declared for declared, _ in outputs])
        for constant, array in self._arrays.items():
            if constant in needed:
                graph.initializer.append(numpy_helper.from_array(array, constant))
        return graph

    def _fresh(self, kind: str) -> str:
        name = stem = f"{self.scope}/{kind}"
        while name in self._taken:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name


def _renamed(node: onnx.NodeProto, names: Mapping[str, str]) -> onnx.NodeProto:
    node.input[:] = [names.get(name, name) for name in node.input]
    node.output[:] = [names.get(name, name) for name in node.output]
    return node
