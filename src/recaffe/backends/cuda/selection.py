"""Rewriting a function's convolutions and products into this back end's own ops."""

from __future__ import annotations

from typing import Protocol

from recaffe.backends.base import Compiler, OutOfMemory
from recaffe.backends.convolution.problem import AnyConvolution, ConvolutionProblem
from recaffe.backends.convolution.trials import FAILED, Trial
from recaffe.backends.cuda import int8, own_ops
from recaffe.backends.cuda.calls import Libraries
from recaffe.backends.cuda.convolutions import Writer
from recaffe.backends.cuda.methods import Engines, Method, methods
from recaffe.backends.cuda.trials import StepTrials
from recaffe.backends.gpu.kernel import Target
from recaffe.backends.tuning import Tuner
from recaffe.graph import functions as fn
from recaffe.graph import ops
from recaffe.graph.passes.fold import stable_values
from recaffe.graph.passes.layout import Step
from recaffe.graph.passes.prune import rewrite
from recaffe.graph.tensor import Function, Node, Tensor
from recaffe.graph.views import View, channels_last, dense_strides


class Chooser(Protocol):
    """What selection needs of the compiler that it selects for."""

    dtype: str
    engines: Engines
    target: Target
    tuner: Tuner
    trials: StepTrials
    libraries: Libraries

    def for_trial(self) -> Compiler: ...


# For fewer multiplications than this, casting float32 operands costs more than it saves.
_LEAST_WORTH_CASTING = 1 << 26


class Selection:
    def __init__(self, compiler: Chooser, function: Function) -> None:
        self._compiler, self._function, self._dtype = compiler, function, compiler.dtype
        self._writer = Writer(compiler.target, self._dtype, self._choose)
        self._stable = stable_values(function) if function.stable else set()
        self._permutes: dict[Tensor, Node] = {}
        self._mapped: set[Tensor] = set()
        self._narrow_results: set[Tensor] = set()
        # Products of bytes, which are written together with the map that scales them.
        self._unscaled: dict[Tensor, Node] = {}

    def run(self) -> Function:
        return rewrite(self._function, self._rule)

    def _rule(self, node: Node) -> Tensor | None:
        op, output = node.op, node.outputs[0]
        if isinstance(op, ops.Permute):
            self._permutes[output] = node
        if isinstance(op, ops.Map):
            self._mapped.add(output)
            if node.inputs and node.inputs[0] in self._unscaled:
                return int8.scaled_product(self._unscaled[node.inputs[0]], node.inputs[1], output)
            return self._with_narrow_bias(node)
        if not isinstance(op, AnyConvolution | ops.MatrixProduct):
            return None
        a, b = node.inputs
        if 0 in a.shape + b.shape + output.shape:
            return output.graph.full(output.shape, 0).astype(output.dtype)
        if b.dtype == "int8":
            self._unscaled[output] = node
            return None
        if isinstance(op, ops.MatrixProduct):
            is_small = a.size * b.shape[1] < _LEAST_WORTH_CASTING and b not in self._stable
            dtype = "float32" if is_small and a.dtype == b.dtype == "float32" else self._dtype
            return self._cast(a, dtype) @ self._cast(b, dtype)
        problem = ConvolutionProblem.of(node, self._dtype, b in self._stable)
        method = self._choose(problem)
        if a in self._mapped and method.name == "blocks":
            # Such as prepared pictures, which are then stored in half the bytes.
            a = a.astype(self._dtype)
        result = self._writer.write(problem, method, a, b)
        if result.dtype != "float32" and method.name != "implicit":
            self._narrow_results.add(result)
        return result.astype(output.dtype)

    def _cast(self, value: Tensor, dtype: str) -> Tensor:
        """Cast a matrix beneath its transposes, so that it and its transpose share one copy."""
        node = self._permutes.get(value)
        if node is None or value.dtype == dtype:
            return value.astype(dtype)
        return value.graph.apply(node.op, [self._cast(node.inputs[0], dtype)], value.shape, dtype)

    def _with_narrow_bias(self, node: Node) -> Tensor | None:
        """The addition of a bias, with the bias cast to the result's type as the libraries want.

        Cast here, it is prepared only once.
        """
        assert isinstance(node.op, ops.Map)
        if len(node.inputs) != 2 or node.op.expression.instructions[-1].name != "add":
            return None
        (result, bias), (output,) = node.inputs, node.outputs
        if result not in self._narrow_results or not self._stable or bias.size != result.shape[1]:
            return None
        inputs = result, bias.astype(result.dtype)
        return output.graph.apply(node.op, inputs, output.shape, output.dtype)

    def _choose(self, problem: ConvolutionProblem) -> Method:
        candidates = methods(problem, self._compiler.engines)
        while not self._applies(problem, candidates[0]):
            candidates = candidates[1:]
        return self._compiler.tuner.choose(
            str(problem), candidates, lambda method: self._measure(problem, method)
        )

    def _applies(self, problem: ConvolutionProblem, method: Method) -> bool:
        if method.name != "cudnn":
            return True
        op = own_ops.LibraryConvolution(problem.op)
        order = channels_last(len(problem.x))
        views = [View(None, 0, s, dense_strides(s, order), self._dtype) for s in problem.shapes]
        return self._compiler.libraries.supports(Step(op, views[:2], views[2:], ()))

    def _measure(self, problem: ConvolutionProblem, method: Method) -> Trial:
        """Time the method alone, between the layouts and with the epilogue that are usual."""
        if not self._applies(problem, method):
            return FAILED

        def write(a: Tensor, b: Tensor, bias: Tensor) -> Tensor:
            y = self._writer.write(problem, method, a, b)
            is_inference = problem.stable and problem.direction == "forward"
            return fn.relu(y + bias).astype(y.dtype) if is_inference else y

        trials, dtype, result = self._compiler.trials, self._dtype, problem.shapes[2]
        channels = (result[1], *[1] * len(result[2:]))
        try:
            second = dtype if problem.direction == "weights" else "float32"
            views = trials.operands(problem, (dtype, second))
            views.append(trials.filled(View(None, 0, channels, dense_strides(channels), dtype)))
            program = trials.compile(self._compiler.for_trial(), views, write, problem.stable)
            return trials.time(program, views)
        except OutOfMemory:
            return FAILED
