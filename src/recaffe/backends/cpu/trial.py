"""Timing one convolution by one algorithm, for the tuner."""

from __future__ import annotations

import numpy as np

from recaffe.backends.base import Backend, Compiler
from recaffe.backends.convolution.problem import ConvolutionProblem
from recaffe.backends.convolution.trials import Trial, Trials
from recaffe.backends.cpu.algorithms import Algorithm
from recaffe.backends.cpu.kernels.launch import Machine
from recaffe.backends.cpu.select import convolve
from recaffe.graph.tensor import Tensor

# In a net, the other layers push a layer's weights out of the caches.
EVICTING_BYTES = 48 << 20


def time_convolution(
    backend: Backend,
    compiler: Compiler,
    machine: Machine,
    problem: ConvolutionProblem,
    algorithm: Algorithm,
) -> Trial:
    trials, evicting = Trials(backend), np.zeros(EVICTING_BYTES, np.uint8)
    dtypes = (problem.dtype, "int8") if "int8" in problem.dtype else ("float32", "float32")
    views = trials.operands(problem, dtypes)

    def write(first: Tensor, second: Tensor) -> Tensor:
        return convolve(machine, problem, algorithm, first, second, "float32")

    program = trials.compile(compiler, views, write, problem.stable)
    waker = trials.compile(compiler, views[:1], Tensor.sum)

    def as_in_a_net() -> None:
        np.add(evicting, 1, evicting)
        # The previous layer would have left the threads awake.
        waker.run(views[:1])

    return trials.time(program, views, as_in_a_net)
