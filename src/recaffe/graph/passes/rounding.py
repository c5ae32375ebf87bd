"""Rounding a layer's weights to bytes, so that its results change as little as they can."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from recaffe.graph import functions as fn
from recaffe.graph import ops
from recaffe.graph.tensor import Tensor, replaced

# A tap that takes over its neighbours' errors moves by up to 1.8 steps, and two by twice that.
_LEVELS, _LEVELS_WITH_FEEDBACK = 127, 124
MOST_CORRELATION = 0.9
# Of a larger kernel, errors pass along the last axis alone. Each tap in turn costs a dozen ops.
_MOST_TAPS = 9


class Refinement(NamedTuple):
    """What calibration has learned of a layer's input besides its range."""

    # Of each channel. Rounded weights shift a result by their errors times these, which is undone.
    means: tuple[float, ...] = ()
    # Equalisation: the part of the range that each channel uses, which the weights make up for.
    shares: tuple[float, ...] = ()
    # Of neighbouring pixels. Where they are alike, a tap can make up for its neighbour's error.
    correlation: float = 0.0
    # Whether the layer is too sensitive for int8, so that no back end is given its range.
    stays_float: bool = False

    def for_channels(self, count: int) -> Refinement:
        """Without what was measured on a layer of another width."""
        return self._replace(
            means=self.means * (len(self.means) == count),
            shares=self.shares * (len(self.shares) == count),
        )


class RefinedRange(tuple[float, float]):
    """An input's low and high, with its refinement. To a back end it is a range like any other."""

    refinement = Refinement()


def refined(low: float, high: float, refinement: Refinement) -> RefinedRange:
    ends = RefinedRange((low, high))
    ends.refinement = refinement
    return ends


def refinement_of(ends: tuple[float, float]) -> Refinement:
    return ends.refinement if isinstance(ends, RefinedRange) else Refinement()


class RoundedWeights(NamedTuple):
    """A result is (product with `levels`) * steps + offsets, for an input divided by its shares."""

    levels: Tensor
    # Each of these has a value for each output channel.
    steps: Tensor
    offsets: Tensor | None


def round_weights(
    op: ops.Op, weights: Tensor, refinement: Refinement, sums_pairs: bool = False
) -> RoundedWeights:
    """Round weights to bytes.

    For a convolution, a deconvolution or a product. A deconvolution takes no refinement.
    """
    shape, channel_axis = weights.shape, 0 if isinstance(op, ops.MatrixProduct) else 1
    axes: Sequence[int] = range(1, weights.ndim) if channel_axis else [0]
    if isinstance(op, ops.ConvolutionDataGradient):
        weights, axes = weights.reshape((op.groups, shape[0] // op.groups, shape[1], -1)), [1, 3]
        refinement = Refinement()
    means = np.array(refinement.means)
    if refinement.shares:
        weights = weights * _by_input_channel(op, weights, refinement.shares)
        means = means / refinement.shares if means.size else means
    largest = abs(weights).max(axes)
    if sums_pairs:
        # Rounded, a pair adds up to 128 at most, and 255 times that fits. Halving every weight
        # would do too, but the largest two are seldom neighbours.
        largest = fn.maximum(largest, abs(_pair_sums(weights, channel_axis)).max(axes))
    feeds_back = refinement.correlation > 0 and math.prod(shape[2:]) > 1
    steps = fn.where(largest > 0, largest, 1) / (_LEVELS_WITH_FEEDBACK if feeds_back else _LEVELS)
    exact = weights / steps
    levels = (_with_feedback(exact, refinement.correlation) if feeds_back else exact).astype("int8")
    offsets = None
    if means.size:
        errors = exact - levels.astype("float32")
        offsets = (errors * _by_input_channel(op, weights, means.tolist())).sum(axes) * steps
    return RoundedWeights(levels.reshape(shape), steps, offsets)


def _by_input_channel(op: ops.Op, weights: Tensor, values: Sequence[float]) -> Tensor:
    """A constant that gives each weight the value of the channel that it multiplies."""
    if not isinstance(op, ops.Convolution):
        return weights.graph.constant(np.reshape(values, (-1, 1)))
    table = np.reshape(values, (op.groups, -1, *(1,) * (weights.ndim - 2)))
    rows = table if op.groups == 1 else table.repeat(weights.shape[0] // op.groups, 0)
    return weights.graph.constant(rows)


def _with_feedback(exact: Tensor, correlation: float) -> Tensor:
    """Round tap by tap, each taking over part of the errors before it, as in dithering.

    For an input whose correlation falls by this factor with each pixel along each axis, these
    are the parts that leave the least error in the result.
    """
    rows = exact.shape[-2] if exact.ndim > 3 else 1
    columns = exact.shape[-1]
    rows = rows if rows * columns <= _MOST_TAPS else 1
    taps = exact.reshape((-1, rows * columns))
    errors: dict[tuple[int, int], Tensor] = {}
    rounded = []
    for index, (y, x) in enumerate(itertools.product(range(rows), range(columns))):
        wanted = taps.slice(1, index, index + 1)
        parts = {
            (y, x - 1): correlation,
            (y - 1, x): correlation,
            (y - 1, x - 1): -(correlation**2),
        }
        for neighbour, part in parts.items():
            if neighbour in errors:
                wanted = wanted + errors[neighbour] * part
        rounded.append(fn.floor(wanted + 0.5))
        errors[y, x] = wanted - rounded[-1]
    return fn.concatenate(rounded, 1).reshape(exact.shape)


def _pair_sums(x: Tensor, axis: int) -> Tensor:
    pairs = (x.shape[axis] + 1) // 2
    whole = fn.pad(x, (0,) * x.ndim, replaced(x.shape, axis, 2 * pairs))
    split = whole.reshape((*x.shape[:axis], pairs, 2, *x.shape[axis + 1 :]))
    return split.sum(axis + 1).reshape(replaced(x.shape, axis, pairs))
