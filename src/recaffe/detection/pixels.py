"""From an image to a net's input in one pass, with the very values of OpenCV's bilinear resize."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recaffe.backends.cpu.codegen.access import first_lanes, gather, write_raw
from recaffe.backends.cpu.codegen.builder import Builder, Value
from recaffe.detection.native import routine

# OpenCV's weights have 11 bits.
_ONE = 2048
_MOST_LANES = 16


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
def _table(source: int, step: int, count: int, sampling: Sampling, packed: bool) -> NDArray[Any]:
    """Rows of the two inputs' offsets, their weights, and the bits to drop from their words."""
    sources, weights = taps(source, count, sampling)
    # A pixel's word takes in the byte before it, or the first's the byte after: none is outside.
    early = (sources > 0) * packed
    rows = np.hstack([sources * step - early, np.rint(weights * _ONE).astype(np.int64), 8 * early])
    return np.pad(rows.T, ((0, 0), (0, _MOST_LANES))).copy(order="C")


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
            first, second = weights.T.reshape(2, count, *(1,) * (2 - axis))
            image = (
                image.take(sources[:, 0], axis) * first + image.take(sources[:, 1], axis) * second
            )
        target[...] = ((image - affine[0]) * affine[1]).transpose(2, 0, 1)
        return
    row_step, column_step, channel_step = image.strides
    packed = channels == column_step == 3 and abs(channel_step) == 1 and image.shape[1] > 1
    rows = _table(image.shape[0], row_step, height, down, False)
    columns = _table(image.shape[1], column_step, width, across, packed)
    addresses = [array.ctypes.data for array in (image, target, rows, columns, affine)]
    run = routine(_resample_bytes, 10, channels, channel_step if packed else 0)
    run(*addresses, height, width, channel_step, *target.strides[:2])


def _resample_bytes(k: Builder, *arguments: Any) -> None:
    """`packing` is 1 or -1 where a pixel's three bytes lie together, in order or reversed."""
    image, target, rows, columns, affine, height, width, *steps, channels, packing = arguments
    channel_step, plane_step, row_step = steps
    numbers = [k.splat(k.load("float", affine, 4 * index)) for index in range(2 * channels)]

    def pixels(line: Value, offsets: Value, dropped: Value) -> list[Value]:
        if not packing:
            planes = [line + channel_step * channel for channel in range(channels)]
            return [gather(k, "uint8", at, offsets, None).cast("fptosi", "i32") for at in planes]
        words = gather(k, "float32", line + (packing - 1), offsets, None).cast("bitcast", "i32")
        return [(words >> dropped >> 8 * byte) & 255 for byte in range(3)][::packing]

    with k.loop(0, height) as y, k.loop(0, width, k.lanes) as x:
        down = [k.word(rows, (height + _MOST_LANES) * part + y) for part in range(4)]
        places = [(width + _MOST_LANES) * part + x for part in range(6)]
        left, right, *others = (k.load(k.vector("i64"), columns, place * 8) for place in places)
        first, second, *dropped = (values.cast("trunc", "i32") for values in others)
        totals = [k.constant(k.vector("i32"), 2)] * channels
        for offset, weight in zip(down[:2], down[2:], strict=True):
            a, b = (
                pixels(image + offset, left, dropped[0]),
                pixels(image + offset, right, dropped[1]),
            )
            share = k.splat(weight.cast("trunc", "i32"))
            for c in range(channels):
                totals[c] += ((a[c] * first + b[c] * second) >> 4) * share >> 16
        for c, total in enumerate(totals):
            values = ((total >> 2).cast("sitofp", "float") - numbers[c]) * numbers[channels + c]
            address = target + plane_step * c + y * row_step + x * 4
            write_raw(k, values, address, first_lanes(k, width - x))
