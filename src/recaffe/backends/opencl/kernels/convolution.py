"""Convolution and its gradients as implicit products: the matrix of windows is never stored."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from recaffe.backends.convolution.problem import AnyConvolution
from recaffe.backends.gpu.kernel import Launch
from recaffe.backends.gpu.templates import grouped, seen_through
from recaffe.backends.gpu.walk import Epilogue
from recaffe.backends.opencl.kernels.gemm import Axes, Bound, Matrix, Multiplier
from recaffe.graph import ops
from recaffe.graph.ops import Shape, Window
from recaffe.graph.views import View

# With groups on an axis of their own, images are (N, G, C, *size) and weights (G, O, C, *kernel).
_SPACE = 3


class _Phase(NamedTuple):
    """Along one axis: every stride-th place of a data gradient, and the taps that reach those."""

    places: range
    taps: range
    pad: int
    dilation: int


def launches(
    multiplier: Multiplier, op: AnyConvolution, inputs: Sequence[View], epilogue: Epilogue
) -> list[Launch]:
    x, window, groups = grouped(inputs[0], 1, op.groups), op.window, op.groups
    space = tuple(range(_SPACE, len(x.shape)))
    if isinstance(op, ops.ConvolutionWeightGradient):
        y = grouped(inputs[1], 1, groups)
        windows = _windows(x, window, y.shape[_SPACE:])
        batch, rows, terms = windows.axes
        return multiplier(
            Matrix(y, Axes((1,), (2,), (0, *space))),
            windows._replace(axes=Axes(batch, terms, rows)),
            seen_through(epilogue, lambda view: grouped(view, 0, groups)),
            Axes((0,), (1,), (*space, 2)),
        )
    weights = grouped(inputs[1], 0, groups)
    epilogue = seen_through(epilogue, lambda view: grouped(view, 1, groups))
    if isinstance(op, ops.Convolution):
        return _convolve(multiplier, x, weights, window, epilogue)

    # Each phase is a convolution of stride 1 whose taps step backwards.
    found: list[Launch] = []
    weights = weights.permute((0, 2, 1, *space))
    for phase in itertools.product(*map(_phases, epilogue.outputs[0].shape[_SPACE:], *window)):
        places, taps = [axis.places for axis in phase], [axis.taps for axis in phase]
        pad, dilation = tuple([axis.pad for axis in phase]), tuple([x.dilation for x in phase])
        part = seen_through(epilogue, functools.partial(_sampled, ranges=places))
        unstrided = Window(tuple(map(len, taps)), (1,) * len(space), pad, dilation)
        found += _convolve(multiplier, x, _sampled(weights, taps), unstrided, part)
    return found


def _convolve(
    multiplier: Multiplier, x: View, weights: View, window: Window, epilogue: Epilogue
) -> list[Launch]:
    space = tuple(range(_SPACE, len(x.shape)))
    windows = _windows(x, window, epilogue.outputs[0].shape[_SPACE:])
    filters = Matrix(weights, Axes((0,), (1,), (*space, 2)))
    return multiplier(windows, filters, epilogue, Axes((1,), (0, *space), (2,)))


def _windows(x: View, window: Window, size: Shape) -> Matrix:
    """An image's windows as a matrix, with a row a place and a term for each tap and channel.

    Its view is (N, G, C, *size, *kernel).
    """
    rank, shape = len(size), (*x.shape[:_SPACE], *size, *window.kernel)
    strides, shift, bounds = [*x.strides[:_SPACE], *[0] * (2 * rank)], 0, []
    for axis, (kernel, stride, pad, dilation) in enumerate(zip(*window, strict=True), _SPACE):
        steps = [0] * len(shape)
        steps[axis], steps[axis + rank] = stride, dilation
        strides = [old + step * x.strides[axis] for old, step in zip(strides, steps, strict=True)]
        shift -= pad * x.strides[axis]
        first, last = sorted((-pad, (kernel - 1) * dilation - pad))
        if first < 0 or last + (shape[axis] - 1) * stride >= x.shape[axis]:
            bounds.append(Bound(-pad, tuple(steps), x.shape[axis]))
    axes = Axes((1,), (0, *range(_SPACE, _SPACE + rank)), (*range(_SPACE + rank, len(shape)), 2))
    return Matrix(x._replace(shape=shape, strides=tuple(strides)), axes, bounds, shift)


def _phases(size: int, kernel: int, stride: int, pad: int, dilation: int) -> Iterator[_Phase]:
    common = math.gcd(stride, dilation)
    for place in range(min(stride, size)):
        reaching = (t for t in range(kernel) if (place + pad - t * dilation) % stride == 0)
        tap = next(reaching, None)
        taps = range(0) if tap is None else range(tap, kernel, stride // common)
        source = (place + pad - taps.start * dilation) // stride
        yield _Phase(range(place, size, stride), taps, -source, -dilation // common)


def _sampled(view: View, ranges: Sequence[range]) -> View:
    """The part of a view at these places along the spatial axes."""
    shape = (*view.shape[:_SPACE], *map(len, ranges))
    view = view.box((0,) * _SPACE + tuple([each.start for each in ranges]), shape)
    steps = (1,) * _SPACE + tuple([each.step for each in ranges])
    return view._replace(strides=tuple([a * b for a, b in zip(view.strides, steps, strict=True)]))
