"""Values, the nodes that compute them, and the graph that records nodes in order."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from recaffe.graph import ops
from recaffe.graph.ops import Op, Shape
from recaffe.graph.scalar import COPY, Expression, Instruction

ITEM_SIZES = {"float32": 4, "int32": 4, "bfloat16": 2, "float16": 2, "uint8": 1, "int8": 1}


class ShapeMismatch(ValueError):
    """An op was given shapes that do not fit. Whoever traces a layer adds the layer's name."""


class Origin(NamedTuple):
    """What a node was written for: a layer, and `forward`, `backward` or `update`."""

    layer: str
    stage: str


class Node(NamedTuple):
    op: Op
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    origins: tuple[Origin, ...] = ()


class Graph:
    """Records a node for every operation on its tensors."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.origins: tuple[Origin, ...] = ()
        # Passes tell tensors apart with `==`. In a user's function it must mean what NumPy's does.
        self.compares_elements = False

    def input(self, shape: Sequence[int], dtype: str = "float32") -> Tensor:
        """A value that no node computes."""
        return Tensor(self, tuple(shape), dtype)

    def apply(
        self, op: Op, inputs: Sequence[Tensor], shape: Sequence[int], dtype: str = "float32"
    ) -> Tensor:
        output = Tensor(self, tuple(shape), dtype)
        self.nodes.append(Node(op, tuple(inputs), (output,), self.origins))
        return output

    def constant(self, values: ArrayLike) -> Tensor:
        array = np.array(values, np.float32, order="C")
        return self.apply(ops.Constant(array), (), array.shape)

    def full(self, shape: Sequence[int], value: float) -> Tensor:
        expression = Expression((Instruction("const", (), float(value)),), (0,))
        return self.apply(ops.Map(expression), (), shape)

    @contextmanager
    def recording(self, origins: tuple[Origin, ...]) -> Iterator[list[Node]]:
        """Divert new nodes to a list of their own, so that a pass can write with tensors."""
        outer = self.nodes, self.origins
        self.nodes, self.origins = [], origins
        try:
            yield self.nodes
        finally:
            self.nodes, self.origins = outer


class Tensor:
    """An immutable value. Operators broadcast as NumPy's do; for `==`, see `Graph`."""

    __slots__ = ("dtype", "graph", "shape")
    # Makes NumPy scalars defer to our reflected operators.
    __array_ufunc__ = None

    def __init__(self, graph: Graph, shape: Shape, dtype: str = "float32") -> None:
        self.graph = graph
        self.shape = shape
        self.dtype = dtype

    def __repr__(self) -> str:
        return f"Tensor({self.shape}, {self.dtype})"

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no value while a layer is traced; select with where()")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __neg__(self) -> Tensor:
        return elementwise("neg", self)

    def __abs__(self) -> Tensor:
        return elementwise("abs", self)

    def __add__(self, other: Operand) -> Tensor:
        return self if _is(other, 0) else elementwise("add", self, other)

    def __sub__(self, other: Operand) -> Tensor:
        return self if _is(other, 0) else elementwise("sub", self, other)

    def __rsub__(self, other: float) -> Tensor:
        return elementwise("sub", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return self if _is(other, 1) else elementwise("mul", self, other)

    def __truediv__(self, other: Operand) -> Tensor:
        return self if _is(other, 1) else elementwise("div", self, other)

    def __rtruediv__(self, other: float) -> Tensor:
        return elementwise("div", other, self)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rpow__(self, base: float) -> Tensor:
        return elementwise("pow", self.graph.constant(base), self)

    def __pow__(self, exponent: Operand) -> Tensor:
        if isinstance(exponent, _ARRAYS):
            return elementwise("pow", self, exponent)
        if exponent == 0:
            return self.graph.full(self.shape, 1)
        if exponent in (1, 2):
            return self if exponent == 1 else self * self
        if exponent == 0.5:
            return elementwise("sqrt", self)
        if exponent in (-1, -0.5):
            return 1 / self**-exponent
        return elementwise("pow", self, exponent)

    def __eq__(self, other: Any) -> Any:
        return elementwise("eq", self, other) if self.graph.compares_elements else self is other

    def __ne__(self, other: Any) -> Any:
        return elementwise("ne", self, other) if self.graph.compares_elements else self is not other

    __hash__ = object.__hash__

    def __lt__(self, other: Operand) -> Tensor:
        return elementwise("lt", self, other)

    def __le__(self, other: Operand) -> Tensor:
        return elementwise("le", self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return elementwise("lt", other, self)

    def __ge__(self, other: Operand) -> Tensor:
        return elementwise("le", other, self)

    def __matmul__(self, other: Tensor) -> Tensor:
        if self.ndim != 2 or other.ndim != 2 or self.shape[1] != other.shape[0]:
            raise ShapeMismatch(f"cannot multiply matrices {self.shape} and {other.shape}")
        return self.graph.apply(ops.MatrixProduct(), (self, other), (self.shape[0], other.shape[1]))

    def astype(self, dtype: str) -> Tensor:
        if dtype == self.dtype:
            return self
        return self.graph.apply(ops.Map(COPY), (self,), self.shape, dtype)

    def broadcast_to(self, shape: Sequence[int]) -> Tensor:
        shape = tuple(shape)
        if broadcast_shape([self.shape, shape]) != shape:
            raise ShapeMismatch(f"cannot broadcast {self.shape} to {shape}")
        return self if shape == self.shape else self.graph.apply(ops.Map(COPY), (self,), shape)

    def reshape(self, shape: Sequence[int]) -> Tensor:
        """One size may be -1, for what the others leave."""
        shape = asked = tuple(shape)
        if shape.count(-1) == 1 and (rest := -math.prod(shape)) > 0:
            shape = replaced(shape, shape.index(-1), self.size // rest)
        if shape == self.shape:
            return self
        if math.prod(shape) != self.size or min(shape, default=0) < 0:
            raise ShapeMismatch(f"cannot reshape {self.shape} to {asked}")
        return self.graph.apply(ops.Reshape(), (self,), shape, self.dtype)

    def permute(self, axes: Sequence[int]) -> Tensor:
        axes = tuple(axes)
        if sorted(axes) != list(range(self.ndim)):
            raise ShapeMismatch(f"{axes} is not an order of the axes of {self.shape}")
        if axes == tuple(range(self.ndim)):
            return self
        shape = [self.shape[axis] for axis in axes]
        return self.graph.apply(ops.Permute(axes), (self,), shape, self.dtype)

    def transpose(self) -> Tensor:
        return self.permute(range(self.ndim)[::-1])

    def box(self, start: Sequence[int], shape: Sequence[int]) -> Tensor:
        """The part of this shape that begins at `start`."""
        start, shape = tuple(start), tuple(shape)
        for first, size, limit in zip(start, shape, self.shape, strict=True):
            if first < 0 or size < 0 or first + size > limit:
                raise ShapeMismatch(f"{shape} at offset {start} does not fit in {self.shape}")
        if shape == self.shape:
            return self
        return self.graph.apply(ops.Slice(start), (self,), shape, self.dtype)

    def slice(self, axis: int, start: int, stop: int) -> Tensor:
        zeros = (0,) * self.ndim
        return self.box(replaced(zeros, axis, start), replaced(self.shape, axis, stop - start))

    def sum(self, axes: Axes | None = None) -> Tensor:
        """Add along axes. The reduced axes (all by default) stay, with size 1."""
        return self._reduce("sum", axes)

    def mean(self, axes: Axes | None = None) -> Tensor:
        """Average along axes. The reduced axes (all by default) stay, with size 1."""
        total = self.sum(axes)
        return total * (total.size / max(self.size, 1))

    def max(self, axes: Axes | None = None) -> Tensor:
        """The largest along axes. The reduced axes (all by default) stay, with size 1."""
        return self._reduce("max", axes)

    def _reduce(self, kind: Any, axes: Axes | None) -> Tensor:
        shape = list(self.shape)
        axes = [axes] if isinstance(axes, int) else axes
        for axis in range(self.ndim) if axes is None else axes:
            if not -self.ndim <= axis < self.ndim:
                raise ShapeMismatch(f"{self.shape} has no axis {axis}")
            shape[axis] = 1
        if tuple(shape) == self.shape:
            return self
        return self.graph.apply(ops.Reduce(kind, self.shape, COPY), (self,), shape)


Operand = Tensor | float
Axes = int | Sequence[int]
_ARRAYS = Tensor, np.ndarray


@dataclass
class Function:
    """A graph with a boundary: what passes transform and back ends compile.

    Each update names an input whose memory holds the new value after the run; every node sees
    the old one. `stable` inputs, the weights of a net that is not training, change rarely.
    """

    inputs: list[Tensor]
    nodes: list[Node]
    outputs: list[Tensor]
    updates: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    stable: frozenset[Tensor] = frozenset()

    @property
    def results(self) -> list[Tensor]:
        return self.outputs + [value for _, value in self.updates]


def elementwise(name: str, *operands: Operand) -> Tensor:
    """A map of one scalar operation over tensors, arrays and numbers."""
    tensors: list[Tensor] = []
    instructions = []
    for operand in operands:
        if isinstance(operand, np.ndarray) and operand.ndim:
            operand = next(o for o in operands if isinstance(o, Tensor)).graph.constant(operand)
        if isinstance(operand, Tensor):
            instructions.append(Instruction("load", (), len(tensors)))
            tensors.append(operand)
        else:
            instructions.append(Instruction("const", (), float(operand)))
    instructions.append(Instruction(name, tuple(range(len(operands)))))
    op = ops.Map(Expression(tuple(instructions), (len(operands),)))
    return tensors[0].graph.apply(op, tensors, broadcast_shape([t.shape for t in tensors]))


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    result = shapes[0]
    for shape in shapes[1:]:
        if shape != result:
            rank = max(len(shape), len(result))
            pairs = list(zip(with_rank(result, rank), with_rank(shape, rank), strict=True))
            if any(a != b and 1 not in (a, b) for a, b in pairs):
                raise ShapeMismatch(f"shapes {' and '.join(map(str, shapes))} do not match")
            result = tuple([b if a == 1 else a for a, b in pairs])
    return result


def with_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def replaced(shape: Shape, axis: int, size: int) -> Shape:
    changed = list(shape)
    changed[axis] = size
    return tuple(changed)


def _is(operand: Operand, number: float) -> bool:
    return not isinstance(operand, _ARRAYS) and operand == number
