"""Timing one way to compute an op, on generated numbers, for the tuner."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recaffe.backends.base import Backend, Compiler, Program, Timing
from recaffe.backends.convolution.problem import ConvolutionProblem
from recaffe.graph.passes.prune import prune
from recaffe.graph.tensor import Function, Graph, Tensor
from recaffe.graph.views import View, channels_last, dense_strides

# A prime, so that no two rows of an array are likely to be equal.
PERIOD = 65521
_SAMPLES = 1 << 14
_RUNS = 3


class Trial(NamedTuple):
    """The least time, and enough of the result to tell a wrong kernel from a right one."""

    seconds: float
    sample: NDArray[Any]


# What the tuner takes for a wrong answer.
FAILED = Trial(math.inf, np.array(np.nan))


class Trials:
    """Makes operands on a device, the same ones every time, and times programs on them."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def operands(self, problem: ConvolutionProblem, dtypes: Sequence[str]) -> list[View]:
        """The op's two inputs, laid out as in a net: images by pixel, and weights as in Caffe."""
        last = channels_last(len(problem.x))
        orders = last, last if problem.direction == "weights" else None
        return [
            self.filled(View(None, 0, shape, dense_strides(shape, order), dtype))
            for shape, order, dtype in zip(problem.shapes, orders, dtypes, strict=False)
        ]

    def filled(self, like: View, pattern: View | None = None) -> View:
        """The view on memory of its own, which repeats `PERIOD` numbers: by default, noise."""
        pattern = pattern or (self._bytes if "int8" in like.dtype else self._normal)
        rows = self._backend.empty((-(-(like.offset + like.span) // PERIOD), PERIOD), like.dtype)
        self._backend.copy(pattern._replace(shape=rows.shape, strides=(0, 1)), rows)
        return like._replace(memory=rows.memory)

    def pattern(self, values: NDArray[Any]) -> View:
        view = self._backend.empty(values.shape)
        self._backend.upload(view, values)
        return view

    def compile(
        self,
        compiler: Compiler,
        inputs: Sequence[View],
        write: Callable[..., Tensor],
        stable: bool = False,
    ) -> Program:
        """The program for `write(*tensors)`. With `stable`, all but the first are weights."""
        graph = Graph()
        tensors = [graph.input(view.shape, view.dtype) for view in inputs]
        result, weights = write(*tensors), frozenset(tensors[1:] if stable else ())
        return compiler.compile(
            prune(Function(tensors, graph.nodes, [result], [], weights)), inputs
        )

    def time(
        self, program: Program, inputs: Sequence[View], before: Callable[[], object] = tuple
    ) -> Trial:
        """`before` precedes each run, to leave the caches or the scratch as a net would."""
        seconds = []
        for _ in range(_RUNS):
            before()
            timings: list[Timing] = []
            (output,) = program.run(inputs, 0, timings)
            seconds.append(sum(timing.seconds for timing in timings))
        return Trial(min(seconds), self.sample(output))

    def sample(self, view: View) -> NDArray[np.float32]:
        """Elements from all over, by their place in the shape and not in memory."""
        steps, shape = [1] * len(view.shape), view.shape
        while math.prod(shape) > _SAMPLES:
            steps[shape.index(max(shape))] += 2
            shape = tuple([-(-size // step) for size, step in zip(view.shape, steps, strict=True)])
        strides = tuple([stride * step for stride, step in zip(view.strides, steps, strict=True)])
        sample = np.empty(shape, np.float32)
        self._backend.download(view._replace(shape=shape, strides=strides), sample)
        return sample

    @functools.cached_property
    def _normal(self) -> View:
        return self.pattern(np.random.default_rng(0).standard_normal(PERIOD))

    @functools.cached_property
    def _bytes(self) -> View:
        """Numbers that both signed and unsigned bytes hold."""
        return self.pattern(np.random.default_rng(0).integers(0, 128, PERIOD))
