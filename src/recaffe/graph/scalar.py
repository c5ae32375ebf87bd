"""Scalar expressions: what a map or reduction computes for each element.

All arithmetic is float32. Comparisons give 0 or 1, and `where` takes any non-zero as true.
"""

from __future__ import annotations

from typing import NamedTuple

UNARY = frozenset(
    {"neg", "abs", "sqrt", "exp", "log", "log1p", "tanh", "sigmoid", "relu", "floor", "round"}
)
BINARY = frozenset({"add", "sub", "mul", "div", "pow", "max", "min", "lt", "le", "eq", "ne"})
# Worth storing rather than computing twice.
COSTLY = frozenset({"sqrt", "exp", "log", "log1p", "tanh", "sigmoid", "pow"})


class Instruction(NamedTuple):
    """`load` reads operand number `value`, `const` is `value`, the rest use earlier results."""

    name: str
    arguments: tuple[int, ...] = ()
    value: float = 0


class Expression(NamedTuple):
    """Instructions in single-assignment form, and the positions of those that are results."""

    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]

    def lift_constants(self) -> tuple[Expression, tuple[float, ...]]:
        """Turn constants into numbered `parameter` instructions, and return their values.

        Code generated from the lifted form serves every divisor, slope and rate.
        """
        values: list[float] = []
        lifted = []
        for instruction in self.instructions:
            if instruction.name == "const" and instruction.value not in (0, 1):
                lifted.append(Instruction("parameter", (), len(values)))
                values.append(instruction.value)
            else:
                lifted.append(instruction)
        return Expression(tuple(lifted), self.results), tuple(values)


class ExpressionBuilder:
    """Collects instructions, sharing equal ones."""

    def __init__(self) -> None:
        self._positions: dict[Instruction, int] = {}

    def add(self, instruction: Instruction) -> int:
        return self._positions.setdefault(instruction, len(self._positions))

    def load(self, operand: int) -> int:
        return self.add(Instruction("load", (), operand))

    def inline(self, expression: Expression, operands: list[int]) -> list[int]:
        """Add `expression` with its loads replaced by `operands`, and return its results."""
        positions: list[int] = []
        for name, arguments, value in expression.instructions:
            if name == "load":
                positions.append(operands[int(value)])
            else:
                moved = tuple([positions[argument] for argument in arguments])
                positions.append(self.add(Instruction(name, moved, value)))
        return [positions[result] for result in expression.results]

    def build(self, results: list[int]) -> Expression:
        return Expression(tuple(self._positions), tuple(results))


ZERO = Expression((Instruction("const"),), (0,))
COPY = Expression((Instruction("load"),), (0,))
