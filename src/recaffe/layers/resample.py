"""Layers that trade resolution: YOLO's enlargement and regrouping, and SegNet's unpooling."""

from __future__ import annotations

import math

import numpy as np

from recaffe.errors import DefinitionError, ShapeError
from recaffe.graph import functions as fn
from recaffe.graph.ops import Shape
from recaffe.graph.tensor import Tensor
from recaffe.layers.base import Call, Layer, Tops, register


def check_images(x: Tensor) -> None:
    if x.ndim != 4 or 0 in x.shape[2:]:
        raise ShapeError(f"the bottom must be (batch, channels, height, width), not {x.shape}")


@register("Upsample")
class Upsample(Layer):
    """(N, C, H, W) to (N, C, H * scale, W * scale), or to `upsample_h` by `upsample_w`.

    With one bottom, each value is repeated, and `scale` is 1 unless given. With a pooling's mask
    as the second, each value returns to where its maximum was, and `scale` is 2 unless given.
    `pad_out_h` and `pad_out_w` drop the last row and column.
    """

    bottom_count = (1, 2)
    differentiable_bottoms = 1

    def forward(self, call: Call) -> Tops:
        x, *masks = call.bottoms
        check_images(x)
        settings = self.definition.upsample_param
        scale = settings.scale if masks or settings.HasField("scale") else 1
        full = size = self._pair("upsample")
        if not size:
            if self._pair("scale") and settings.HasField("scale"):
                raise DefinitionError("give scale, or scale_h and scale_w, but not both")
            down, across = self._pair("scale") or (scale, scale)
            full = x.shape[2] * down, x.shape[3] * across
            size = full[0] - settings.pad_out_h, full[1] - settings.pad_out_w
        if min(size) < 1:
            raise DefinitionError(f"the top would be {size[0]}x{size[1]}; scale must be 1 or more")
        if masks:
            return unpool(call, x, fn.stop_gradient(masks[0]), size)
        return enlarge(x, full).box((0, 0, 0, 0), x.shape[:2] + size)

    def _pair(self, field: str) -> Shape:
        settings, names = self.definition.upsample_param, (f"{field}_h", f"{field}_w")
        given = tuple(getattr(settings, name) for name in names if settings.HasField(name))
        if len(given) == 1:
            raise DefinitionError(f"give both {names[0]} and {names[1]}")
        return given


def enlarge(x: Tensor, size: Shape) -> Tensor:
    """Resize by the nearest value before each place."""
    n, c, h, w = x.shape
    if size[0] % h or size[1] % w:
        rows = x.graph.constant((np.arange(size[0]) * h // size[0]).reshape(1, 1, -1, 1))
        columns = x.graph.constant((np.arange(size[1]) * w // size[1]).reshape(1, 1, 1, -1))
        return fn.gather(x, {2: rows, 3: columns})
    blocks = x.reshape((n, c, h, 1, w, 1)).broadcast_to((n, c, h, size[0] // h, w, size[1] // w))
    return blocks.reshape((n, c, *size))


def unpool(call: Call, x: Tensor, mask: Tensor, size: Shape) -> Tensor:
    """Zeros of `size`, with each value at the position in its plane that the mask gives."""
    if mask.shape != x.shape:
        raise ShapeError(f"the mask {mask.shape} needs the shape of the first bottom, {x.shape}")
    n, c, h, w = x.shape
    pooled, planes = (n, c, h * w), (n, c, math.prod(size))
    call.require(
        (mask >= 0) * (mask < planes[2]),
        mask,
        lambda position: (
            f"the mask holds {position:g}, which is outside a {size[0]}x{size[1]} top; set "
            "upsample_h and upsample_w to the size of the pooling's bottom"
        ),
    )
    # Overlapping windows can share a maximum. As in the fork, the last of them writes it.
    last = x.graph.full(x.shape, 1)
    later = fn.pad(mask + 1, (0, 0, 0, 1), (n, c, h + 1, w + 2))
    for down, across in ((0, 2), (1, 0), (1, 1), (1, 2)):
        last = last * fn.not_equal(later.box((0, 0, down, across), x.shape), mask + 1)
    targets = {2: mask.reshape(pooled)}
    writers = fn.scatter_add(last.reshape(pooled), targets, planes)
    call.require(
        writers <= 1,
        writers,
        lambda _: "distant windows share a maximum; pool with a kernel of at most twice the stride",
    )
    y = fn.scatter_add(fn.where(last, x, 0).reshape(pooled), targets, planes)
    y = fn.with_gradient(y, [x], lambda g: [fn.gather(g, targets).reshape(x.shape)])
    return y.reshape((n, c, *size))


@register("Reorg")
class Reorg(Layer):
    """YOLOv2's regrouping: (N, C, H, W) to (N, C * s * s, H / s, W / s), where s is `stride`.

    Darknet reads the bottom as if it were (C / s / s, H * s, W * s), so this is not the usual
    space-to-depth. `reverse` is depth-to-space, to (N, C / s / s, H * s, W * s).
    """

    def forward(self, call: Call) -> Tops:
        settings, (x,) = self.definition.reorg_param, call.bottoms
        check_images(x)
        (n, c, h, w), s = x.shape, settings.stride
        if not s:
            raise DefinitionError("stride must be given, and be 1 or more")
        if c % s**2 or (not settings.reverse and (h % s or w % s)):
            sides = "" if settings.reverse else f", and a height and width that {s} divides"
            raise ShapeError(f"the bottom {x.shape} needs a multiple of {s * s} channels{sides}")
        if settings.reverse:
            blocks = x.reshape((n, s, s, c // s**2, h, w)).permute((0, 3, 4, 1, 5, 2))
            return blocks.reshape((n, c // s**2, h * s, w * s))
        blocks = x.reshape((n, c // s**2, h, s, w, s)).permute((0, 3, 5, 1, 2, 4))
        return blocks.reshape((n, c * s**2, h // s, w // s))
