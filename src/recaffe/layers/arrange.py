"""Layers that move elements about without changing them."""

from __future__ import annotations

import itertools
import math

from recaffe.errors import DefinitionError, ShapeError
from recaffe.formats.caffe.schema import Message
from recaffe.graph import functions as fn
from recaffe.graph.ops import Shape
from recaffe.graph.tensor import replaced
from recaffe.layers.base import MANY, Call, Layer, Tops, canonical_axis, register


def _axis(settings: Message, old_name: str, shape: Shape) -> int:
    if not settings.HasField(old_name):
        return canonical_axis(settings.axis, shape)
    if settings.HasField("axis"):
        raise DefinitionError(f"{old_name} is the old name of axis; give only one of them")
    return canonical_axis(getattr(settings, old_name), shape, old_name)


@register("Split")
class Split(Layer):
    """Each top is the bottom, with a gradient of its own."""

    top_count = (1, MANY)
    shares_data = True

    def forward(self, call: Call) -> Tops:
        return call.bottoms * len(self.definition.top)


@register("Silence")
class Silence(Layer):
    """Uses up its bottoms, so that they are not outputs of the net."""

    bottom_count = (1, MANY)
    top_count = (0, 0)

    def forward(self, call: Call) -> Tops:
        return []


@register("Concat")
class Concat(Layer):
    """The bottoms, joined along `axis`.

    Intel's `per_fla_fuse` first flattens each with its channels last, to (N, H * W * C, 1, 1).
    """

    bottom_count = (1, MANY)
    fork_fields = ("concat_param.per_fla_fuse",)

    def forward(self, call: Call) -> Tops:
        axis = _axis(self.definition.concat_param, "concat_dim", call.bottoms[0].shape)
        if axis != 1 or not self.definition.concat_param.per_fla_fuse:
            return fn.concatenate(call.bottoms, axis)
        flat = [
            x.permute((0, *range(2, x.ndim), 1)).reshape(
                (x.shape[0], math.prod(x.shape[1:])) + (1,) * (x.ndim - 2)
            )
            for x in call.bottoms
        ]
        return fn.concatenate(flat, axis)


@register("Slice")
class Slice(Layer):
    """The bottom, cut along `axis` at each `slice_point`, or else into equal parts."""

    top_count = (1, MANY)

    def forward(self, call: Call) -> Tops:
        settings, (x,) = self.definition.slice_param, call.bottoms
        axis, parts = _axis(settings, "slice_dim", x.shape), len(self.definition.top)
        size, points = x.shape[axis], list(settings.slice_point)
        if not points:
            if size % parts:
                raise ShapeError(
                    f"axis {axis} of the bottom {x.shape} does not divide into {parts} equal "
                    "parts; give slice_point"
                )
            points = [part * size // parts for part in range(1, parts)]
        elif len(points) != parts - 1:
            raise DefinitionError(f"{parts} top(s) need {parts - 1} slice_point, not {len(points)}")
        elif points[-1] > size or any(a >= b for a, b in itertools.pairwise([0, *points])):
            raise ShapeError(
                f"slice_point {points} must rise from above 0 to at most {size}, the size of axis "
                f"{axis} of the bottom {x.shape}"
            )
        return [x.slice(axis, *ends) for ends in itertools.pairwise([0, *points, size])]


@register("Flatten")
class Flatten(Layer):
    """The bottom, with the axes from `axis` to `end_axis` joined into one."""

    shares_data = True

    def forward(self, call: Call) -> Tops:
        settings, (x,) = self.definition.flatten_param, call.bottoms
        start = canonical_axis(settings.axis, x.shape)
        stop = canonical_axis(settings.end_axis, x.shape, "end_axis") + 1
        if stop < start:
            raise DefinitionError(f"end_axis {settings.end_axis} is before axis {settings.axis}")
        return x.reshape((*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:]))


@register("Reshape")
class Reshape(Layer):
    """The bottom, with `num_axes` axes from `axis` on replaced by `shape`.

    A size of 0 copies the bottom's, and one size of -1 takes what is left.
    """

    shares_data = True

    def forward(self, call: Call) -> Tops:
        settings, (x,) = self.definition.reshape_param, call.bottoms
        given = list(settings.shape.dim)
        if given.count(-1) > 1 or min(given, default=0) < -1:
            raise DefinitionError(f"shape {given} may have one -1, and no other negative size")
        start = settings.axis if settings.axis >= 0 else x.ndim + settings.axis + 1
        stop = x.ndim if settings.num_axes == -1 else start + settings.num_axes
        if not 0 <= start <= stop <= x.ndim:
            raise ShapeError(
                f"axis {settings.axis} and num_axes {settings.num_axes} reach outside the bottom "
                f"{x.shape}"
            )
        if 0 in given[x.ndim - start :]:
            raise ShapeError(f"a 0 in shape {given} copies an axis that the bottom {x.shape} lacks")
        sizes = [size or x.shape[axis] for axis, size in enumerate(given, start)]
        shape = [*x.shape[:start], *sizes, *x.shape[stop:]]
        if -1 in shape:
            # Where an empty batch is copied, the other axes still decide.
            total = math.prod(filter(None, x.shape)) if 0 in shape else x.size
            shape[shape.index(-1)] = total // -math.prod(filter(None, shape))
        if math.prod(shape) != x.size:
            raise ShapeError(
                f"the {x.size} values of the bottom {x.shape} cannot take shape {given}"
            )
        return x.reshape(shape)


@register("Tile")
class Tile(Layer):
    """`tiles` copies of the bottom, joined along `axis`."""

    def forward(self, call: Call) -> Tops:
        settings, (x,) = self.definition.tile_param, call.bottoms
        if settings.tiles < 1:
            raise DefinitionError("tiles must be given, and be 1 or more")
        axis = canonical_axis(settings.axis, x.shape)
        if x.shape[axis] == 1:
            return x.broadcast_to(replaced(x.shape, axis, settings.tiles))
        # By doubling. Broadcasting along a new axis would lose the bottom's layout.
        y = x
        for digit in f"{settings.tiles:b}"[1:]:
            y = fn.concatenate([y, y] + [x] * int(digit), axis)
        return y


@register("Crop")
class Crop(Layer):
    """The first bottom, cut to the second's sizes from `axis` on, beginning at `offset`."""

    bottom_count = (2, 2)
    differentiable_bottoms = 1
    fork_fields = ("dialect: HED",)

    def forward(self, call: Call) -> Tops:
        settings, (x, like) = self.definition.crop_param, call.bottoms
        if x.ndim != like.ndim:
            raise ShapeError(f"the bottoms {x.shape} and {like.shape} need equally many axes")
        axis, offsets = canonical_axis(settings.axis, x.shape), list(settings.offset) or [0]
        cropped = x.ndim - axis
        if len(offsets) not in (1, cropped):
            raise DefinitionError(
                f"offset is given {len(offsets)} times; give it once, or once for each of the "
                f"{cropped} cropped axes"
            )
        start = [0] * axis + offsets * (cropped // len(offsets))
        return x.box(start, x.shape[:axis] + like.shape[axis:])
