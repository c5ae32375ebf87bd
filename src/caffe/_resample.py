"""Spline resampling, by the rules of scikit-image's `resize` and SciPy's `zoom`.

Smoothing, the spline's prefilter and interpolation are all symmetric filters over a mirrored
image. So along each axis they join into one row of weights for each output pixel.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_PREFILTER_RADIUS = 24  # the slowest tail, of order 5, has fallen to 1e-9 by here


def resize_axis(image: NDArray[Any], axis: int, size: int, order: int) -> NDArray[Any]:
    """Resize one axis as scikit-image does: pixels are areas, and shrinking smooths first."""
    factor = image.shape[axis] / size
    positions = (np.arange(size, dtype=np.float64) + 0.5) * factor - 0.5
    return _sample(image, axis, positions, order, _gaussian((factor - 1) / 2))


def zoom_axis(image: NDArray[Any], axis: int, size: int, order: int) -> NDArray[Any]:
    """Resize one axis as SciPy does: the end pixels keep their places, with no smoothing."""
    step = (image.shape[axis] - 1) / max(size - 1, 1)
    return _sample(image, axis, np.arange(size, dtype=np.float64) * step, order, np.ones(1))


def _sample(
    image: NDArray[Any], axis: int, positions: Floats, order: int, smoothing: Floats
) -> NDArray[Any]:
    length = image.shape[axis]
    if length == positions.size:
        return image
    first = np.floor(positions + 0.5 - order / 2).astype(np.intp)
    taps = np.convolve(smoothing, _prefilter(order))
    weights = np.zeros((positions.size, taps.size + order))
    for k in range(order + 1):
        weight = _spline(positions - first - k, order)
        weights[:, k : k + taps.size] += weight[:, np.newaxis] * taps
    first -= taps.size // 2

    period = max(2 * (length - 1), 1)
    rows = np.ascontiguousarray(np.moveaxis(image, axis, 0))
    result = np.zeros((positions.size, *rows.shape[1:]), image.dtype)
    for k, column in enumerate(weights.T.astype(image.dtype)):
        index = (first + k) % period
        term = rows[np.minimum(index, period - index)]
        term *= column.reshape(-1, *(1,) * (rows.ndim - 1))
        result += term
    return np.moveaxis(result, 0, axis)


def _spline(offsets: Floats, order: int) -> Floats:
    """The B-spline of this order, at offsets within its support."""
    if order == 0:
        return np.ones_like(offsets)
    total = np.zeros_like(offsets)
    for k in range(order + 2):
        ramp = np.maximum(offsets + (order + 1) / 2 - k, 0)
        total += (-1) ** k * math.comb(order + 1, k) * ramp**order
    return total / math.factorial(order)


def _prefilter(order: int) -> Floats:
    """Undoes the spline's own blur, so that the curve passes through the pixels."""
    if order < 2:
        return np.ones(1)
    size = 2 * _PREFILTER_RADIUS + 1
    blur = np.pad(_spline(np.arange(-2.0, 3.0), order), _PREFILTER_RADIUS - 2)
    inverse = np.fft.irfft(1 / np.fft.rfft(np.fft.ifftshift(blur)), size)
    return np.asarray(np.fft.fftshift(inverse), np.float64)


def _gaussian(sigma: float) -> Floats:
    radius = int(4 * sigma + 0.5)
    if radius <= 0:
        return np.ones(1)
    bell = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return np.asarray(bell / bell.sum(), np.float64)
