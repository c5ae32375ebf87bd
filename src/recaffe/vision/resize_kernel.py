"""The native loop of the bilinear resize of bytes. It releases the GIL."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe.codegen.access import first_lanes, gather, write_raw
from recaffe.codegen.builder import Builder, Value
from recaffe.codegen.routines import routine
from recaffe.vision.normalize import normalize

# Zeros after each row of a table, so that the widest vector can be read from its last entry.
PADDING = 16


def run(
    image: NDArray[np.uint8],
    target: NDArray[Any],
    rows: NDArray[np.int64],
    columns: NDArray[np.int64],
    affine: NDArray[np.float32],
    packing: int,
) -> None:
    """Resize `image` into `target` by the compiled kernel.

    `packing` is 1 or -1 where a pixel's three bytes lie together, in order or reversed.
    """
    channels, height, width = target.shape
    addresses = [array.ctypes.data for array in (image, target, rows, columns, affine)]
    native = routine(_resize_bytes, 10, channels, packing, target.dtype.name)
    native(*addresses, height, width, image.strides[0], *target.strides[:2])


def _resize_bytes(k: Builder, *arguments: Any) -> None:
    """Write the resize's code: a vector of outputs at a time, in OpenCV's integer arithmetic."""
    image, target, rows, columns, affine, height, width, *steps, channels, packing, dtype = (
        arguments
    )
    channel_step, plane_step, row_step = steps
    numbers = [k.splat(k.load("float", affine, 4 * index)) for index in range(2 * channels)]

    def pixels(line: Value, offsets: Value, dropped: Value) -> list[Value]:
        if not packing:
            planes = [line + channel_step * channel for channel in range(channels)]
            return [gather(k, "uint8", at, offsets, None).cast("fptosi", "i32") for at in planes]
        words = gather(k, "float32", line + (packing - 1), offsets, None).cast("bitcast", "i32")
        return [(words >> dropped >> 8 * byte) & 255 for byte in range(3)][::packing]

    with k.loop(0, height) as y, k.loop(0, width, k.lanes) as x:
        down = [k.word(rows, (height + PADDING) * part + y) for part in range(4)]
        places = [(width + PADDING) * part + x for part in range(6)]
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
            line = target + plane_step * c + y * row_step
            if dtype == "uint8":
                values, address = (total >> 2).cast("trunc", "i8"), line + x
            else:
                levels, address = (total >> 2).cast("sitofp", "float"), line + x * 4
                values = normalize(levels, numbers[c], numbers[channels + c])
            write_raw(k, values, address, first_lanes(k, width - x))
