"""OpenCV's five ways to resize an image, by the names that SSD's `interp_mode` gives them."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe.vision.decode import Pixels
from recaffe.vision.resize import resize

# For each output: the inputs that it reads, and their weights. Both are (outputs, taps).
Taps = tuple[NDArray[Any], NDArray[Any]]


def interpolate(image: Pixels, height: int, width: int, mode: str = "LINEAR") -> Pixels:
    """Resizes the last two axes. `mode` is LINEAR, NEAREST, AREA, CUBIC or LANCZOS4."""
    if mode == "LINEAR" or image.shape[-2:] == (height, width):
        return resize(image, height, width)
    sizes = {-2: height, -1: width}
    if mode == "NEAREST":
        for axis, size in sizes.items():
            places = np.arange(size) * (1 / (size / image.shape[axis]))
            image = image.take(places.astype(np.intp), axis, mode="clip")
        return image
    shrinks = image.shape[-2] >= height and image.shape[-1] >= width
    rule = {"AREA": _covered if shrinks else _repeated, "CUBIC": _cubic, "LANCZOS4": _lanczos}[mode]
    values = image.astype(np.float32)
    for axis, size in sizes.items():
        places, weights = rule(np.arange(size)[:, None], image.shape[axis] / size)
        weights = (weights / weights.sum(1, keepdims=True)).astype(np.float32)
        # Rows are far quicker to take than columns, so each pass ends with a transpose.
        total = np.zeros((*values.shape[:-2], size, values.shape[-1]), np.float32)
        for place, weight in zip(places.T.astype(np.intp), weights.T, strict=True):
            total += values.take(place, -2, mode="clip") * weight[:, None]
        values = np.ascontiguousarray(total.swapaxes(-1, -2))
    return np.asarray((values + 0.5).clip(0, 255), np.uint8)


def _covered(outputs: NDArray[np.intp], scale: float) -> Taps:
    places = np.floor(outputs * scale) + np.arange(math.ceil(scale) + 1)
    shares = np.minimum(places + 1, (outputs + 1) * scale) - np.maximum(places, outputs * scale)
    return places, shares.clip(0)


def _repeated(outputs: NDArray[np.intp], scale: float) -> Taps:
    before = np.floor(outputs * scale)
    share = (outputs + 1 - (before + 1) / scale).clip(0) % 1
    return before + np.arange(2), np.hstack([1 - share, share])


def _around(outputs: NDArray[np.intp], scale: float, radius: int) -> Taps:
    """The nearest inputs, and their distances."""
    centres = (outputs + 0.5) * scale - 0.5
    places = np.floor(centres) + np.arange(1 - radius, radius + 1)
    return places, np.abs(places - centres)


def _cubic(outputs: NDArray[np.intp], scale: float) -> Taps:
    places, x = _around(outputs, scale, 2)
    return places, np.where(x <= 1, (1.25 * x - 2.25) * x * x + 1, -0.75 * (x - 1) * (x - 2) ** 2)


def _lanczos(outputs: NDArray[np.intp], scale: float) -> Taps:
    places, x = _around(outputs, scale, 4)
    return places, np.sinc(x) * np.sinc(x / 4)
