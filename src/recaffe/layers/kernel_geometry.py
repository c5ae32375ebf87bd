"""Sliding windows: reading their settings, and laying out what each one sees."""

from __future__ import annotations

import math

import numpy as np

from recaffe.errors import DefinitionError
from recaffe.formats.caffe.schema import Message
from recaffe.graph import functions as fn
from recaffe.graph.ops import Shape, Window
from recaffe.graph.tensor import Tensor, replaced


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


def patches(x: Tensor, window: Window, size: Shape) -> Tensor:
    """(N, C, *in) to (N, C, taps, *size), with zeros outside x."""
    rank, taps = x.ndim + 1, math.prod(window.kernel)
    offsets = np.indices(window.kernel).reshape(len(size), *replaced((1,) * rank, 2, taps))
    indices, padded = {}, []
    for axis, (n, count, _, stride, pad, dilation) in enumerate(
        zip(x.shape[2:], size, *window, strict=True)
    ):
        starts = np.arange(count).reshape(replaced((1,) * rank, axis + 3, count)) * stride
        seen = starts + offsets[axis] * dilation
        indices[axis + 3] = x.graph.constant(seen)
        padded.append(max(n + pad, int(seen.max()) + 1))
    x = fn.pad(x, (0, 0, *window.pad), (*x.shape[:2], *padded))
    return fn.gather(x.reshape((*x.shape[:2], 1, *padded)), indices)
