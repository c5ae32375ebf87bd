"""What kernels know of a processor: its vectors, its registers, and how it multiplies each type.

Products work in 32-bit words, each of which holds one float32, two bfloat16s or four bytes that
are adjacent along the depth. A line of a panel has one word for each of its columns.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from recaffe.codegen.builder import Builder, Value, Variable
from recaffe.graph.tensor import ITEM_SIZES

# The sums of a tile: for each row, one for each vector of its width.
Totals = Sequence[Sequence[Variable]]
# As an int32, the sign bits of four bytes.
SIGN_BITS = -0x7F7F7F80


@dataclass(frozen=True)
class Multiplier:
    """The inner step of a product whose left operand is of `dtype`.

    This one multiplies float32 in vector registers. Others override `multiply_add`, or `step`.
    """

    dtype: str
    lanes: int
    registers: int

    # The time that a word takes, in float32 multiply-adds.
    cost: ClassVar[float] = 1
    # The registers that hold neither sums nor a line.
    spare_registers: ClassVar[int] = 1
    # Whether adjacent bytes' products are added in 16 bits, which the weights must not overflow.
    sums_pairs: ClassVar[bool] = False

    @property
    def per_word(self) -> int:
        return 4 // ITEM_SIZES[self.dtype]

    @property
    def is_integer(self) -> bool:
        return "int8" in self.dtype

    @property
    def weights_dtype(self) -> str:
        return "int8" if self.is_integer else self.dtype

    @property
    def input_offset(self) -> int:
        """What the step adds to each left operand, to suit an instruction of the other sign."""
        return 0

    @property
    def widths(self) -> range:
        """The numbers of vectors that a panel may have."""
        return range(1, 5 if self.registers == 32 else 4)

    def rows(self, vectors: int) -> int:
        """A tile's height: as many rows as leave registers for a line, and for their addresses."""
        return min((self.registers - vectors - self.spare_registers) // vectors, 8)

    def tile(self, vectors: int) -> Tile:
        return Tile(self, self.rows(vectors), vectors)

    def best_tile(self, columns: int) -> Tile:
        """The tile that wastes least on this many columns."""
        count = math.ceil(columns / self.lanes)

        def cost(vectors: int) -> float:
            rows, (whole, rest) = self.rows(vectors), divmod(count, vectors)
            # A narrow tile waits for loads, or for its own last results.
            steps = [max(rows * n, 1.25 * (rows + n), 8) + 2 for n in (vectors, rest)]
            return (whole * steps[0] + bool(rest) * steps[1]) / rows

        return self.tile(min(reversed(self.widths[:count] or self.widths), key=cost))

    def spare_lines(self, words: int) -> int:
        """How far past a panel a step may read, when its runs are multiples of `words`."""
        return 0

    @property
    def words_a_step(self) -> int:
        """How many lines `step` would like at once, where a row's words are adjacent."""
        return 1

    def step(
        self, k: Builder, totals: Totals, rows: Sequence[Value], lines: Sequence[Sequence[Value]]
    ) -> None:
        """Add the products of the words at each address in `rows` with the vectors of `lines`."""
        word = "float" if self.dtype == "float32" else "i32"
        for number, line in enumerate(lines):
            for address, row in zip(rows, totals, strict=True):
                factor = k.splat(k.load(word, address, number * 4))
                if self.input_offset:
                    factor = factor ^ SIGN_BITS
                for total, column in zip(row, line, strict=True):
                    total.set(self.multiply_add(k, factor, column, total.get()))

    def multiply_add(self, k: Builder, a: Value, b: Value, total: Value) -> Value:
        return k.fma(a, b, total)

    def new_totals(self, k: Builder, rows: int, vectors: int) -> Totals:
        zero = k.constant(k.vector("i32" if self.is_integer else "float"), 0)
        return [[Variable(zero) for _ in range(vectors)] for _ in range(rows)]

    def results(self, k: Builder, totals: Totals) -> list[list[Value]]:
        """The finished sums, by row and vector."""
        return [[total.get() for total in row] for row in totals]


class Tile(NamedTuple):
    """The part of a product that stays in registers."""

    multiplier: Multiplier
    rows: int
    vectors: int

    @property
    def lanes(self) -> int:
        return self.multiplier.lanes

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def line_bytes(self) -> int:
        return self.width * 4


@dataclass(frozen=True)
class InstructionSet:
    """A processor's multipliers: always one of float32, and at most one of each other type."""

    multipliers: tuple[Multiplier, ...]
    # By precision, the instructions for lack of which there is no multiplier.
    needs: ClassVar[dict[str, str]] = {}

    def multiplies(self, dtype: str) -> bool:
        return any(each.dtype == dtype for each in self.multipliers)

    def multiplier(self, dtype: str = "float32") -> Multiplier:
        return next(each for each in self.multipliers if each.dtype == dtype)


def reinterpreted(value: Value, element: str, per_word: int) -> Value:
    """A vector of words, as a vector of what they hold."""
    k = value.k
    type = f"<{k.lanes * per_word} x {element}>"
    return k.emit(type, f"bitcast {value} to {type}")
