"""The kernel that applies one of Winograd's transforms to a square of vectors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from recaffe.backends.convolution.winograd import Matrix, matrices, transposed
from recaffe.codegen.access import Access, read
from recaffe.codegen.builder import Builder, Value

# The sides of tile that are worth having.
SIDES = (4, 6, 7, 8)


class Transform(NamedTuple):
    """A transform of Winograd's F(outputs, taps). A gradient goes through the transpose."""

    part: Literal["input", "weights", "output"]
    outputs: int
    taps: int
    transposed: bool = False

    def matrix(self) -> Matrix:
        matrix: Matrix = getattr(matrices(self.outputs, self.taps), self.part)
        return transposed(matrix) if self.transposed else matrix


def _combine(k: Builder, factors: Sequence[float], values: Sequence[Value]) -> Value:
    terms = sorted(
        ((f, v) for f, v in zip(factors, values, strict=True) if f), key=lambda t: t[0] != 1
    )
    total = terms[0][1] if terms[0][0] == 1 else terms[0][1] * terms[0][0]
    for factor, value in terms[1:]:
        total = k.fma(value, factor, total)
    return total


def _apply(k: Builder, matrix: Matrix, values: Sequence[Value]) -> list[Value]:
    """Multiply vectors by a transform's matrix.

    Opposite points give rows, or columns, that differ only in signs, and so share their work.
    """
    lone = 1 + max(len(matrix), len(values)) % 2
    if len(matrix) >= len(values):
        results = [_combine(k, row, values) for row in matrix[:lone]]
        for row, opposite in zip(matrix[lone:-1:2], matrix[lone + 1 :: 2], strict=True):
            mean, half = (
                _combine(
                    k, [(a + sign * b) / 2 for a, b in zip(row, opposite, strict=True)], values
                )
                for sign in (1, -1)
            )
            results += [mean + half, mean - half]
        return [*results, _combine(k, matrix[-1], values)]
    pairs = list(zip(values[lone:-1:2], values[lone + 1 :: 2], strict=True))
    terms = [*values[:lone], values[-1], *(a + b for a, b in pairs), *(a - b for a, b in pairs)]
    results = []
    for row in matrix:
        factors = list(zip(row[lone:-1:2], row[lone + 1 :: 2], strict=True))
        shared = [(a + sign * b) / 2 for sign in (1, -1) for a, b in factors]
        results.append(_combine(k, [*row[:lone], row[-1], *shared], terms))
    return results


def spare_bytes(lanes: int) -> int:
    return max(SIDES) ** 2 * lanes * 4


def transform_kernel(k: Builder, transform: Transform, listed: str | None) -> None:
    """T X T' for `count` squares of vectors, with `spare_bytes` to work in.

    The elements of a square are a step apart, or, given their type as `listed`, wherever the table
    at `source` says. Squares are adjacent, but in the target only so many to a panel.
    """
    source, target, count, spare = k.parameters(4)
    matrix, size, kind = transform.matrix(), k.lanes * 4, Access(listed or "float32")
    high, wide = len(matrix), len(matrix[0])
    panel, within = k.variable(target), k.variable(k.integer(0))

    with k.loop(0, count) as index:
        with k.loop(0, wide) as column:
            values = []
            for row in range(wide):
                number = column + row * wide
                start = (
                    k.word(source, number)
                    if listed
                    else source + number * k.argument("source_step")
                )
                values.append(read(k, kind, start + index * (k.lanes * kind.size)))
                k.prefetch(start + index * (k.lanes * kind.size), k.argument("source_ahead"))
            for row, value in enumerate(_apply(k, matrix, values)):
                k.store(value, spare, (column + row * wide) * size)
        with k.loop(0, high) as line:
            values = [k.load(k.vector(), spare, (line * wide + at) * size) for at in range(wide)]
            for at, value in enumerate(_apply(k, matrix, values)):
                offset = (line * high + at) * k.argument("target_step")
                k.store(value, panel.get() + within.get(), offset)
        within.add(size)
        with k.when(within.get().equals(k.argument("line_bytes"))):
            within.set(0)
            panel.add(k.argument("panel_bytes"))
