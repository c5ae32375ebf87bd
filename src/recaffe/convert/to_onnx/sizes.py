"""Sizes and numbers that the exported model works out as it runs."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe.convert.to_onnx.builder import FLOAT, Builder, Operand, Value
from recaffe.convert.to_onnx.probes import Line, Probes, Size, Unsteady


class Sizes:
    def __init__(self, builder: Builder, probes: Probes) -> None:
        self._g, self._probes = builder, probes
        # Each free size, as an int64 array of one element.
        self.free: dict[str, Value] = {}

    def vector(self, sizes: Sequence[Size]) -> Operand:
        """The sizes as one int64 array."""
        parts: list[Operand] = []
        for is_line, run in itertools.groupby(sizes, lambda size: isinstance(size, Line)):
            lines = list(run)
            parts += map(self._whole, lines) if is_line else [np.array(lines)]
        if len(parts) > 1:
            return self._g.Concat(*parts, axis=0)
        return parts[0] if parts else []

    def positions(self, size: Size, axis: int, rank: int) -> Value:
        """0, 1, 2 ... in int64, shaped to broadcast along one axis."""
        shape = [-1 if each == axis else 1 for each in range(rank)]
        if not isinstance(size, Line):
            return self._g.value(np.arange(size).reshape(shape))
        return self._g.Range(0, self._whole(size).reshape(), 1).reshape(*shape)

    def number(self, seen: Sequence[float]) -> Operand:
        """A constant of an expression, such as a divisor, given its value in each trace."""
        if len({np.float32(value).tobytes() for value in seen}) == 1:
            return float(seen[0])
        try:
            return self._real(self._probes.line(seen))
        except Unsteady:
            if not all(seen):
                raise
            return self._g.Reciprocal(self._real(self._probes.line([1 / y for y in seen])))

    def table(self, seen: Sequence[NDArray[Any]]) -> Value:
        """An array that grows along one axis, in equal steps."""
        shape = self._probes.sizes([array.shape for array in seen])
        free = [axis for axis, size in enumerate(shape) if isinstance(size, Line)]
        if len(free) != 1:
            raise Unsteady
        (axis,) = free
        first = seen[0].take([0], axis)
        step = seen[0].take([1], axis) - first
        for array in seen:
            if not np.array_equal(array, first + step * np.indices(array.shape, sparse=True)[axis]):
                raise Unsteady
        positions = self.positions(shape[axis], axis, len(shape)).cast(FLOAT)
        return self._g.Add(positions * step, first)

    def _whole(self, line: Any) -> Value:
        terms = [self.free[n] if s == 1 else self.free[n] * int(s) for n, s in line.slopes]
        total: Value = functools.reduce(operator.add, terms)
        return total + int(line.offset) if line.offset else total

    def _real(self, line: Line) -> Value:
        terms = [self.free[name].reshape().cast(FLOAT) * slope for name, slope in line.slopes]
        return functools.reduce(operator.add, terms, self._g.value(float(line.offset)))
