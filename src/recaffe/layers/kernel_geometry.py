"""Sliding windows: reading their settings, and laying out what each one sees."""

from __future__ import annotations

import math

from recaffe.errors import DefinitionError
from recaffe.formats.caffe.schema import Message
from recaffe.graph.ops import Shape, Window
from recaffe.graph.patches import unfold
from recaffe.graph.tensor import Tensor

# Smaller kernels stay as they are written, and so the same for every input size.
_LARGEST_UNTRIMMED = 64


def per_axis(settings: Message, field: str, rank: int, default: int | None) -> Shape:
    """A setting given once, once for each spatial axis, or in its `_h` and `_w` form."""
    values = tuple(getattr(settings, field))
    names = [f"{field.removesuffix('_size')}_{axis}" for axis in "hw"]
    known = settings.DESCRIPTOR.fields_by_name
    given = [name for name in names if name in known and settings.HasField(name)]
    if given:
        if values:
            raise DefinitionError(f"give {field}, or {' and '.join(names)}, but not both")
        if rank != 2:
            raise DefinitionError(f"{given[0]} is for two spatial axes, not {rank}; use {field}")
        if len(given) == 1 and default != 0:
            (missing,) = set(names) - set(given)
            raise DefinitionError(f"{given[0]} is given, but {missing} is missing")
        values = tuple(getattr(settings, name) for name in names)
    if not values:
        if default is None and rank:
            raise DefinitionError(f"{field} is missing")
        values = (default,)
    if len(values) not in (1, rank):
        raise DefinitionError(
            f"{field} is given {len(values)} times; give it once, or once for each of the "
            f"{rank} spatial axes"
        )
    if default != 0 and 0 in values:
        raise DefinitionError(f"{field} must be 1 or more")
    return values * rank if len(values) == 1 else values


def trimmed(window: Window, spatial: Shape, size: Shape) -> Window:
    """An undilated window, less the taps that see padding from every position."""
    kernels, pads = [], []
    for n, count, kernel, stride, pad, _ in zip(spatial, size, *window, strict=True):
        if kernel > _LARGEST_UNTRIMMED:
            unused = max(pad - (count - 1) * stride, 0)
            kernel, pad = min(kernel, n + pad) - unused, pad - unused
        kernels.append(kernel)
        pads.append(pad)
    return window._replace(kernel=tuple(kernels), pad=tuple(pads))


def patches(x: Tensor, window: Window, size: Shape) -> Tensor:
    """(N, C, *in) to (N, C, taps, *size), with zeros outside x."""
    return unfold(x, window, size).reshape((*x.shape[:2], math.prod(window.kernel), *size))
