"""Arm's NEON, with its optional dot products of bytes and its matrix products of bytes and bf16."""

from __future__ import annotations

from collections.abc import Sequence

from recaffe.backends.cpu.instruction_sets.base import (
    InstructionSet,
    Multiplier,
    Totals,
    reinterpreted,
)
from recaffe.codegen.builder import Builder, Value
from recaffe.codegen.target import Target

_LANES, _REGISTERS = 4, 32


class Neon(InstructionSet):
    needs = {"bf16": "Arm's BF16", "int8": "Arm's dot product"}  # noqa: RUF012


class DotProduct(Multiplier):
    """Signed bytes times signed ones."""

    @property
    def input_offset(self) -> int:
        return -128 if self.dtype == "uint8" else 0

    def multiply_add(self, k: Builder, a: Value, b: Value, total: Value) -> Value:
        operands = (reinterpreted(words, "i8", 4) for words in (b, a))
        return k.intrinsic("aarch64.neon.sdot.v4i32.v16i8", total.type, total, *operands)


class TwoByTwo(Multiplier):
    """One instruction multiplies two rows by two columns, two words deep.

    So while a tile is summed, a register holds a square of it. Of each pair of rows' totals, the
    first has a vector's columns 0 and 1, and the second its columns 2 and 3.
    """

    cost = 0.6
    spare_registers = 6

    @property
    def widths(self) -> range:
        return range(1, 4)

    def rows(self, vectors: int) -> int:
        return super().rows(vectors) // 2 * 2

    @property
    def words_a_step(self) -> int:
        return 2

    def new_totals(self, k: Builder, rows: int, vectors: int) -> Totals:
        return super().new_totals(k, rows + rows % 2, vectors)

    def step(
        self, k: Builder, totals: Totals, rows: Sequence[Value], lines: Sequence[Sequence[Value]]
    ) -> None:
        zero = k.constant(k.vector("i32"), 0)
        first, second = [*lines, [zero] * len(lines[0])][:2]
        columns = [
            [k.shuffle(a, b, [n, n + 4, n + 1, n + 5]) for a, b in zip(first, second, strict=True)]
            for n in (0, 2)
        ]

        def words(address: Value) -> Value:
            if len(lines) == 2:
                return k.load("<2 x i32>", address)
            return k.shuffle(k.splat(k.load("i32", address)), zero, [0, 4])

        for top in range(0, len(rows), 2):
            pair = [words(address) for address in rows[top : top + 2]]
            factor = k.shuffle(pair[0], pair[-1], range(4))
            for row, line in zip(totals[top : top + 2], columns, strict=True):
                for total, column in zip(row, line, strict=True):
                    total.set(self.multiply_add(k, factor, column, total.get()))

    def multiply_add(self, k: Builder, a: Value, b: Value, total: Value) -> Value:
        name, element = {
            "bfloat16": ("bfmmla", "bfloat"),
            "uint8": ("usmmla.v4i32.v16i8", "i8"),
            "int8": ("smmla.v4i32.v16i8", "i8"),
        }[self.dtype]
        operands = (reinterpreted(words, element, self.per_word) for words in (a, b))
        return k.intrinsic(f"aarch64.neon.{name}", total.type, total, *operands)

    def results(self, k: Builder, totals: Totals) -> list[list[Value]]:
        squares = super().results(k, totals)
        return [
            [k.shuffle(a, b, [n, n + 1, n + 4, n + 5]) for a, b in zip(left, right, strict=True)]
            for left, right in zip(squares[::2], squares[1::2], strict=True)
            for n in (0, 2)
        ]


def instructions(target: Target) -> InstructionSet:
    multipliers = [Multiplier("float32", _LANES, _REGISTERS)]
    if target.has("bf16"):
        multipliers.append(TwoByTwo("bfloat16", _LANES, _REGISTERS))
    if target.has("i8mm") or target.has("dotprod"):
        kind = TwoByTwo if target.has("i8mm") else DotProduct
        multipliers += [kind(dtype, _LANES, _REGISTERS) for dtype in ("uint8", "int8")]
    return Neon(tuple(multipliers))
