"""Caffe's fillers: the first values of weights, and of DummyData's tops."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from recaffe.errors import DefinitionError
from recaffe.formats.caffe.schema import Message
from recaffe.graph import functions as fn
from recaffe.graph.ops import Shape
from recaffe.graph.tensor import Tensor
from recaffe.layers.base import Call

_TYPES = ("bilinear", "constant", "gaussian", "msra", "positive_unitball", "uniform", "xavier")
_Values = TypeVar("_Values", NDArray[np.float32], Tensor)


def check_filler(filler: Message, shape: Shape) -> None:
    """Refuse a filler's mistakes now, since filling is put off until the values are needed."""
    kind = filler.type
    if kind not in _TYPES:
        raise DefinitionError(f"there is no filler {kind!r}; choose one of {', '.join(_TYPES)}")
    if filler.sparse != -1 and (kind != "gaussian" or filler.sparse < 0):
        raise DefinitionError("sparse must be 0 or more, and only the gaussian filler takes it")
    if kind == "uniform" and filler.min > filler.max:
        raise DefinitionError(f"the filler's min {filler.min:g} is above its max {filler.max:g}")
    if kind == "gaussian" and filler.std <= 0:
        raise DefinitionError(f"the gaussian filler's std must be positive, not {filler.std:g}")
    if kind == "bilinear" and (len(shape) != 4 or shape[2] != shape[3]):
        raise DefinitionError(f"the bilinear filler needs four axes, the last two equal: {shape}")


def fill(filler: Message, shape: Shape, random: np.random.Generator) -> NDArray[np.float32]:
    """A filler's values, made on the host."""
    values = np.empty(shape, np.float32)
    if _is_random(filler, shape):
        drawn = _drawn(
            filler,
            shape,
            lambda: random.random(shape, np.float32),
            lambda: random.standard_normal(dtype=np.float32, out=values),
        )
        return np.asarray(drawn)
    if filler.type == "bilinear" and values.size:
        size = shape[3]
        half = math.ceil(size / 2)
        ramp = 1 - np.abs(np.arange(size) / half - (size - 1) / (2 * half))
        values[...] = np.outer(ramp, ramp)
    else:
        values.fill(filler.value)
    return values


def fill_in_graph(filler: Message, shape: Shape, call: Call) -> Tensor:
    """A filler's values, drawn anew on the device in each forward."""

    def normal() -> Tensor:
        # Box and Muller's way. Half a turn of the sine has the distribution of a whole one.
        radius = fn.sqrt(fn.log(1 - call.uniform(shape)) * -2)
        return radius * _sine((call.uniform(shape) - 0.5) * math.pi)

    if _is_random(filler, shape):
        return _drawn(filler, shape, lambda: call.uniform(shape), normal)
    return call.graph.constant(fill(filler, shape, np.random.default_rng(0)))


def _is_random(filler: Message, shape: Shape) -> bool:
    return filler.type not in ("constant", "bilinear") and 0 not in shape


def _drawn(
    filler: Message, shape: Shape, uniform: Callable[[], _Values], normal: Callable[[], _Values]
) -> _Values:
    """A random filler's values, from numbers in [0, 1) or standard normal ones. Edits those."""
    rows = shape[0] if shape else 1
    scale: float
    shift: float
    match filler.type:
        case "positive_unitball":
            # From (0, 1], so that no sum is zero.
            by_row = (1 - uniform()).reshape((rows, -1))
            shares: _Values = by_row / by_row.sum((1,)).reshape((rows, 1))
            return shares.reshape(shape)
        case "uniform":
            values, scale, shift = uniform(), filler.max - filler.min, filler.min
        case "xavier":
            bound = math.sqrt(3 / _fan(filler, shape))
            values, scale, shift = uniform(), 2 * bound, -bound
        case "msra":
            values, scale, shift = normal(), math.sqrt(2 / _fan(filler, shape)), 0
        case _:
            values, scale, shift = normal(), filler.std, filler.mean
    values *= scale
    values += shift
    if filler.sparse >= 0:
        values *= uniform() < int(filler.sparse) / rows
    return values


def _sine(x: Tensor) -> Tensor:
    """Taylor's series, which is right to float32's last bit within a quarter turn of 0."""
    square = x * x
    factor = 1 - square * (1 / 110)
    for power in (9, 7, 5, 3):
        factor = 1 - square * (1 / (power * (power - 1))) * factor
    return x * factor


def _fan(filler: Message, shape: Shape) -> float:
    count = math.prod(shape)
    fan_in, fan_out = (count / size for size in (*shape, 1, 1)[:2])
    choices = {filler.FAN_IN: fan_in, filler.FAN_OUT: fan_out}
    return choices.get(filler.variance_norm, (fan_in + fan_out) / 2)
