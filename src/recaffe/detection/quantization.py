"""Checking heads, and the numbers that give their stored values a meaning."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from recaffe.errors import UsageError

# A (scale, zero point) for each head: a stored q means (q - zero point) * scale.
Quantization: TypeAlias = Sequence[tuple[float, float]]


def checked_quantization(
    dtypes: Sequence[np.dtype[Any]], quantization: Quantization | None
) -> Quantization:
    if len(set(dtypes)) != 1 or dtypes[0] not in (np.uint8, np.int8, np.float32):
        found = ", ".join(map(str, dtypes)) or "none"
        raise UsageError(f"the heads must all be uint8, all int8 or all float32, but are {found}")
    if quantization is None:
        if dtypes[0] != np.float32:
            raise UsageError(f"{dtypes[0]} heads need quantization: a (scale, zero point) for each")
        return [(1, 0)] * len(dtypes)
    if len(quantization) != len(dtypes) or any(len(pair) != 2 for pair in quantization):
        raise UsageError(
            f"quantization needs a (scale, zero point) for each of {len(dtypes)} heads"
        )
    for scale, zero_point in quantization:
        is_whole = dtypes[0] == np.float32 or float(zero_point).is_integer()
        if not (0 < scale < math.inf and math.isfinite(zero_point) and is_whole):
            raise UsageError(
                f"({scale:g}, {zero_point:g}) is not a positive scale and a whole zero point"
            )
    return quantization
