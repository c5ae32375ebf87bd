"""Rewriting a function's convolutions and products into this back end's own ops."""

from __future__ import annotations

import functools
from typing import Protocol

from recaffe.backends.base import Compiler, OutOfMemory
from recaffe.backends.cuda import own_ops
from recaffe.backends.cuda.calls import Libraries
from recaffe.backends.cuda.convolutions import Convolution, Method, Writer, methods
from recaffe.backends.cuda.trials import FAILED, Result, Trials
from recaffe.backends.gpu.kernel import Target
from recaffe.backends.tuning import Tuner
from recaffe.graph import functions as fn
from recaffe.graph import ops
from recaffe.graph.passes.fold import stable_values
from recaffe.graph.passes.layout import Step
from recaffe.graph.passes.prune import rewrite
from recaffe.graph.tensor import Function, Graph, Node, Tensor
from recaffe.graph.views import View, channels_last, dense_strides


class Chooser(Protocol):
    """What selection needs of the compiler that it selects for."""

    dtype: str
    tensor_cores: bool
    target: Target
    tuner: Tuner
    trials: Trials
    libraries: Libraries

    def for_trial(self) -> Compiler: ...


# For fewer multiplications than this, casting float32 operands costs more than it saves.
_LEAST_WORTH_CASTING = 1 << 26


class Selection:
    def __init__(self, compiler: Chooser, function: Function) -> None:
        self._compiler, self._function, self._dtype = compiler, function, compiler.dtype
        self._stable = stable_values(function) if function.stable else set()
        self._permutes: dict[Tensor, Node] = {}
        self._narrow_results: set[Tensor] = set()

    def run(self) -> Function:
        return rewrite(self._function, self._rule)

    def _rule(self, node: Node) -> Tensor | None:
        op, output = node.op, node.outputs[0]
        if isinstance(op, ops.Permute):
            self._permutes[output] = node
        if isinstance(op, ops.Map):
            return self._with_narrow_bias(node)
        if not isinstance(op, own_ops.AnyConvolution | ops.MatrixProduct):
            return None
        a, b = node.inputs
        if 0 in a.shape + b.shape + output.shape:
            return output.graph.full(output.shape, 0).astype(output.dtype)
        if isinstance(op, ops.MatrixProduct):
            is_small = a.size * b.shape[1] < _LEAST_WORTH_CASTING and b not in self._stable
            dtype = "float32" if is_small and a.dtype == b.dtype == "float32" else self._dtype
            return self._cast(a, dtype) @ self._cast(b, dtype)
        problem = Convolution.of(op, a.shape, b.shape, output.shape)
        choose = functools.partial(self._choose, stable=b in self._stable)
        result = Writer(self._compiler.target, self._dtype, choose).write(
            problem, choose(problem), a, b
        )
        if result.dtype != "float32":
            self._narrow_results.add(result)
        return result.astype(output.dtype)

    def _cast(self, value: Tensor, dtype: str) -> Tensor:
        """Under the transposes, so that a matrix and its transpose share one copy."""
        node = self._permutes.get(value)
        if node is None or value.dtype == dtype:
            return value.astype(dtype)
        return value.graph.apply(node.op, [self._cast(node.inputs[0], dtype)], value.shape, dtype)

    def _with_narrow_bias(self, node: Node) -> Tensor | None:
        """The libraries want a bias of the result's type. Cast here, it is prepared only once."""
        assert isinstance(node.op, ops.Map)
        if len(node.inputs) != 2 or node.op.expression.instructions[-1].name != "add":
            return None
        (result, bias), (output,) = node.inputs, node.outputs
        if result not in self._narrow_results or not self._stable or bias.size != result.shape[1]:
            return None
        inputs = result, bias.astype(result.dtype)
        return output.graph.apply(node.op, inputs, output.shape, output.dtype)

    def _choose(self, problem: Convolution, stable: bool) -> Method:
        compiler = self._compiler
        candidates = methods(problem, self._dtype, compiler.tensor_cores)
        while not self._applies(problem, candidates[0]):
            candidates = candidates[1:]
        measure = functools.partial(self._measure, problem, stable)
        return compiler.tuner.choose(f"{problem} stable={stable}", candidates, measure)

    def _applies(self, problem: Convolution, method: Method) -> bool:
        if method.name != "cudnn":
            return True
        op = own_ops.LibraryConvolution(problem.op)
        order = channels_last(len(problem.x))
        views = [View(None, 0, s, dense_strides(s, order), self._dtype) for s in problem.shapes]
        return self._compiler.libraries.supports(Step(op, views[:2], views[2:], ()))

    def _measure(self, problem: Convolution, stable: bool, method: Method) -> Result:
        """Time the method alone, between the layouts and with the epilogue that are usual."""
        if not self._applies(problem, method):
            return FAILED
        compiler, graph = self._compiler, Graph()
        last, (first, second, result) = channels_last(len(problem.x)), problem.shapes
        layouts = [(first, last, self._dtype), (second, None, "float32")]
        if problem.is_for_weights:
            layouts[1] = second, last, self._dtype
        layouts.append(((result[1], *[1] * len(result[2:])), None, self._dtype))
        a, b, bias = inputs = [graph.input(shape, dtype) for shape, _, dtype in layouts]
        choose = functools.partial(self._choose, stable=stable)
        y = Writer(compiler.target, self._dtype, choose).write(problem, method, a, b)
        if not problem.is_for_weights:
            is_inference = stable and problem.is_forward
            y = fn.relu(y + bias).astype(y.dtype) if is_inference else y
        function = Function(inputs, graph.nodes, [y], stable=frozenset([b] * stable))
        try:
            views = [compiler.trials.noise(s, dense_strides(s, o), t) for s, o, t in layouts]
            return compiler.trials.of_program(compiler.for_trial().compile(function, views), views)
        except OutOfMemory:
            return FAILED
