"""Faster R-CNN's region proposals, under the three names that they go by."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe.errors import DefinitionError, ShapeError
from recaffe.formats.caffe.schema import Message, pb
from recaffe.graph.ops import Shape
from recaffe.layers.base import Call, HostLayer, Tops, Weight, register
from recaffe.vision import box_coding
from recaffe.vision.boxes import INCLUSIVE, Floats, Indices, ranked, suppress


@register("Proposal")
class Proposal(HostLayer):
    """One image's best regions (R, 5) and, as a second top, their scores (R, 1).

    The bottoms are scores (1, 2 * A, H, W), of which the second half are for objects, offsets
    (1, 4 * A, H, W) from A anchors a cell, and the image's height, width and scale.
    """

    bottom_count = (3, 3)
    top_count = (1, 2)
    host_bottoms = (0, 1, 2)
    differentiable_bottoms = 0

    def read_settings(self) -> Message:
        return self.definition.proposal_param

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        self._settings = settings = self.read_settings()
        ratios = np.array(settings.ratio or (0.5, 1, 2))[:, None]
        scales = np.array(settings.scale or (8, 16, 32))
        if not min(ratios.min(), scales.min(), settings.base_size, settings.feat_stride) > 0:
            raise DefinitionError("ratios, scales, base_size and feat_stride must be above 0")
        widths = np.round(settings.base_size / np.sqrt(ratios))
        sides = np.stack([widths * scales, np.round(widths * ratios) * scales], -1).reshape(-1, 2)
        anchors = (settings.base_size - 1 + np.hstack([1 - sides, sides - 1])) / 2
        self.anchors = anchors.astype(np.float32)
        return ()

    def expected_results(self, shapes: Sequence[Shape]) -> Sequence[tuple[Shape, str]]:
        (scores, offsets, info), count = shapes, len(self.anchors)
        size = scores[2:]
        if len(size) != 2 or (scores, offsets) != ((1, 2 * count, *size), (1, 4 * count, *size)):
            raise ShapeError(
                f"{count} anchors a cell need one image's scores (1, {2 * count}, H, W) and "
                f"offsets (1, {4 * count}, H, W), not {scores} and {offsets}; check the scales"
            )
        if math.prod(info) < 3:
            raise ShapeError(f"the third bottom must be a height, width and scale, not {info}")
        return [((1, 5), "float32"), ((1, 1), "float32")]

    def call_host(self, bottoms: Sequence[NDArray[np.float32]]) -> Sequence[NDArray[Any]]:
        self.expected_results([bottom.shape for bottom in bottoms])
        settings, (rows, columns) = self._settings, bottoms[0].shape[2:]
        scores = bottoms[0][0, len(self.anchors) :].transpose(1, 2, 0).ravel()
        offsets = bottoms[1][0].transpose(1, 2, 0).reshape(-1, 4)
        y, x = np.indices((rows, columns), np.float32) * settings.feat_stride
        anchors = np.stack([x, y, x, y], -1)[:, :, None] + self.anchors
        height, width, scale = self.image_info(bottoms[2].flat[:3])

        boxes = box_coding.decode(offsets, anchors.reshape(-1, 4), box_coding.FASTER_RCNN)
        boxes = np.maximum(np.minimum(boxes, np.array([width, height] * 2) - 1), 0)
        sides = np.minimum(*(boxes[:, 2:] - boxes[:, :2] + 1).T)
        # Reversed, because of equal scores the forks take the last first.
        usable = self.usable(np.flatnonzero(sides >= settings.min_size * scale), scores)[::-1]
        best = usable[ranked(scores[usable], settings.pre_nms_topn or None)]
        limit = settings.post_nms_topn or None
        kept = best[suppress(boxes[best] + INCLUSIVE, None, settings.nms_thresh, limit=limit)]
        return [np.hstack([np.zeros((len(kept), 1), np.float32), boxes[kept]]), scores[kept, None]]

    def image_info(self, info: Floats) -> Floats:
        return info

    def usable(self, large: Indices, scores: Floats) -> Indices:
        return large

    def forward(self, call: Call) -> Tops:
        return call.hosted[: len(self.definition.top)]


@register("SimplerNMS")
class SimplerNMS(Proposal):
    """clCaffe's Proposal, which drops the fractions of the image's size and scale."""

    def read_settings(self) -> Message:
        given = self.definition.simpler_nms_param
        return pb.ProposalParameter(
            feat_stride=given.feat_stride,
            min_size=given.min_bbox_size,
            scale=given.scale,
            pre_nms_topn=given.pre_nms_topn,
            post_nms_topn=given.post_nms_topn,
            nms_thresh=given.iou_threshold,
        )

    def image_info(self, info: Floats) -> Floats:
        return np.trunc(info)

    def usable(self, large: Indices, scores: Floats) -> Indices:
        return large[scores[large] > 0]


class PythonProposal(Proposal):
    """Stands in for py-faster-rcnn's `rpn.proposal_layer`, with its default configuration."""

    def read_settings(self) -> Message:
        import yaml

        text, names = self.definition.python_param.param_str, {"scales": "scale", "ratios": "ratio"}
        counts = {"pre_nms_topn": 12000, "post_nms_topn": 2000} if self.context.training else {}
        try:
            given = yaml.safe_load(text.replace("!!python/tuple", "")) or {}
            return pb.ProposalParameter(**counts | {names.get(k, k): v for k, v in given.items()})
        except (yaml.YAMLError, AttributeError, TypeError, ValueError):
            raise DefinitionError(
                f"the built-in proposal layer cannot read param_str {text!r}; it takes YAML with "
                "feat_stride, scales and ratios"
            ) from None
