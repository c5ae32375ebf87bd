"""Recognising the epilogues that cuDNN and cuBLAS can apply themselves."""

from __future__ import annotations

from typing import NamedTuple

from recaffe.backends.gpu.walk import Epilogue
from recaffe.graph.tensor import with_rank
from recaffe.graph.views import View


class LibraryEpilogue(NamedTuple):
    """What a library can apply itself: relu(result + residual + bias).

    The bias is a vector along axis 1.
    """

    residual: View | None = None
    bias: View | None = None
    relu: bool = False


def as_library_epilogue(epilogue: Epilogue) -> LibraryEpilogue | None:
    (instructions, results), operands, (output, *others) = epilogue
    if others:
        return None
    relu = instructions[results[0]].name == "relu"
    pending, terms = list(instructions[results[0]].arguments if relu else results), []
    while pending:
        name, arguments, operand = instructions[pending.pop()]
        if name not in ("add", "load"):
            return None
        pending += arguments
        terms += [int(operand)] * (name == "load")
    rank, channels = len(output.shape), output.shape[1]
    bias = residual = None
    for view in [operands[term - 1] for term in terms if term]:
        is_vector = view.size == channels == with_rank(view.shape, rank)[1]
        if is_vector and view.broadcast_strides(rank)[1] <= 1 and bias is None:
            bias = view._replace(shape=(channels,), strides=(1,))
        elif view.shape == output.shape and view.dtype == output.dtype and residual is None:
            residual = view
        else:
            return None
    return LibraryEpilogue(residual, bias, relu) if terms.count(0) == 1 else None
