"""Caffe's fillers: the first values of weights, and of DummyData's tops."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from recaffe.errors import DefinitionError
from recaffe.formats.caffe.schema import Message
from recaffe.graph.ops import Shape

_TYPES = ("bilinear", "constant", "gaussian", "msra", "positive_unitball", "uniform", "xavier")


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
    values = np.empty(shape, np.float32)
    rows = shape[0] if shape else 1

    def uniform(low: float, high: float) -> None:
        random.random(dtype=np.float32, out=values)
        np.add(np.multiply(values, high - low, out=values), low, out=values)

    def gaussian(mean: float, deviation: float) -> None:
        random.standard_normal(dtype=np.float32, out=values)
        np.add(np.multiply(values, deviation, out=values), mean, out=values)

    if not values.size:
        return values
    match filler.type:
        case "constant":
            values.fill(filler.value)
        case "uniform":
            uniform(filler.min, filler.max)
        case "gaussian":
            gaussian(filler.mean, filler.std)
            if filler.sparse >= 0:
                values *= random.random(shape) < filler.sparse / rows
        case "positive_unitball":
            uniform(0, 1)
            by_row = values.reshape(rows, -1)
            by_row /= by_row.sum(1, keepdims=True)
        case "xavier":
            bound = math.sqrt(3 / _fan(filler, shape))
            uniform(-bound, bound)
        case "msra":
            gaussian(0, math.sqrt(2 / _fan(filler, shape)))
        case "bilinear":
            size = shape[3]
            half = math.ceil(size / 2)
            ramp = 1 - np.abs(np.arange(size) / half - (size - 1) / (2 * half))
            values[...] = np.outer(ramp, ramp)
    return values


def _fan(filler: Message, shape: Shape) -> float:
    count = math.prod(shape)
    fan_in, fan_out = (count / size for size in (*shape, 1, 1)[:2])
    choices = {filler.FAN_IN: fan_in, filler.FAN_OUT: fan_out}
    return choices.get(filler.variance_norm, (fan_in + fan_out) / 2)
