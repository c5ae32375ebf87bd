"""The NumPy back end. It runs the graph as traced, and is the specification of every op."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe.backends.base import Compiler, Options, Program, Timing
from recaffe.backends.host import HostBackend, as_array
from recaffe.backends.reference.evaluate import evaluate
from recaffe.errors import DeviceError
from recaffe.graph.cost import flops
from recaffe.graph.tensor import Function, Tensor
from recaffe.graph.views import View


class ReferenceProgram(Program):
    def __init__(self, backend: HostBackend, function: Function) -> None:
        self._function = function
        self._outputs = [backend.empty(value.shape, value.dtype) for value in function.outputs]
        self.held_bytes = sum(view.memory.nbytes for view in self._outputs)

    def run(
        self, inputs: Sequence[View], stable_version: int = 0, timings: list[Timing] | None = None
    ) -> Sequence[View]:
        function = self._function
        values: dict[Tensor, NDArray[Any]] = dict(
            zip(function.inputs, map(as_array, inputs), strict=True)
        )
        for node in function.nodes:
            started = time.perf_counter()
            results = evaluate(node, [values[value] for value in node.inputs])
            values.update(zip(node.outputs, results, strict=True))
            if timings is not None:
                kernel, seconds = f"numpy {type(node.op).__name__}", time.perf_counter() - started
                work = flops(node.op, [value.shape for value in node.inputs], node.outputs[0].shape)
                timings.append(Timing(node.origins, kernel, seconds, work))
        for view, value in zip(self._outputs, function.outputs, strict=True):
            as_array(view)[...] = values[value]
        fresh = [np.array(values[value]) for _, value in function.updates]
        for (target, _), array in zip(function.updates, fresh, strict=True):
            values[target][...] = array
        return self._outputs


class ReferenceBackend(HostBackend, Compiler):
    name = "reference"
    is_instant = True

    def compiler(self, options: Options) -> Compiler:
        if options.precision != "float32":
            raise DeviceError(f"the reference device computes in float32, not {options.precision}")
        return self

    def compile(self, function: Function, inputs: Sequence[View]) -> Program:
        return ReferenceProgram(self, function)


def open_device(index: int) -> ReferenceBackend:
    return ReferenceBackend()
