"""OpenCV's bilinear resize: half-pixel centres, edges repeated, no antialiasing."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Bands of this size stay in the cache, and below the size at which malloc maps fresh pages.
_BAND_VALUES = 30_000


@lru_cache(maxsize=256)
def taps(
    source: int, target: int
) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.float32]]:
    """For each output along one axis: the two inputs it lies between, and the second's weight."""
    centres = np.clip((np.arange(target) + 0.5) * (source / target) - 0.5, 0, source - 1)
    before = centres.astype(np.intp)
    return before, np.minimum(before + 1, source - 1), (centres - before).astype(np.float32)


def resize(image: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    """Resizes the last two axes of uint8, which is rounded, or of float32."""
    if image.shape[-2:] == (height, width):
        return image
    above, below, down = taps(image.shape[-2], height)
    left, right, across = taps(image.shape[-1], width)
    image = np.ascontiguousarray(image)
    result = np.empty((*image.shape[:-2], height, width), image.dtype)
    step = max(1, _BAND_VALUES // (math.prod(image.shape[:-2]) * max(image.shape[-1], width)))
    for band in (slice(start, start + step) for start in range(0, height, step)):
        # Rows first: taking them is a plain copy, and it leaves fewer for the slower pass.
        rows = _blend(image.take(above[band], -2), image.take(below[band], -2), down[band, None])
        values = _blend(rows.take(left, -1, mode="clip"), rows.take(right, -1, mode="clip"), across)
        if image.dtype == np.uint8:
            values += 0.5
        result[..., band, :] = values
    return result


def _blend(first: NDArray[Any], second: NDArray[Any], weight: NDArray[Any]) -> NDArray[np.float32]:
    start, result = first.astype(np.float32, copy=False), second.astype(np.float32, copy=False)
    result -= start
    result *= weight
    result += start
    return result
