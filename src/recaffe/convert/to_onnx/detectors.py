"""Decoding boxes and suppressing them, as the detection layers do on the host.

Every candidate keeps its place in a dense table, and a mask says which are left. So images need
no loop, and neither the order of NonMaxSuppression's results nor its ties matter.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from recaffe.convert.to_onnx.builder import BOOL, FLOAT, Builder, Operand, Value
from recaffe.errors import DefinitionError
from recaffe.formats.caffe.schema import Message, pb
from recaffe.formats.darknet.yolo_head import YoloHead
from recaffe.graph.ops import Shape
from recaffe.layers.detection.output import DetectionOutput, FasterRcnnDetectionOutput
from recaffe.layers.detection.proposals import Proposal, SimplerNMS
from recaffe.layers.detection.yolo import YoloDetectionOutput, Yolov3DetectionOutput
from recaffe.vision import box_coding
from recaffe.vision.boxes import INCLUSIVE

Values = Sequence[Value]
Shapes = Sequence[Shape]
_LOWEST = float(np.finfo(np.float32).min)
_NO_LIMIT = np.iinfo(np.int32).max


def ssd(g: Builder, layer: DetectionOutput, bottoms: Values, shapes: Shapes) -> Values:
    settings = layer.definition.detection_output_param
    count, nms = box_coding.count_priors(shapes, settings), settings.nms_param
    if nms.eta < 1 and nms.nms_threshold > 0.5:
        raise DefinitionError("ONNX's suppression has one threshold; remove eta from nms_param")
    priors, variances = (
        bottoms[2].reshape(-1, count, 1, 4).slice(0, row, row + 1) for row in (0, 1)
    )
    sets = 1 if settings.share_location else settings.num_classes
    offsets = bottoms[0].reshape(-1, count, sets, 4)
    boxes = priors
    for stage in (*(bottom.reshape(-1, count, 1, 4) for bottom in bottoms[4:]), offsets):
        scaled = stage if settings.variance_encoded_in_target else stage * variances
        boxes = _decode(g, scaled, boxes, settings.code_type)
    if settings.clip:
        boxes = g.Clip(boxes, 0.0, 1.0)

    each = min(nms.top_k, count) if nms.HasField("top_k") and nms.top_k >= 0 else count
    scores = bottoms[1].reshape(-1, count, settings.num_classes)
    if len(layer.host_bottoms) > 3:
        objectness = bottoms[3].reshape(-1, count, 2).slice(2, 1, 2)
        nothing = np.float32(np.arange(settings.num_classes) == 0)
        scores = g.Where(g.Less(objectness, settings.objectness_score), nothing, scores)
    table, kept = _by_class(g, settings, boxes, scores, [each], sets)
    if 0 <= settings.keep_top_k < len(_classes(settings)) * each:
        alive = g.Where(kept, table.slice(2, 1, 2).reshape(0, 0), _LOWEST)
        _, best = g.node("TopK", 2, alive, [settings.keep_top_k])
        chosen = g.ScatterElements(_filled(g, alive, 0.0), best, _filled(g, best, 1.0), axis=1)
        kept = g.And(kept, chosen.cast(BOOL))
    return [_detection_blob(g, table, kept)]


def faster_rcnn(g: Builder, layer: FasterRcnnDetectionOutput, bottoms: Values, _: Shapes) -> Values:
    settings = layer.definition.faster_rcnn_detection_output_param
    classes, info = settings.num_classes, bottoms[3].reshape(-1)
    regions = bottoms[2].reshape(1, -1, 1, 5).slice(3, 1, 5)
    boxes = _decode(g, bottoms[0].reshape(1, -1, classes, 4), regions, box_coding.FASTER_RCNN)
    scores = bottoms[1].reshape(1, -1, classes)
    table, kept = _by_class(g, settings, _inside(g, boxes, info), scores, scores.size(1), classes)
    scale = info.slice(0, 2, 3)
    scale = g.Where(g.Less(g.Abs(scale), 1e-5), 1.0, scale)
    table = g.Concat(table.slice(2, 0, 2), table.slice(2, 2, 6) / scale, axis=2)
    return [_detection_blob(g, table, kept)]


def proposal(g: Builder, layer: Proposal, bottoms: Values, shapes: Shapes) -> Values:
    settings, count = layer.read_settings(), len(layer.anchors)
    y, x = np.indices(shapes[0][2:]) * settings.feat_stride
    anchors = (np.stack([x, y, x, y], -1)[:, :, None] + layer.anchors).reshape(1, -1, 4)
    scores = g.Transpose(bottoms[0].slice(1, count, 2 * count), perm=[0, 2, 3, 1]).reshape(1, -1)
    offsets = g.Transpose(bottoms[1], perm=[0, 2, 3, 1]).reshape(1, -1, 4)
    info = bottoms[2].reshape(-1)
    if isinstance(layer, SimplerNMS):
        info = g.Floor(info)
    boxes = _inside(g, _decode(g, offsets, g.value(anchors), box_coding.FASTER_RCNN), info)
    starts, ends = _halves(boxes)
    sides = g.ReduceMin(ends - starts + 1.0, axes=[2], keepdims=0)
    usable = g.GreaterOrEqual(sides, info.slice(0, 2, 3) * float(settings.min_size))
    if isinstance(layer, SimplerNMS):
        usable = g.And(usable, g.Greater(scores, 0.0))

    # Reversed, because of equal scores the forks take the last first.
    total = anchors.shape[1]
    backward = g.Slice(g.Where(usable, scores, _LOWEST), [-1], [-total - 1], [1], [-1])
    scores, places = g.node("TopK", 2, backward, [min(settings.pre_nms_topn or total, total)])
    boxes = g.Gather(boxes, g.Sub(total - 1, places.reshape(-1)), axis=1)
    limit = settings.post_nms_topn or _NO_LIMIT
    kept = _survivors(g, boxes + INCLUSIVE, g.Greater(scores, _LOWEST), settings.nms_thresh, limit)
    rows = g.NonZero(kept.reshape(-1)).reshape(-1)
    regions = g.Pad(boxes.reshape(-1, 4), [0, 1, 0, 0])
    return [g.Gather(regions, rows), g.Gather(scores.reshape(-1, 1), rows)]


def yolo(
    g: Builder, layer: YoloDetectionOutput | Yolov3DetectionOutput, bottoms: Values, shapes: Shapes
) -> Values:
    settings, is_v3 = layer.settings, isinstance(layer, Yolov3DetectionOutput)
    if is_v3 and settings.nms_threshold >= 1:
        raise DefinitionError("set nms_threshold below 1; only each box's best class is exported")
    tables, total = [], 0
    for index, head in enumerate(layer.heads):
        stride = settings.anchors_scale[index] if is_v3 else 1
        is_gaussian = is_v3 and settings.gaussian_box
        tables.append(_yolo_head(g, bottoms[index], shapes[index], head, stride, is_gaussian))
        total += math.prod(shapes[index][2:]) * len(head.anchors)
    table = g.Concat(*tables, axis=1)
    scores, order = g.node("TopK", 2, table.slice(2, 1, 2).reshape(0, 0), [total])
    table = g.GatherElements(table, g.Expand(order.reshape(0, 0, 1), [1, 1, 6]), axis=1)
    centres, sides = _halves(table.slice(2, 2, 6))
    corners = g.Concat(centres - sides * 0.5, centres + sides * 0.5, axis=2)
    passed = (g.Greater if is_v3 else g.GreaterOrEqual)(scores, settings.confidence_threshold)
    threshold = float(np.nextafter(np.float32(settings.nms_threshold), np.float32(0)))
    kept = _survivors(g, corners, passed, threshold)
    if layer.gives_corners:
        table = g.Concat(table.slice(2, 0, 2) + np.array([1.0, 0.0]), corners, axis=2)
    return [_detection_blob(g, table, kept, layer.marks_nothing)]


def _yolo_head(
    g: Builder, x: Value, shape: Shape, head: YoloHead, stride: int, is_gaussian: bool
) -> Value:
    """(N, boxes, 6): class, score, centre and size. A box's best class suppresses its others."""
    height, width = shape[2:]
    numbers = 8 if is_gaussian else 4
    depth = numbers + 1 + head.classes
    cells = g.Transpose(x, perm=[0, 2, 3, 1]).reshape(0, height * width, len(head.anchors), depth)
    objectness = g.Sigmoid(cells.slice(3, numbers, numbers + 1))
    classes = (g.Softmax if head.softmax else g.Sigmoid)(cells.slice(3, numbers + 1, depth))
    if is_gaussian:
        doubt = g.ReduceMean(g.Sigmoid(g.Gather(cells, [1, 3, 5, 7], axis=3)), axes=[3])
        objectness = objectness * g.Sub(1.0, doubt)
    offsets, growth = _halves(g.Gather(cells, list(range(0, numbers, numbers // 4)), axis=3))
    grid = np.array([width, height], np.float32)
    places = np.indices((height, width)).astype(np.float32)[::-1].reshape(2, -1).T[:, None]
    parts = (
        g.ArgMax(classes, axis=3).cast(FLOAT),
        g.ReduceMax(classes, axes=[3]) * objectness,
        (g.Sigmoid(offsets) + places) / grid,
        g.Exp(growth) * (np.array(head.anchors) / (grid * stride)),
    )
    return g.Concat(*parts, axis=3).reshape(0, height * width * len(head.anchors), 6)


def _classes(settings: Message) -> list[int]:
    return [n for n in range(settings.num_classes) if n != settings.background_label_id]


def _by_class(
    g: Builder, settings: Message, boxes: Value, scores: Value, each: Operand, sets: int
) -> tuple[Value, Value]:
    """Each class's best `each` boxes as rows, and which of them survive suppression.

    `boxes` is (N, P, sets, 4), and `scores` is (N, P, classes). The rows are (N, classes * each,
    6): class, score and box, with each class's best first.
    """
    classes = _classes(settings)
    by_class = g.Gather(g.Transpose(scores, perm=[0, 2, 1]), classes, axis=1)
    best, places = g.node("TopK", 2, by_class, each)
    if sets > 1:
        places = places * sets + np.reshape(classes, (-1, 1))
    wanted = g.Expand(places.reshape(0, -1, 1), [1, 1, 4])
    boxes = g.GatherElements(boxes.reshape(0, -1, 4), wanted, axis=1)
    least = settings.confidence_threshold if settings.HasField("confidence_threshold") else _LOWEST
    passed = g.Flatten(g.Greater(best, least), axis=2)
    grouped = g.Reshape(boxes, g.Concat(g.Shape(passed), [4], axis=0))
    kept = _survivors(g, grouped, passed, settings.nms_param.nms_threshold)
    labels = g.Expand(np.array(classes, np.float32)[:, None], g.Shape(best))
    table = g.Concat(labels.reshape(0, -1, 1), best.reshape(0, -1, 1), boxes, axis=2)
    return table, g.Reshape(kept, g.Shape(table).slice(0, 0, 2))


def _survivors(
    g: Builder, boxes: Value, passed: Value, threshold: float, limit: int = _NO_LIMIT
) -> Value:
    """A mask (groups, K) of the `passed` boxes that survive suppression.

    `boxes` is (groups, K, 4), best first.
    """
    count = passed.size(1).reshape()
    ranks = g.Where(passed, g.Range(count, 0, -1).cast(FLOAT), 0.0).reshape(0, 1, -1)
    # ONNX would turn an inside-out box around, where Caffe's overlaps nothing.
    starts, ends = _halves(boxes)
    boxes = g.Concat(starts, g.Max(starts, ends), axis=2)
    found = g.NonMaxSuppression(boxes, ranks, [limit], [min(threshold, 1.0)], [0.5])
    places = g.Gather(found, 0, axis=1) * count + g.Gather(found, 2, axis=1)
    marks = g.ScatterElements(_filled(g, passed, 0.0).reshape(-1), places, _filled(g, places, 1.0))
    return g.Reshape(marks, g.Shape(passed)).cast(BOOL)


def _detection_blob(g: Builder, table: Value, kept: Value, marks_nothing: bool = True) -> Value:
    """The kept rows of (N, K, 6), each after its image's number, as (1, 1, rows, 7)."""
    images = g.Range(0, kept.size(0).reshape(), 1).cast(FLOAT).reshape(-1, 1)
    numbers = g.Expand(images, g.Shape(kept)).reshape(0, 0, 1)
    rows = g.Concat(numbers, table, axis=2).reshape(-1, 7)
    mask = kept.reshape(-1).cast(FLOAT)
    if marks_nothing:
        rows = g.Concat(rows, g.Pad(images, [0, 0, 0, 6], -1.0), axis=0)
        mask = g.Concat(mask, g.Expand(g.Sub(1.0, g.ReduceMax(mask)), kept.size(0)), axis=0)
    return g.Unsqueeze(g.Gather(rows, g.NonZero(mask).reshape(-1)), [0, 1])


def _decode(g: Builder, offsets: Value, priors: Value, code_type: int) -> Value:
    if code_type == pb.PriorBoxParameter.CORNER:
        return priors + offsets
    starts, ends = _halves(priors)
    sizes = (ends + 1.0 if code_type == box_coding.FASTER_RCNN else ends) - starts
    if code_type == pb.PriorBoxParameter.CORNER_SIZE:
        return priors + offsets * g.Concat(sizes, sizes, axis=-1)
    shifts, growth = _halves(offsets)
    centres, halves = starts + (shifts + 0.5) * sizes, g.Exp(growth) * sizes * 0.5
    return g.Concat(centres - halves, centres + halves, axis=-1)


def _inside(g: Builder, boxes: Value, info: Value) -> Value:
    """The boxes, clipped to an image whose height and width begin `info`."""
    return g.Relu(g.Min(boxes, g.Gather(info, [1, 0, 1, 0]) - 1.0))


def _halves(boxes: Value) -> tuple[Value, Value]:
    return boxes.slice(-1, 0, 2), boxes.slice(-1, 2, 4)


def _filled(g: Builder, like: Value, number: float) -> Value:
    return g.Expand(number, g.Shape(like))
