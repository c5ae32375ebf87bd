"""From an image to a net's input in one pass, with the very values of OpenCV's bilinear resize."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recaffe.backends.cpu.codegen.builder import Builder, Value
from recaffe.detection.native import routine

# OpenCV's weights have 11 bits.
_ONE = 2048


class Placement(NamedTuple):
    """The part of a net's input that an image fills."""

    top: int
    left: int
    height: int
    width: int


def place(image_size: Sequence[int], input_size: Sequence[int], letterbox: bool) -> Placement:
    """Sizes are (height, width). A letterbox keeps the proportions, and centres, as in Darknet."""
    (image_height, image_width), (height, width) = image_size, input_size
    if not letterbox:
        return Placement(0, 0, height, width)
    tall = max(1, min(height, image_height * width // image_width))
    wide = max(1, min(width, image_width * height // image_height))
    return Placement((height - tall) // 2, (width - wide) // 2, tall, wide)


class Sampling(NamedTuple):
    """Along one axis, output i is pixel `first + i` of the image enlarged by `zoom`."""

    zoom: float
    first: int = 0


@functools.lru_cache(maxsize=64)
def taps(
    source: int, count: int, sampling: Sampling
) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """For each output, the two inputs that it lies between, and their weights."""
    outputs = np.arange(sampling.first, sampling.first + count)
    centres = ((outputs + 0.5) * (1 / sampling.zoom) - 0.5).astype(np.float32)
    before = np.floor(centres)
    share = centres - before
    sources = (before.astype(np.int64)[:, None] + [0, 1]).clip(0, source - 1)
    return sources, np.stack([1 - share, share], axis=1)


@functools.lru_cache(maxsize=64)
def _table(source: int, stride: int, count: int, sampling: Sampling) -> NDArray[np.int64]:
    sources, weights = taps(source, count, sampling)
    return np.hstack([sources * stride, np.rint(weights * _ONE).astype(np.int64)])


def resample(
    image: NDArray[Any],
    target: NDArray[np.float32],
    mean: Sequence[float],
    scale: Sequence[float],
    sampling: tuple[Sampling, Sampling] | None = None,
) -> None:
    """target[c] = (image[..., c], resized, - mean[c]) * scale[c]. By default all of it is shown.

    The image is uint8 or float32, with any strides. The target's rows are dense.
    """
    channels, height, width = target.shape
    down, across = sampling or (Sampling(height / image.shape[0]), Sampling(width / image.shape[1]))
    affine = np.array([mean[:channels], scale[:channels]], np.float32)
    if image.dtype != np.uint8:
        for axis, (count, along) in enumerate([(height, down), (width, across)]):
            sources, weights = taps(image.shape[axis], count, along)
            shaped = weights.T.reshape(2, count, *(1,) * (2 - axis))
            image = sum(image.take(sources[:, tap], axis) * shaped[tap] for tap in (0, 1))  # type: ignore[assignment]
        target[...] = ((image - affine[0]) * affine[1]).transpose(2, 0, 1)
        return
    rows = _table(image.shape[0], image.strides[0], height, down)
    columns = _table(image.shape[1], image.strides[1], width, across)
    addresses = [array.ctypes.data for array in (image, target, rows, columns, affine)]
    steps = image.strides[2], *target.strides[:2]
    routine(_resample_bytes, 10, channels)(*addresses, height, width, *steps)


def _resample_bytes(
    k: Builder,
    image: Value,
    target: Value,
    rows: Value,
    columns: Value,
    affine: Value,
    height: Value,
    width: Value,
    channel_step: Value,
    plane_step: Value,
    row_step: Value,
    channels: int,
) -> None:
    numbers = [k.load("float", affine, 4 * index) for index in range(2 * channels)]
    with k.loop(0, height) as y:
        above, below, upper, lower = (k.word(rows, y * 4 + index) for index in range(4))
        lines = [(image + above, upper), (image + below, lower)]
        written = target + y * row_step
        with k.loop(0, width) as x:
            left, right, first, second = (k.word(columns, x * 4 + index) for index in range(4))
            for channel in range(channels):
                total = k.integer(2)
                for line, weight in lines:
                    a, b = (
                        k.load("i8", line + channel_step * channel, side).cast("zext", "i64")
                        for side in (left, right)
                    )
                    total = total + (((a * first + b * second) >> 4) * weight >> 16)
                value = (total >> 2).cast("sitofp", "float") - numbers[channel]
                k.store(value * numbers[channels + channel], written + plane_step * channel, x * 4)
