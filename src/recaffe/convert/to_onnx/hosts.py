"""The layers' calls on the host, which the op graph does not see, written again for ONNX."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from recaffe.convert.to_onnx import detectors
from recaffe.convert.to_onnx.builder import FLOAT, Builder, Value
from recaffe.convert.to_onnx.detectors import Shapes, Values
from recaffe.layers.base import Layer
from recaffe.layers.detection.output import DetectionOutput, FasterRcnnDetectionOutput
from recaffe.layers.detection.proposals import Proposal
from recaffe.layers.detection.regions import PSROIPooling, ROIPooling
from recaffe.layers.detection.yolo import YoloDetectionOutput, Yolov3DetectionOutput
from recaffe.layers.indexing import Filter
from recaffe.layers.reduction import SortingArgMax


class HostRule(NamedTuple):
    # From the layer, its bottoms and their shapes at some batch size, to the call's results.
    # None where one operator does the work of the whole layer.
    write: Callable[[Builder, Any, Values, Shapes], Values] | None
    # The axis of the results whose size the data decide, and what to call that size.
    rows_axis: int | None = None
    rows_name: str = ""


def _filter(g: Builder, layer: Filter, bottoms: Values, shapes: Shapes) -> Values:
    return [g.NonZero(bottoms[-1].reshape(-1)).reshape(-1).cast(FLOAT)]


def _top_indices(g: Builder, layer: SortingArgMax, bottoms: Values, shapes: Shapes) -> Values:
    settings, axis = layer.definition.argmax_param, layer.searched(shapes[0])[1]
    x = bottoms[0] if settings.HasField("axis") else bottoms[0].reshape(0, 1, -1)
    # Backwards, since TopK gives a tie to the lowest index and Caffe to the highest.
    backwards = g.Slice(x, [-1], [-(2**62)], [axis], [-1])
    indices = g.node("TopK", 2, backwards, [settings.top_k], axis=axis)[1]
    return [(x.size(axis) - 1 - indices).cast(FLOAT)]


def _bin_edges(g: Builder, layer: PSROIPooling, bottoms: Values, shapes: Shapes) -> Values:
    scale, regions = (
        layer.definition.psroi_pooling_param.spatial_scale,
        bottoms[1].reshape(1, -1, 5),
    )
    # Halves go away from zero, where ONNX's Round takes them to even.
    regions = g.Sign(regions) * g.Floor(g.Abs(regions) + 0.5)

    def edges(column: int, bins: int) -> Value:
        first = regions.slice(2, column, column + 1) * scale
        last = (regions.slice(2, column + 2, column + 3) + 1.0) * scale
        width, steps = g.Max(last - first, 0.1) / float(bins), np.arange(bins, dtype=np.float32)
        return g.Concat(g.Floor(width * steps + first), g.Ceil(width * (steps + 1) + first), axis=0)

    return [edges(2, layer.bins[0]), edges(1, layer.bins[1])]


_RULES: dict[type[Layer], HostRule] = {
    Filter: HostRule(_filter, 0, "kept"),
    SortingArgMax: HostRule(_top_indices),
    DetectionOutput: HostRule(detectors.ssd, 2, "detections"),
    FasterRcnnDetectionOutput: HostRule(detectors.faster_rcnn, 2, "detections"),
    YoloDetectionOutput: HostRule(detectors.yolo, 2, "detections"),
    Yolov3DetectionOutput: HostRule(detectors.yolo, 2, "detections"),
    Proposal: HostRule(detectors.proposal, 0, "regions"),
    PSROIPooling: HostRule(_bin_edges),
}


def host_rule(layer: Layer) -> HostRule | None:
    if isinstance(layer, ROIPooling) and len(layer.bins) == 2:
        return HostRule(None)
    return next((rule for kind, rule in _RULES.items() if isinstance(layer, kind)), None)
