"""Operators that move elements about, or tell their shapes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from onnx import TensorProto

from recaffe.formats.draft import arranging
from recaffe.formats.draft.arranging import as_value, permute, reshape, take
from recaffe.formats.draft.model import Array, Draft, NoExactForm, Value
from recaffe.formats.onnx.node import Node, Result, canonical, operator

_PAD_MODES = ("constant", "edge", "reflect", "wrap")


@operator("Identity")
def identity(draft: Draft, node: Node) -> Result:
    return [node.inputs[0]]


@operator("Shape")
def shape_of(draft: Draft, node: Node) -> Array:
    return np.array(
        node.x.shape[node.attribute("start", 0) : node.attribute("end", None)], np.int64
    )


@operator("Size")
def size_of(draft: Draft, node: Node) -> Array:
    return np.array(math.prod(node.x.shape), np.int64)


@operator("Cast")
def cast(draft: Draft, node: Node) -> Value:
    node.ignore("saturate", "round_mode")
    if (to := node.attribute("to")) not in (TensorProto.FLOAT, TensorProto.DOUBLE):
        raise NoExactForm(f"blobs hold float32, and it makes {TensorProto.DataType.Name(to)}")
    return node.x


@operator("CastLike")
def cast_like(draft: Draft, node: Node) -> Result:
    node.ignore("saturate", "round_mode")
    x, like = node.inputs
    if not isinstance(like, Value) and like.dtype not in (np.float32, np.float64):
        raise NoExactForm(f"blobs hold float32, and it makes {like.dtype}")
    return x if isinstance(x, Value) else np.asarray(x, np.float32)


@operator("Reshape")
def reshaped(draft: Draft, node: Node) -> Value:
    x, sizes = node.x, node.integers(1, "shape")
    if not node.attribute("allowzero", 0):
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    free = sizes.index(-1) if -1 in sizes else None
    if free is not None:
        sizes[free] = math.prod(x.shape) // -math.prod(sizes)
    return _shuffle(draft, x, tuple(sizes)) or reshape(draft, x, sizes, free)


def _shuffle(draft: Draft, y: Value, shape: tuple[int, ...]) -> Value | None:
    """One layer for the Reshape, Transpose and Reshape that shuffle channels or pixels."""
    moved = draft.made_by(y, "Permute")
    divided = moved and draft.made_by(moved.bottoms[0], "Reshape")
    if not moved or not divided or len(shape) != 4:
        return None
    x, parts = divided.bottoms[0], moved.bottoms[0].shape
    order, (n, c, h, w), r = tuple(moved.definition.permute_param.order), shape, parts[-3:][0]
    if x.shape == shape and order == (0, 2, 1, 3, 4) and (parts[0], *parts[3:]) == (n, h, w):
        return draft.add("ShuffleChannel", [x], group=parts[1])
    if order == (0, 1, 4, 2, 5, 3) and parts == (n, c, r, r, h / r, w / r):
        images = reshape(draft, x, (n, c * r * r, *parts[4:]))
        return draft.add("PixelShuffle", [images], shape, upscale_factor=r)
    return None


@operator("Flatten")
def flatten(draft: Draft, node: Node) -> Value:
    shape, axis = node.x.shape, node.attribute("axis", 1)
    return reshape(draft, node.x, (math.prod(shape[:axis]), math.prod(shape[axis:])))


@operator("Squeeze")
def squeeze(draft: Draft, node: Node) -> Value:
    axes = node.constant(1, "axes", None)
    like = np.broadcast_to(0, node.x.shape).squeeze(None if axes is None else tuple(axes.flat))
    return reshape(draft, node.x, like.shape)


@operator("Unsqueeze")
def unsqueeze(draft: Draft, node: Node) -> Value:
    like = np.expand_dims(np.broadcast_to(0, node.x.shape), node.integers(1, "axes"))
    return reshape(draft, node.x, like.shape)


@operator("Transpose")
def transpose(draft: Draft, node: Node) -> Value:
    return permute(draft, node.x, node.attribute("perm", range(node.x.ndim)[::-1]))


@operator("Concat")
def concat(draft: Draft, node: Node) -> Value:
    parts = [as_value(draft, part) for part in node.inputs if math.prod(part.shape)]
    return arranging.concatenate(draft, parts, canonical(node.attribute("axis"), parts[0].ndim))


@operator("Split")
def split(draft: Draft, node: Node) -> list[Value]:
    axis, count = node.axis(0), node.attribute("num_outputs", node.output_count)
    length = node.x.shape[axis]
    sizes = node.integers(1, "split", ()) or _parts(length, -(-length // count))
    return arranging.split(draft, node.x, axis, sizes)


@operator("SplitToSequence")
def split_to_sequence(draft: Draft, node: Node) -> list[list[Value]]:
    axis, given = node.axis(0), node.constant(1, "split", None)
    keeps_axis = node.attribute("keepdims", 1) or given is not None
    given = np.array(1) if given is None else given
    sizes = given.tolist() if given.ndim else _parts(node.x.shape[axis], given.item())
    parts = arranging.split(draft, node.x, axis, sizes)
    rest = node.x.shape[:axis] + node.x.shape[axis + 1 :]
    return [parts if keeps_axis else [reshape(draft, part, rest) for part in parts]]


def _parts(length: int, most: int) -> list[int]:
    return [min(most, length - start) for start in range(0, length, most)]


@operator("SequenceAt")
def sequence_at(draft: Draft, node: Node) -> list[Any]:
    return [node.inputs[0][node.integers(1, "position")[0]]]


@operator("Slice")
def sliced(draft: Draft, node: Node) -> Value:
    x, starts, ends = node.x, node.integers(1, "starts"), node.integers(2, "ends")
    axes = node.integers(3, "axes", range(len(starts)))
    steps = node.integers(4, "steps", [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        length = x.shape[axis]
        # Unlike Python, ONNX starts a backward slice that begins too early at the first place.
        x = take(draft, x, canonical(axis, x.ndim), range(length)[max(start, -length) : end : step])
    return x


@operator("Gather")
def gather(draft: Draft, node: Node) -> Value:
    indices = node.constant(1, "indices")
    x, axis = node.x, node.axis(0)
    y = take(draft, x, axis, np.arange(x.shape[axis])[indices.reshape(-1)].tolist())
    return reshape(draft, y, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@operator("Tile")
def tile(draft: Draft, node: Node) -> Value:
    return arranging.tile(draft, node.x, node.integers(1, "repeats"))


@operator("Expand")
def expand(draft: Draft, node: Node) -> Value:
    shape = np.broadcast_shapes(node.x.shape, tuple(node.integers(1, "shape")))
    return arranging.broadcast(draft, node.x, shape)


@operator("Pad")
def pad(draft: Draft, node: Node) -> Value:
    x, pads = node.x, node.integers(1, "pads")
    margins = np.zeros((2, x.ndim), np.int64)
    margins[:, node.integers(3, "axes", range(x.ndim))] = np.reshape(pads, (2, -1))
    mode, value = node.require("mode", *_PAD_MODES), node.constant(2, "value", 0.0)
    before, after = margins.tolist()
    return arranging.pad(draft, x, before, after, mode.upper(), value.item() if value.size else 0)


@operator("DepthToSpace")
def depth_to_space(draft: Draft, node: Node) -> Value:
    (n, c, h, w), r = node.x.shape, node.attribute("blocksize")
    shape = n, c // r**2, h * r, w * r
    if node.require("mode", "DCR", "CRD") == "CRD":
        return draft.add("PixelShuffle", [node.x], shape, upscale_factor=r)
    return draft.add("Reorg", [node.x], shape, stride=r, reverse=True)


@operator("SpaceToDepth")
def space_to_depth(draft: Draft, node: Node) -> Value:
    (n, c, h, w), r = node.x.shape, node.attribute("blocksize")
    order = (
        (0, 3, 5, 1, 2, 4) if node.require("mode", "DCR", "CRD") == "DCR" else (0, 1, 3, 5, 2, 4)
    )
    blocks = permute(draft, reshape(draft, node.x, (n, c, h // r, r, w // r, r)), order)
    return reshape(draft, blocks, (n, c * r * r, h // r, w // r))
