"""The table of rewriting rules, and the fixed linear maps that many of them are made of."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from recaffe.formats.draft.arranging import reshape
from recaffe.formats.draft.model import Array, Draft, Step, Value
from recaffe.formats.draft.windows import convolve, window_of
from recaffe.graph.ops import Window
from recaffe.graph.tensor import replaced

Rule: TypeAlias = Callable[[Draft, Step], Value]
RULES: dict[str, Rule] = {}


def rewrites(*kinds: str) -> Callable[[Rule], Rule]:
    """Enter the rule that computes the top of a layer of these types with other layers."""

    def enter(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return enter


def depthwise(
    draft: Draft, x: Value, kernel: Array, window: Window, *, transposed: bool = False
) -> Value:
    """Every channel convolved with one fixed kernel."""
    kernels = np.broadcast_to(kernel, (x.shape[1], 1, *kernel.shape))
    return convolve(draft, x, [kernels], window, x.shape[1], transposed=transposed, frozen=True)


def with_margins(draft: Draft, x: Value, before: Sequence[int], after: Sequence[int]) -> Value:
    """Zeros added around an image, or with negative margins its border removed.

    This is a convolution, since every toolchain has that, and some lack Crop, Slice or Silence.
    """
    if not any(before) and not any(after):
        return x
    pad = np.maximum(np.maximum(before, after), 0)
    kernel = np.zeros((1 + (pad - before) + (pad - after)).tolist())
    kernel[tuple(pad - before)] = 1
    return depthwise(draft, x, kernel, window_of(kernel.shape, pad=pad.tolist()))


def along_axis(draft: Draft, x: Value, axis: int, matrix: Array) -> Value:
    """x with one axis multiplied by a fixed matrix, of (outputs, inputs)."""
    shape, length = replaced(x.shape, axis, len(matrix)), x.shape[axis]
    if matrix.shape == (length, length) and (matrix == np.eye(length)).all():
        return x
    if axis == x.ndim - 1:
        settings = {"num_output": len(matrix), "axis": axis, "bias_term": False}
        return draft.add("InnerProduct", [x], shape, [matrix], True, **settings)
    if (axis, x.ndim) != (1, 4):
        x = reshape(draft, x, (math.prod(shape[:axis]), length, 1, math.prod(shape[axis + 1 :])))
    y = convolve(draft, x, [matrix[..., None, None]], window_of((1, 1)), frozen=True)
    return reshape(draft, y, shape)
