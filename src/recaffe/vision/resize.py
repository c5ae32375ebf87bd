"""OpenCV's bilinear resize: half-pixel centres, edges repeated, no antialiasing.

Bytes get OpenCV's very values. It blends along rows and then down columns, with weights of 11 bits.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recaffe.vision.normalize import normalize

WEIGHT_ONE = 2048
# The native routine takes this many channels at a time.
_MOST_CHANNELS = 4


class Sampling(NamedTuple):
    """Along one axis, output i is pixel `first + i` of the image enlarged by `zoom`."""

    zoom: float
    first: int = 0


@functools.lru_cache(maxsize=256)
def taps(
    source: int, count: int, sampling: Sampling | None = None
) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """For each output, the two inputs that it lies between, and their weights."""
    zoom, first = sampling or Sampling(count / source)
    centres = ((np.arange(first, first + count) + 0.5) * (1 / zoom) - 0.5).astype(np.float32)
    before = np.floor(centres)
    share = centres - before
    sources = (before.astype(np.int64)[:, None] + [0, 1]).clip(0, source - 1)
    return sources, np.stack([1 - share, share], axis=1)


def resize(image: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    """Resize the last two axes of uint8 or float32."""
    if image.shape[-2:] == (height, width):
        return image
    planes = image.reshape(-1, *image.shape[-2:])
    result = np.empty((len(planes), height, width), image.dtype)
    resize_into(planes, result)
    return result.reshape(*image.shape[:-2], height, width)


def resize_into(
    image: NDArray[Any],
    target: NDArray[Any],
    sampling: tuple[Sampling, Sampling] | None = None,
    mean: Sequence[float] | float = 0,
    scale: Sequence[float] | float = 1,
) -> None:
    """Fill `target` from an image of (channels, height, width) with any strides.

    `sampling` says which part is shown, by default all. The target's rows are dense. One of
    float32 is normalised in the same pass.
    """
    channels, height, width = target.shape
    down, across = sampling or (None, None)
    affine = np.empty((2, channels), np.float32)
    affine[0], affine[1] = mean, scale
    if image.dtype != np.uint8:
        for axis, count, along in (2, width, across), (1, height, down):
            sources, weights = taps(image.shape[axis], count, along)
            first, second = weights.T.reshape(2, count, *(1,) * (2 - axis))
            before, after = (image.take(places, axis) for places in sources.T)
            image = before * first + after * second
        target[...] = normalize(image, *affine[..., None, None])
        return

    from recaffe.vision import resize_kernel

    channel_step, row_step, column_step = image.strides
    is_packed = channels == column_step == 3 and abs(channel_step) == 1 and image.shape[2] > 1
    rows = _table(image.shape[1], row_step, height, down, False)
    columns = _table(image.shape[2], column_step, width, across, is_packed)
    for start in range(0, channels, _MOST_CHANNELS):
        part = slice(start, start + _MOST_CHANNELS)
        numbers, packing = affine[:, part].copy(), channel_step if is_packed else 0
        resize_kernel.run(image[part], target[part], rows, columns, numbers, packing)


@functools.lru_cache(maxsize=256)
def _table(
    source: int, step: int, count: int, sampling: Sampling | None, is_packed: bool
) -> NDArray[np.int64]:
    """Rows of the two inputs' offsets, their weights, and the bits to drop from their words."""
    from recaffe.vision.resize_kernel import PADDING

    sources, weights = taps(source, count, sampling)
    # A pixel's word takes in the byte before it, or the first's the byte after: none is outside.
    early = (sources > 0) * is_packed
    table = np.zeros((6, count + PADDING), np.int64)
    table[:, :count] = np.hstack(
        [sources * step - early, np.rint(weights * WEIGHT_ONE), 8 * early]
    ).T
    return table
