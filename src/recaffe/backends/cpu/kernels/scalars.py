"""Scalar expressions on vectors, with the functions that LLVM would leave to a math library."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from recaffe.codegen.builder import Builder, Value
from recaffe.graph.scalar import Expression, Instruction

_ROUNDER = 1.5 * 2**23
# ln 2 in two parts, the first with few enough bits to multiply exactly.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.k.floats(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = x.k.fma(total, x, coefficient)
    return total


def _abs(x: Value) -> Value:
    return x.k.math("fabs", x)


def _exp(x: Value) -> Value:
    k = x.k
    x = k.min(k.max(x, -104), 89)
    rounded = k.fma(x, 1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    rest = k.fma(n, -_LN2_LOW, k.fma(n, -_LN2_HIGH, x))
    result = _polynomial(rest, [1 / math.factorial(power) for power in range(8)])
    # 2**n in two factors, since the ends of the range have no normal power of two.
    biased = rounded.cast("bitcast", "i32") - (0x4B400000 - 254)
    for exponent in (biased >> 1, biased - (biased >> 1)):
        result = result * (exponent << 23).cast("bitcast", "float")
    return result


def _log(x: Value) -> Value:
    k = x.k
    tiny = x < 2.0**-126
    # x = m * 2**e, with m within a factor of sqrt(2) of 1.
    bits = k.select(tiny, x * 2.0**24, x).cast("bitcast", "i32") - 0x3F3504F3
    e = bits.binary("ashr", 23).cast("sitofp", "float") - k.select(tiny, k.floats(24), 0)
    m = ((bits & 0x7FFFFF) + 0x3F3504F3).cast("bitcast", "float")
    s = (m - 1) / (m + 1)
    series = s * _polynomial(s * s, [2 / power for power in range(1, 11, 2)])
    result = k.fma(e, _LN2_HIGH, k.fma(e, _LN2_LOW, series))
    special = k.select(x.equals(0), -math.inf, k.select(x < 0, math.nan, x))
    return k.select((x > 0) & (x < math.inf), result, special)


def _log1p(x: Value) -> Value:
    rounded = x + 1
    corrected = _log(rounded) * (x / (rounded - 1))
    return x.k.select(rounded.equals(1) | x.equals(math.inf), x, corrected)


def _tanh(x: Value) -> Value:
    k, size = x.k, _abs(x)
    series = size * _polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    return k.math("copysign", k.select(size < 0.25, series, 1 - 2 / (_exp(size * 2) + 1)), x)


def _pow(base: Value, power: Value) -> Value:
    k = base.k
    size = k.select(power.equals(0) | _abs(base).equals(1), 1, _exp(power * _log(_abs(base))))
    whole = k.math("floor", power).equals(power)
    odd = whole & k.math("floor", power * 0.5).differs(power * 0.5)
    result = k.select(odd, k.math("copysign", size, base), size)
    return k.select((base < 0) & (base > -math.inf) & (whole ^ 1), math.nan, result)


def maximum(a: Value, b: Value) -> Value:
    return a.k.select((a < b) | b.differs(b), b, a)


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "neg": Value.__neg__,
    "abs": _abs,
    "sqrt": lambda x: x.k.math("sqrt", x),
    "exp": _exp,
    "log": _log,
    "log1p": _log1p,
    "tanh": _tanh,
    "sigmoid": lambda x: 1 / (_exp(-x) + 1),
    "relu": lambda x: x.k.max(x, 0),
    "floor": lambda x: x.k.math("floor", x),
    "round": lambda x: x.k.math("rint", x),
    "add": Value.__add__,
    "sub": Value.__sub__,
    "mul": Value.__mul__,
    "div": Value.__truediv__,
    "pow": _pow,
    "max": maximum,
    "min": lambda a, b: a.k.select((b < a) | b.differs(b), b, a),
    "lt": Value.__lt__,
    "le": Value.__le__,
    "eq": Value.equals,
    "ne": Value.differs,
}


def read_parameters(k: Builder, expression: Expression) -> list[Value]:
    """The lifted constants, which are the arguments `parameter0`, `parameter1` and so on."""
    count = sum(instruction.name == "parameter" for instruction in expression.instructions)
    words = [k.late_argument(f"parameter{index}") for index in range(count)]
    return [k.splat(word.cast("trunc", "i32").cast("bitcast", "float")) for word in words]


def _is_number(instruction: Instruction) -> bool:
    return instruction.name in ("const", "parameter") and not math.isnan(instruction.value)


def evaluate(
    k: Builder, expression: Expression, operands: Sequence[Value], parameters: Sequence[Value]
) -> list[Value]:
    """Emit the code of an expression.

    Nothing is contracted or reordered, so a value computed twice comes out the same.
    """

    def number(value: Value) -> Value:
        return value if "float" in value.type else k.select(value, k.floats(1), 0)

    values: list[Value] = []
    for name, positions, literal in expression.instructions:
        arguments = [values[position] for position in positions]
        if name == "load":
            values.append(operands[int(literal)])
        elif name == "parameter":
            values.append(parameters[int(literal)])
        elif name == "const":
            values.append(k.floats(literal))
        elif name == "where":
            condition = arguments[0].differs(0) if "float" in arguments[0].type else arguments[0]
            values.append(k.select(condition, *map(number, arguments[1:])))
        elif name in ("min", "max") and _is_number(expression.instructions[positions[1]]):
            # One instruction, since only the first operand can be NaN.
            values.append((k.min if name == "min" else k.max)(*map(number, arguments)))
        else:
            values.append(_FUNCTIONS[name](*map(number, arguments)))
    return [number(values[result]) for result in expression.results]
