"""Resizing, which is a fixed matrix along each spatial axis."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from recaffe.convert.bvlc.rules import along_axis, depthwise, rewrites
from recaffe.formats.caffe.schema import Message, pb
from recaffe.formats.draft.arithmetic import multiply
from recaffe.formats.draft.model import Array, Draft, NoExactForm, Step, Value
from recaffe.formats.draft.windows import window_of
from recaffe.layers.imported.interpolate import interpolation_taps


@rewrites("Upsample")
def upsample(draft: Draft, step: Step) -> Value:
    if len(step.bottoms) > 1:
        raise NoExactForm("Caffe cannot unpool by a mask")
    (x,), (y,), settings = step.bottoms, step.tops, step.definition.upsample_param
    dropped = (0, 0) if settings.upsample_h else (settings.pad_out_h, settings.pad_out_w)
    axes = zip(x.shape[2:], y.shape[2:], dropped, strict=True)
    return _resized(draft, x, [np.eye(n)[np.arange(m) * n // (m + less)] for n, m, less in axes])


@rewrites("Interp")
def interp(draft: Draft, step: Step) -> Value:
    x, (y,), crop = step.bottoms[0], step.tops, step.definition.interp_param
    settings = pb.InterpolateParameter(size=y.shape[2:], coordinates="ALIGN_CORNERS")
    kept = [np.eye(n)[-crop.pad_beg : n + crop.pad_end] for n in x.shape[2:]]
    return _resized(draft, x, [_matrix(settings, i, len(k)) @ k for i, k in enumerate(kept)])


@rewrites("Interpolate")
def interpolate(draft: Draft, step: Step) -> Value:
    (x,), settings = step.bottoms, step.definition.interpolate_param
    return _resized(draft, x, [_matrix(settings, i, n) for i, n in enumerate(x.shape[2:])])


def is_interp(step: Step) -> bool:
    """Whether an Interpolate does what DeepLab's older layer does."""
    settings = step.definition.interpolate_param
    found = step.tops[0].ndim, settings.mode, settings.coordinates
    return bool(found == (4, settings.LINEAR, settings.ALIGN_CORNERS))


def as_interp(draft: Draft, step: Step) -> Value:
    shape = step.tops[0].shape
    return draft.add("Interp", step.bottoms, shape, height=shape[2], width=shape[3])


def _matrix(settings: Message, axis: int, length: int) -> Array:
    sources, weights = interpolation_taps(settings, axis, length)
    matrix = np.zeros((sources.shape[1], length))
    np.add.at(matrix, (np.arange(len(matrix)), sources), weights)
    return matrix


def _resized(draft: Draft, x: Value, matrices: Sequence[Array]) -> Value:
    """One Deconvolution where that can do it, and else a product along each axis."""
    found = [each for each in map(_as_kernel, matrices) if each]
    if len(found) < len(matrices):
        for axis, matrix in enumerate(matrices, 2):
            x = along_axis(draft, x, axis, matrix)
        return x
    kernel, totals = (functools.reduce(np.multiply.outer, p) for p in zip(*found, strict=True))
    strides = [len(matrix) // matrix.shape[1] for matrix in matrices]
    pads = [(k - stride) // 2 for k, stride in zip(kernel.shape, strides, strict=True)]
    y = depthwise(draft, x, kernel, window_of(kernel.shape, strides, pads), transposed=True)
    # At the border some taps see zeros, where resizing repeats the edge.
    return y if np.allclose(totals, 1, 0, 1e-9) else multiply(draft, y, 1 / totals)


def _as_kernel(matrix: Array) -> tuple[Array, Array] | None:
    """The box or tent that gives the matrix once each output is divided by its taps' total."""
    size, length = matrix.shape
    stride, remainder = divmod(size, length)
    if remainder:
        return None
    width = 2 * stride - stride % 2
    for kernel in (np.ones(stride), 1 - np.abs(np.arange(width) - (width - 1) / 2) / stride):
        taps = np.arange(size)[:, None] + (len(kernel) - stride) // 2 - np.arange(length) * stride
        spread = np.where((taps >= 0) & (taps < len(kernel)), kernel[taps % len(kernel)], 0)
        totals = spread.sum(1)
        if np.allclose(spread / totals[:, None], matrix, 0, 1e-9):
            return kernel, totals
    return None
