"""From the heads that an accelerator hands over to boxes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from recaffe.codegen.routines import routine
from recaffe.detection import yolo_kernel
from recaffe.detection.quantization import Quantization, checked_quantization
from recaffe.detection.results import Detections, check_fractions
from recaffe.errors import ShapeError, UsageError
from recaffe.formats.darknet.yolo_head import YoloHead
from recaffe.vision.preparation import letterboxed

# Those of yolov3.cfg.
COCO_ANCHORS = np.array(
    [10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326], np.float32
)
_COARSEST_STRIDE = 32
_FIRST_CAPACITY = 1024
_MOST_HEADS = 16


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]


def decode_yolo(
    heads: Sequence[NDArray[Any]],
    image_size: Sequence[int],
    quantization: Quantization | None = None,
    *,
    anchors: ArrayLike = COCO_ANCHORS,
    classes: int = 80,
    confidence: float = 0.25,
    nms: float = 0.45,
    letterbox: bool = True,
    input_size: Sequence[int] | None = None,
    scale_xy: Sequence[float] | None = None,
    channels_last: bool | None = None,
) -> Detections:
    """The boxes in one image of `image_size`, (height, width), from its YOLOv3 or v4 heads.

    The heads are uint8, int8 or float32, in any order, with or without a batch axis of 1.
    `quantization` has a (scale, zero point) for each, and `scale_xy` YOLOv4's factor. `anchors`
    are widths and heights as a .cfg lists them: the finest grid's first. `input_size` is 32 times
    the coarsest grid unless given. `channels_last` is needed only if the shapes leave a doubt.
    Boxes of one class that overlap by more than `nms` suppress each other.
    """
    decode, address, _ = _plan(
        tuple([(head.shape, head.strides, head.dtype) for head in heads]),
        tuple(image_size),
        None if quantization is None else tuple(map(tuple, quantization)),
        np.asarray(anchors, np.float32).tobytes(),
        classes,
        confidence,
        nms,
        letterbox,
        None if input_size is None else tuple(input_size),
        None if scale_xy is None else tuple(scale_xy),
        channels_last,
    )
    addresses, capacity = [head.ctypes.data for head in heads], _FIRST_CAPACITY
    while True:
        scratch = np.empty((1 + 2 * capacity, 6), np.int32)
        decode(address, scratch.ctypes.data, capacity, *addresses)
        count = scratch.item(0)
        if count >= 0:
            break
        capacity = -count
    records = scratch[1 : 1 + count].copy()
    numbers = records.view(np.float32)
    return Detections(numbers[:, :4], numbers[:, 4], records[:, 5])


def share_anchors(
    anchors: ArrayLike, grids: Sequence[Sequence[int]]
) -> list[tuple[tuple[float, float], ...]]:
    """Each grid's equal share of a list that runs from the finest grid's to the coarsest's."""
    sides = np.ravel(np.asarray(anchors, float))
    if not sides.size or sides.size % (2 * len(grids)) or not (sides > 0).all():
        raise UsageError(
            f"anchors must be positive widths and heights, equally many for each of {len(grids)} "
            f"heads; these {sides.size} numbers are not"
        )
    shares = sides.reshape(len(grids), -1, 2).tolist()
    order = sorted(range(len(grids)), key=lambda index: -math.prod(grids[index]))
    return [tuple(map(tuple, shares[order.index(index)])) for index in range(len(grids))]


def _rows_columns_channels(layout: _Layout, head: YoloHead, last: bool | None) -> _Layout:
    shape, strides = layout.shape[-3:], layout.strides[-3:]
    if len(shape) != 3 or layout.shape[:-3] not in ((), (1,)) or 0 in shape:
        raise ShapeError(f"a head has three axes, after any batch axis of 1, not {layout.shape}")
    if last is None:
        if shape[0] == shape[2] == head.channels:
            raise UsageError(f"either end of {shape} could be the channels; give channels_last")
        # Where neither fits, the message is about the likelier.
        last = shape[2] == head.channels or (shape[0] != head.channels and shape[0] == shape[1])
    if not last:
        shape, strides = (*shape[1:], shape[0]), (*strides[1:], strides[0])
    if shape[2] != head.channels:
        raise ShapeError(f"head {layout.shape}: {head.mismatch(shape[2])}")
    return _Layout(shape, strides, layout.dtype)


def _least_stored(confidence: float, scale: float, zero_point: float, is_float: bool) -> float:
    """The least stored value whose sigmoid may reach `confidence`.

    It errs low, since survivors are checked again.
    """
    chance = confidence * (1 - 1e-5)
    least = math.log(chance / (1 - chance)) / scale + zero_point if chance else -math.inf
    return least if is_float else math.ceil(min(max(least, -256), 256))


@functools.lru_cache(maxsize=32)
def _plan(
    given: Sequence[tuple[Any, ...]],
    image_size: Sequence[int],
    quantization: Quantization | None,
    anchor_bytes: bytes,
    classes: int,
    confidence: float,
    nms: float,
    letterbox: bool,
    input_size: Sequence[int] | None,
    scale_xy: Sequence[float] | None,
    channels_last: bool | None,
) -> tuple[Callable[..., None], int, NDArray[np.uint8]]:
    """The routine, and the address and owner of its settings."""
    layouts = [_Layout(*layout) for layout in given]
    pairs = checked_quantization([layout.dtype for layout in layouts], quantization)
    check_fractions(confidence=confidence, nms=nms)
    factors = (1,) * len(layouts) if scale_xy is None else scale_xy
    if len(layouts) > _MOST_HEADS or len(factors) != len(layouts) or classes < 1:
        raise UsageError(f"give at most {_MOST_HEADS} heads, a scale_xy for each, and some classes")
    anchors = np.frombuffer(anchor_bytes, np.float32)
    head = YoloHead(share_anchors(anchors, [()] * len(layouts))[0], classes)
    layouts = [_rows_columns_channels(layout, head, channels_last) for layout in layouts]
    grids = [layout.shape[:2] for layout in layouts]
    if input_size is None:
        input_size = [side * _COARSEST_STRIDE for side in min(grids)]
    for name, size in (("image_size", image_size), ("input_size", input_size)):
        if len(size) != 2 or min(size) < 1:
            raise UsageError(f"{name} must be a height and a width, not {size}")

    top, left, height, width = (
        letterboxed(image_size, input_size) if letterbox else (0, 0, *input_size)
    )
    image, net = np.array(image_size[::-1]), np.array(input_size[::-1])
    zoom = image / (width, height)
    settings = classes, confidence, nms, net * zoom, -zoom * (left, top), image
    planes = []
    for (shape, steps, dtype), (scale, zero_point), factor, own in zip(
        layouts, pairs, factors, share_anchors(anchors, grids), strict=True
    ):
        least = _least_stored(confidence, scale, zero_point, dtype == np.float32)
        for index, anchor in enumerate(own):
            where = index * (5 + classes) * steps[2], *shape[:2], *steps
            planes.append((*where, least, scale, zero_point, factor, anchor / net))
    tables = np.array([settings], yolo_kernel.SETTINGS), np.array(planes, yolo_kernel.PLANE)
    memory = np.concatenate([table.view(np.uint8) for table in tables])
    baked = len(head.anchors), layouts[0].dtype.name
    return routine(yolo_kernel.decode, 3 + len(layouts), *baked), memory.ctypes.data, memory
