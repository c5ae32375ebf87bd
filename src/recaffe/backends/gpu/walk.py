"""C that finds, loads, computes and stores the elements at one place of a shape."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from recaffe.backends.gpu.kernel import Kernel
from recaffe.graph import ops
from recaffe.graph.ops import Shape
from recaffe.graph.passes.layout import Step
from recaffe.graph.scalar import COPY, Expression
from recaffe.graph.tensor import replaced
from recaffe.graph.views import View, merge_axes

_FORMS = {
    "neg": "-{0}",
    "abs": "fabs({0})",
    **{name: name + "({0})" for name in ("sqrt", "exp", "log", "log1p", "tanh", "floor")},
    "sigmoid": "1.0f / (1.0f + exp(-{0}))",
    "relu": "relu({0})",
    "round": "rint({0})",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "pow": "pow({0}, {1})",
    "max": "larger({0}, {1})",
    "min": "smaller({0}, {1})",
    "lt": "{0} < {1} ? 1.0f : 0.0f",
    "le": "{0} <= {1} ? 1.0f : 0.0f",
    "eq": "{0} == {1} ? 1.0f : 0.0f",
    "ne": "{0} != {1} ? 1.0f : 0.0f",
    "where": "{0} != 0.0f ? {1} : {2}",
}


class Epilogue(NamedTuple):
    """What becomes of an op's result, which is operand 0 of `expression`."""

    expression: Expression
    operands: Sequence[View]
    outputs: Sequence[View]

    @property
    def sums(self) -> int:
        """How many results, after those that are stored, are added up by channel."""
        return len(self.expression.results) - len(self.outputs)


def unfuse(step: Step) -> tuple[ops.Op, list[View], Epilogue]:
    """The core op, its own inputs, and its epilogue: a plain store, if nothing was fused."""
    op = step.op
    if isinstance(op, ops.Fused):
        rest, stored = step.inputs[op.arity :], step.outputs[: len(step.outputs) - op.sums]
        return op.core, step.inputs[: op.arity], Epilogue(op.epilogue, rest, stored)
    return op, step.inputs, Epilogue(COPY, (), step.outputs[:1])


def is_contiguous(view: View, shape: Shape, axes: Sequence[int], width: int) -> bool:
    """Whether each run of `width` along `axes` of `shape` is one aligned load from `view`."""
    strides = view.broadcast_strides(len(shape))
    loops = merge_axes(shape, [strides], axes)
    if not loops:
        return False
    *outer, (count, (stride,)) = loops
    others = [s for axis, s in enumerate(strides) if axis not in axes]
    aligned = [view.offset, count, *others, *(s for _, (s,) in outer)]
    return stride == 1 and not any(number % width for number in aligned)


def widest(views: Sequence[View], shape: Shape, axes: Sequence[int]) -> int:
    """How many elements along `axes` a thread should take, so that it moves 16 bytes at once."""
    largest = max((view.size for view in views), default=0)
    streams = [view for view in views if view.size == largest]
    is_narrow = all(view.item_size < 4 for view in streams)
    for width in (8, 4) if is_narrow else (4,):
        if any(is_contiguous(view, shape, axes, width) for view in streams):
            return width
    return 1


class Walk:
    """Writes the C that addresses, loads and stores views as a kernel goes over a shape.

    Each of `counters` is a C variable that counts through its axes, the last of them fastest. A
    thread has `width` lanes: consecutive values of the last counter, from a multiple of `width`,
    which must divide that counter's range. In lane-wise code, the lane is `l`.
    """

    def __init__(
        self, kernel: Kernel, shape: Shape, counters: Mapping[str, Sequence[int]], width: int = 1
    ) -> None:
        self.kernel, self.shape, self.width = kernel, shape, width
        self._counters = counters
        self._along = [*counters][-1]
        self._terms: dict[tuple[str, Shape], list[str]] = {}
        self._aligned: dict[View, str] = {}

    def offset(self, strides: Shape, lanewise: bool = False) -> str:
        """The sum of each coordinate times its stride, for the first lane or for lane `l`."""
        terms = []
        for counter, axes in self._counters.items():
            key = counter, tuple([strides[axis] for axis in axes])
            if key not in self._terms:
                self._terms[key] = self._counter_terms(strides, axes)
            value = f"({counter} + l)" if lanewise and counter == self._along else counter
            terms += [term.format(value) for term in self._terms[key]]
        return f"({' + '.join(terms) or '0'})"

    def coordinate(self, axis: int) -> str:
        return self.offset(replaced((0,) * len(self.shape), axis, 1))

    def load(self, view: View, name: str, inside: str = "") -> str:
        """C that loads a view into the array `name`, with a float for each lane.

        Given the condition `inside`, it reads nothing where that is false, and gives zeros.
        """
        declaration = f"float {name}[{self.width}];"
        if inside:
            return f"{declaration} {self._move('load_if', view, name, f', {inside}')}"
        return f"{declaration} {self._shifted(view, name) or self._move('load', view, name)}"

    def store(self, view: View, name: str) -> str:
        watch = self.kernel.watch(f"{name}[l]") if view.dtype == "float16" else ""
        return self._move("store", view, name) + (watch and f" {self.lanewise(watch)}")

    def lanewise(self, statements: str) -> str:
        return f"EACH(l, {self.width}) {{ {statements} }}"

    def evaluate(self, expression: Expression, operands: Sequence[View | str]) -> str:
        """C that computes an expression into y0, y1 ...

        An operand is a view, or C for its lane `l`.
        """
        expression, constants = expression.lift_constants()
        lines = [self.load(x, f"x{n}") for n, x in enumerate(operands) if isinstance(x, View)]
        lines += [f"float y{n}[{self.width}];" for n in range(len(expression.results))]
        steps = []
        for position, (name, arguments, value) in enumerate(expression.instructions):
            if name == "load":
                operand = operands[int(value)]
                text = operand if isinstance(operand, str) else f"x{int(value)}[l]"
            elif name == "parameter":
                text = self.kernel.number(constants[int(value)])
            elif name == "const":
                text = f"{float(value)}f"
            else:
                text = _FORMS[name].format(*[f"t{argument}" for argument in arguments])
            steps.append(f"const float t{position} = {text};")
        steps += [f"y{n}[l] = t{result};" for n, result in enumerate(expression.results)]
        return "\n".join([*lines, self.lanewise("\n".join(steps))])

    def map(
        self, expression: Expression, operands: Sequence[View | str], outputs: Sequence[View]
    ) -> str:
        """A block that loads everything before it stores, as outputs may lie over operands.

        Results beyond the outputs are added to `totals[n][l]`.
        """
        lines = [self.evaluate(expression, operands)]
        lines += [self.store(view, f"y{n}") for n, view in enumerate(outputs)]
        for n in range(len(outputs), len(expression.results)):
            lines.append(self.lanewise(f"totals[{n - len(outputs)}][l] += y{n}[l];"))
        return "{\n" + "\n".join(lines) + "\n}"

    def apply_epilogue(self, epilogue: Epilogue, value: str = "value[l]") -> str:
        """A block that applies the epilogue to `value`, and stores the results."""
        return self.map(epilogue.expression, [value, *epilogue.operands], epilogue.outputs)

    def _counter_terms(self, strides: Shape, axes: Sequence[int]) -> list[str]:
        # Each loop adds its quotient times the jump that it makes, so no remainder is needed.
        terms, inner, reached = [], 1, 0
        for count, (stride,) in reversed(merge_axes(self.shape, [strides], axes)):
            if jump := stride - reached:
                quotient = "{}" if inner == 1 else self.kernel.divisor(inner)
                is_unit = stride == 1 and not reached
                terms.append(quotient if is_unit else f"{quotient} * {self.kernel.index(jump)}")
            inner, reached = inner * count, stride * count
        return terms

    def _shifted(self, view: View, name: str) -> str:
        """C that loads a view that lacks only alignment, from the two vectors that it straddles.

        Neighbouring views, such as LRN's, then share their loads.
        """
        width, axes = self.width, self._counters[self._along]
        shift = view.offset % width
        aligned = view._replace(offset=view.offset - shift)
        fits = (aligned.offset + aligned.span + width) * view.item_size <= view.memory.nbytes
        if not (shift and fits and is_contiguous(aligned, self.shape, axes, width)):
            return ""
        offset, loads = self.offset(view.broadcast_strides(len(self.shape))), []
        for start in (0, width):
            part = aligned._replace(offset=aligned.offset + start)
            pointer = self._aligned[part] = self._aligned.get(part) or self.kernel.pointer(part)
            loads.append(f"load{width}_{view.dtype}({pointer} + {offset}, both + {start});")
        taking = self.lanewise(f"{name}[l] = both[l + {shift}];")
        return f"{{ float both[{2 * width}]; {' '.join(loads)} {taking} }}"

    def _move(self, verb: str, view: View, name: str, condition: str = "") -> str:
        pointer, axes = self.kernel.pointer(view), self._counters[self._along]
        strides = view.broadcast_strides(len(self.shape))
        if self.width == 1 or is_contiguous(view, self.shape, axes, self.width):
            place = f"{pointer} + {self.offset(strides)}"
            return f"{verb}{self.width}_{view.dtype}({place}, {name}{condition});"
        count, (stride,) = merge_axes(self.shape, [strides], axes)[-1]
        offset = self.offset(strides, lanewise=bool(stride or count % self.width))
        return self.lanewise(f"{verb}1_{view.dtype}({pointer} + {offset}, {name} + l{condition});")


def extent(shape: Shape, axes: Sequence[int]) -> int:
    return math.prod([shape[axis] for axis in axes])
