"""Moving values about. The layers leave the batch size free wherever they can."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from recaffe.formats.draft.model import Array, Draft, NoExactForm, Value, layer_definition
from recaffe.formats.draft.windows import convolve, pool, window_of
from recaffe.graph.ops import Shape
from recaffe.graph.tensor import replaced, with_rank


def as_value(draft: Draft, x: Value | Array) -> Value:
    """x as a Value: a constant becomes the top of a layer that holds it."""
    if isinstance(x, Value):
        return x
    if x.dtype.kind != "f" and (x.astype(np.float32) != x).any():
        raise NoExactForm("float32 cannot hold its whole numbers")
    return draft.add("Parameter", [], x.shape, [x], True, shape={"dim": x.shape})


def reshape(draft: Draft, x: Value, shape: Sequence[int], free: int | None = None) -> Value:
    """Give x another shape.

    `free` is the axis that takes what is left if the input's size changes.
    """
    shape = tuple(map(int, shape))
    if math.prod(shape) != math.prod(x.shape):
        raise ValueError(f"{x.shape} cannot take the shape {shape}")
    if before := draft.made_by(x, "Reshape", "Flatten"):
        x = before.bottoms[0]
    if shape == x.shape:
        return x
    kept = sum(1 for _ in itertools.takewhile(bool, map(int.__eq__, shape, x.shape)))
    if kept and 1 < len(shape) < x.ndim and shape[:-1] == x.shape[: len(shape) - 1]:
        return draft.add("Flatten", [x], shape, axis=len(shape) - 1)
    sizes = [0] * kept + list(shape[kept:])
    if shape and not kept:
        sizes[0] = -1
    elif free is not None and free >= kept:
        sizes[free] = -1
    return draft.add("Reshape", [x], shape, shape={"dim": sizes})


def permute(draft: Draft, x: Value, order: Sequence[int]) -> Value:
    if sorted(order) != list(range(x.ndim)):
        raise ValueError(f"{list(order)} is not an order of the axes of {x.shape}")
    if before := draft.made_by(x, "Permute"):
        x, order = before.bottoms[0], [before.definition.permute_param.order[a] for a in order]
    if list(order) == sorted(order):
        return x
    return draft.add("Permute", [x], [x.shape[axis] for axis in order], order=order)


def split(draft: Draft, x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    if sum(sizes) != x.shape[axis]:
        raise ValueError(f"parts of {list(sizes)} do not make up axis {axis} of {x.shape}")
    if len(sizes) == 1:
        return [x]
    points = list(itertools.accumulate(sizes[:-1]))
    definition = layer_definition("Slice", {"axis": axis, "slice_point": points})
    return draft.append(definition, [x], [replaced(x.shape, axis, size) for size in sizes])


def concatenate(draft: Draft, parts: Sequence[Value], axis: int) -> Value:
    if len(parts) == 1:
        return parts[0]
    shape = replaced(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return draft.add("Concat", parts, shape, axis=axis)


def take(draft: Draft, x: Value, axis: int, indices: Sequence[int]) -> Value:
    """The places `indices` of one axis."""
    if not len(indices):
        raise NoExactForm("its result is empty")
    start, last, length = int(indices[0]), int(indices[-1]), x.shape[axis]
    steps = set(np.diff(indices).tolist()) or {1}
    if len(steps) == 1 and (step := steps.pop()) > 0 and (step == 1 or axis >= 2):
        stop = min(last + step, length)
        sizes = [size for size in (start, stop - start, length - stop) if size]
        x = split(draft, x, axis, sizes)[start > 0]
        if step == 1:
            return x
        ones = (1,) * (x.ndim - 2)
        return pool(draft, x, "AVE", window_of(ones, replaced(ones, axis - 2, step)))
    if (axis, x.ndim) == (1, 4):
        selection = np.equal.outer(indices, range(length))[..., None, None]
        return convolve(draft, x, [selection], window_of((1, 1)), frozen=True)
    order = [axis, *(other for other in range(x.ndim) if other != axis)]
    rows = permute(draft, x, order)
    chosen = as_value(draft, np.asarray(indices))
    rows = draft.add("BatchReindex", [rows, chosen], (len(indices), *rows.shape[1:]))
    return permute(draft, rows, np.argsort(order).tolist())


def tile(draft: Draft, x: Value, repeats: Sequence[int]) -> Value:
    for axis, count in enumerate(repeats):
        if count != 1:
            shape = replaced(x.shape, axis, x.shape[axis] * count)
            x = draft.add("Tile", [x], shape, axis=axis, tiles=count)
    return x


def broadcast(draft: Draft, x: Value, shape: Shape) -> Value:
    x = reshape(draft, x, with_rank(x.shape, len(shape)))
    return tile(draft, x, [size // own for size, own in zip(shape, x.shape, strict=True)])


def pad(
    draft: Draft,
    x: Value,
    before: Sequence[int],
    after: Sequence[int],
    mode: str = "CONSTANT",
    value: float = 0,
) -> Value:
    """Pad the last axes by these margins. A negative one crops."""
    before, after = ([0] * (x.ndim - len(side)) + list(side) for side in (before, after))
    for axis, (start, end) in enumerate(zip(before, after, strict=True)):
        x = take(draft, x, axis, range(max(-start, 0), x.shape[axis] + min(end, 0)))
    before, after = ([max(margin, 0) for margin in side] for side in (before, after))
    if not any(before + after):
        return x
    shape = [*map(sum, zip(x.shape, before, after, strict=True))]
    return draft.add("Pad", [x], shape, before=before, after=after, mode=mode, value=value)
