"""Dequantisation and the sigmoid of whole heads, as one kernel on any device."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe import backends
from recaffe.backends.base import Backend, Options
from recaffe.detection.quantization import Quantization, checked_quantization
from recaffe.graph import functions as fn
from recaffe.graph.tensor import Function, Graph

# A program has one input and one output buffer.
_lock = threading.Lock()


def dequantize_sigmoid(
    heads: Sequence[NDArray[Any]],
    quantization: Quantization | None = None,
    *,
    device: str | None = None,
) -> list[NDArray[np.float32]]:
    """sigmoid((q - zero point) * scale) of every value of every head, in the heads' shapes.

    `quantization` has a (scale, zero point) for each head. float32 heads need none.
    """
    pairs = checked_quantization([head.dtype for head in heads], quantization)
    sizes = tuple(head.size for head in heads)
    result = np.empty(sum(sizes), np.float32)
    if result.size:
        with _lock:
            key = sizes, heads[0].dtype.name, tuple(map(tuple, pairs))
            _program(backends.select(device), *key).run(np.concatenate(heads, axis=None), result)
    parts = np.split(result, np.cumsum(sizes)[:-1])
    return [part.reshape(head.shape) for part, head in zip(parts, heads, strict=True)]


class _Program:
    """The compiled map that dequantises all the heads and takes their sigmoid.

    The heads lie end to end, in rows so short that none spans two of them.
    """

    def __init__(
        self, backend: Backend, sizes: Sequence[int], dtype: str, pairs: Quantization
    ) -> None:
        width = math.gcd(*sizes)
        graph, rows = Graph(), np.repeat(pairs, np.array(sizes) // width, axis=0)
        stored = graph.input((len(rows), width), dtype)
        real = (stored - graph.constant(rows[:, 1:])) * graph.constant(rows[:, :1])
        function = Function([stored], graph.nodes, [fn.sigmoid(real)])
        self._backend, self._input = backend, backend.empty(stored.shape, dtype)
        self.compiled = backend.compiler(Options()).compile(function, [self._input])

    def run(self, values: NDArray[Any], result: NDArray[np.float32]) -> None:
        self._backend.upload(self._input, values.reshape(self._input.shape))
        (output,) = self.compiled.run([self._input])
        self._backend.download(output, result.reshape(output.shape))


_program = functools.lru_cache(maxsize=8)(_Program)
