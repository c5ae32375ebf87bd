"""What custom layers are written in, besides the operators and methods of `Tensor`."""

from __future__ import annotations

from collections.abc import Sequence

from numpy.typing import ArrayLike

from recaffe.formats.caffe.prototxt import parse_message
from recaffe.formats.caffe.schema import pb
from recaffe.graph.functions import (
    concatenate,
    equal,
    exp,
    floor,
    gather,
    log,
    log1p,
    maximum,
    minimum,
    pad,
    relu,
    sigmoid,
    sign,
    softmax,
    sqrt,
    stop_gradient,
    tanh,
    where,
    with_gradient,
)
from recaffe.graph.tensor import Tensor
from recaffe.layers.base import Weight
from recaffe.layers.custom import tracing

__all__ = [
    "Tensor",
    "concatenate",
    "constant",
    "equal",
    "exp",
    "floor",
    "gather",
    "log",
    "log1p",
    "maximum",
    "minimum",
    "pad",
    "relu",
    "sigmoid",
    "sign",
    "softmax",
    "sqrt",
    "stop_gradient",
    "tanh",
    "uniform",
    "weight",
    "where",
    "with_gradient",
]


def constant(values: ArrayLike) -> Tensor:
    """An array as a tensor."""
    return tracing().graph.constant(values)


def weight(shape: Sequence[int], filler: float | str = 0.0) -> Tensor:
    """The layer's next learned blob.

    `filler` is a constant, or a filler as a prototxt has it: 'type: "gaussian" std: 0.01'.
    """
    if isinstance(filler, str):
        filler = parse_message(filler, "the filler", pb.FillerParameter())
    return tracing().weight(Weight(tuple(shape), filler))


def uniform(shape: Sequence[int]) -> Tensor:
    """Random numbers in [0, 1), new in each forward."""
    return tracing().uniform(tuple(shape))
