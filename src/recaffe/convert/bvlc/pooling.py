"""Pooling in Caffe 1.0, which takes only images, rounds its size up and counts its padding."""

from __future__ import annotations

import math

import numpy as np

from recaffe.convert.bvlc.rules import depthwise, rewrites, with_margins
from recaffe.convert.portable import pooling_window
from recaffe.formats.draft.arithmetic import multiply
from recaffe.formats.draft.arranging import reshape
from recaffe.formats.draft.model import Draft, NoExactForm, Step, Value
from recaffe.formats.draft.windows import global_pool, pool, window_areas, window_of
from recaffe.graph.ops import Shape, Window
from recaffe.graph.tensor import replaced


@rewrites("Pooling")
def pooling(draft: Draft, step: Step) -> Value:
    (x,), shape, settings = step.bottoms, step.tops[0].shape, step.definition.pooling_param
    if len(step.tops) > 1 or settings.pool == settings.STOCHASTIC:
        raise NoExactForm("Caffe's masks and stochastic pooling are only for images, rounding up")
    method = "MAX" if settings.pool == settings.MAX else "AVE"
    if settings.global_pooling:
        images = reshape(draft, x, (*x.shape[:2], math.prod(x.shape[2:-1]), x.shape[-1]), free=2)
        return reshape(draft, global_pool(draft, images, method), shape)

    window = pooling_window(step.definition, x.shape)
    y = _images(draft, x, method, window, shape) if x.ndim == 4 else x
    # A box's maximum, or its mean, can be taken one axis at a time.
    for axis in range(2, x.ndim) if x.ndim != 4 else ():
        kernel, stride, pad, _ = (sizes[axis - 2] for sizes in window)
        if (kernel, stride) != (1, 1):
            pooled, outer = replaced(y.shape, axis, shape[axis]), math.prod(y.shape[1:axis])
            planes = (shape[0], outer, y.shape[axis], math.prod(y.shape[axis + 1 :]))
            column = window_of((kernel, 1), (stride, 1), (pad, 0))
            y = reshape(draft, y, planes)
            y = _images(draft, y, method, column, replaced(planes, 2, shape[axis]))
            y = reshape(draft, y, pooled)
    if method == "MAX" or settings.avg_include_pad or not any(window.pad):
        return y
    size = x.shape[2:]
    counted = window_areas(
        shape[2:], window, [-p for p in window.pad], np.add(size, window.pad).tolist()
    )
    return multiply(
        draft, y, counted / window_areas(shape[2:], window, [0] * len(size), x.shape[2:])
    )


def _images(draft: Draft, x: Value, method: str, window: Window, shape: Shape) -> Value:
    """Pool images with BVLC's layer, which rounds up, and drop the places that `shape` lacks."""
    reach = (np.array(shape[2:]) - 1) * window.stride + window.kernel - x.shape[2:]
    if window.kernel == (1, 1) and (reach <= 0).all():
        return depthwise(draft, x, np.ones((1, 1)), window)
    if not any(window.pad) and (np.array(window.stride) > window.kernel).any():
        # Caffe would add a window that starts outside the image, and divide by its area of 0.
        x = with_margins(draft, x, (0, 0), np.minimum(reach, 0).tolist())
    y = pool(draft, x, method, window, round_up=True)
    return with_margins(draft, y, (0, 0), np.subtract(shape[2:], y.shape[2:]).tolist())
