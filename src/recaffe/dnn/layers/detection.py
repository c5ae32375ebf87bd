"""OpenCV's forms of SSD's and Faster R-CNN's layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe.dnn.layers.base import OpenCvLayer
from recaffe.errors import DefinitionError, ShapeError
from recaffe.graph.ops import Shape
from recaffe.layers.base import Call, HostLayer, Tops, Weight
from recaffe.layers.detection.output import DetectionOutput
from recaffe.layers.resample import check_images
from recaffe.vision import box_coding
from recaffe.vision.boxes import INCLUSIVE, Floats, ranked, suppress

Array = NDArray[np.float32]


def _boxes_around(cells: Shape, offsets: Floats, step: Floats, sides: Floats) -> Floats:
    """For each cell of (height, width), each (width, height) of `sides`, at each offset in it."""
    places = np.stack(np.meshgrid(*map(np.arange, cells[::-1])), -1).reshape(-1, 1, 1, 2)
    centres, halves = (places + offsets) * step, sides[:, None] / 2
    return np.concatenate([centres - halves, centres + halves], -1).reshape(-1, 4)


class PriorBox(OpenCvLayer):
    """OpenCV's PriorBox.

    Unlike SSD's, it clips unless told not to, and keeps the fractions of its sizes. The sizes may
    be given as `width` and `height`.
    """

    bottom_count = (2, 2)
    reads = """min_size max_size aspect_ratio flip clip variance step step_h step_w offset offset_h
        offset_w width height"""

    def forward(self, call: Call) -> Tops:
        for bottom in call.bottoms:
            check_images(bottom)
        cells, image = call.bottoms[0].shape[2:], np.array(call.bottoms[1].shape[:1:-1])
        steps = [self.number(f"step_{axis}", self.number("step", 0)) for axis in "wh"]
        step = np.where(steps, steps, image / cells[::-1])
        offsets = self._pairs("offset_w", "offset_h") or [(self.number("offset", 0.5),) * 2]
        boxes = _boxes_around(cells, np.array(offsets), step, np.array(self._sides()))
        boxes = boxes / np.tile(image, 2)
        if self.number("clip", 1):
            boxes = boxes.clip(0, 1)
        variances = self.numbers("variance") or [0.1]
        if len(variances) not in (1, 4) or min(variances) <= 0:
            raise DefinitionError("give variance once or four times, and above 0")
        both = np.stack([boxes, np.broadcast_to(variances, boxes.shape)])
        return call.graph.constant(both.reshape(1, 2, -1))

    def _pairs(self, first: str, second: str) -> list[tuple[float, float]]:
        if len(self.numbers(first)) != len(self.numbers(second)):
            raise DefinitionError(f"give one {second} for each {first}")
        return list(zip(self.numbers(first), self.numbers(second), strict=True))

    def _sides(self) -> list[tuple[float, float]]:
        sides, least = self._pairs("width", "height"), self.numbers("min_size")
        most, ratios = "max_size" in self.params and self._pairs("min_size", "max_size"), [1.0]
        if bool(sides) == bool(least) or min([*least, *self.numbers("aspect_ratio"), 1]) <= 0:
            raise DefinitionError("give min_size, or else width and height, and all above 0")
        for ratio in self.numbers("aspect_ratio"):
            if all(abs(ratio - known) >= 1e-6 for known in ratios):
                ratios += [ratio, 1 / ratio] if self.number("flip", 1) else [ratio]
        for index, side in enumerate(least):
            sides += [(side, side), *([(math.sqrt(math.prod(most[index])),) * 2] if most else [])]
            sides += [(side * math.sqrt(ratio), side / math.sqrt(ratio)) for ratio in ratios[1:]]
        return sides


class PaddedDetectionOutput(OpenCvLayer, DetectionOutput):
    """`keep_top_k` rows an image, the best first, and zeros after the last detection.

    With `normalized_bbox: false` the boxes are in pixels, and a fourth bottom is what clips them.
    """

    reads = "normalized_bbox group_by_classes loc_pred_transposed"

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        settings = self.definition.detection_output_param
        if not settings.HasField("confidence_threshold"):
            settings.confidence_threshold = 0
        self._is_grouped = bool(self.number("group_by_classes", 0))
        self._is_transposed = bool(self.number("loc_pred_transposed", 0))
        self._in_pixels = not self.number("normalized_bbox", 1)
        super().setup(shapes)
        if self._in_pixels and settings.clip:
            if len(shapes) != 4:
                raise DefinitionError("to clip boxes in pixels, give the image as a fourth bottom")
            self.host_bottoms = (0, 1, 2, 3)
        return ()

    def _count_priors(self, shapes: Sequence[Shape]) -> int:
        # Variances that are in the offsets may be left out of the priors.
        priors = (
            (shapes[2][0], 2, *shapes[2][2:]) if self._lacks_variances(shapes[2]) else shapes[2]
        )
        return super()._count_priors(
            [*shapes[:2], priors, *(() if self._in_pixels else shapes[3:])]
        )

    def _lacks_variances(self, priors: Shape) -> bool:
        settings = self.definition.detection_output_param
        return bool(settings.variance_encoded_in_target) and priors[1:2] == (1,)

    def expected_results(self, shapes: Sequence[Shape]) -> Sequence[tuple[Shape, str]]:
        self._count_priors(shapes)
        return [((1, 1, self._rows(shapes[0][0]), box_coding.DETECTION_WIDTH), "float32")]

    def _rows(self, images: int) -> int:
        return int(max(self.definition.detection_output_param.keep_top_k * images, 1))

    def call_host(self, bottoms: Sequence[Array]) -> Sequence[NDArray[Any]]:
        self._count_priors([bottom.shape for bottom in bottoms])
        offsets, scores, priors, *others = bottoms
        if self._lacks_variances(priors.shape):
            priors = priors.repeat(2, 1)
        if self._is_transposed:
            offsets = offsets.reshape(-1, 4)[:, [1, 0, 3, 2]].reshape(offsets.shape)
        if self._in_pixels:
            found = self._in_image(offsets, scores, priors, others[0].shape[2:] if others else None)
        else:
            found = super().call_host([offsets, scores, priors, *others])[0][0, 0]
        found = found[found[:, 1] >= 0]
        if not self._is_grouped:
            found = found[np.lexsort((-found[:, 2], found[:, 0]))]
        rows = np.zeros((max(self._rows(len(offsets)), len(found)), found.shape[1]), np.float32)
        rows[: len(found)] = found
        return [rows[None, None]]

    def _in_image(self, offsets: Array, scores: Array, priors: Array, size: Shape | None) -> Array:
        settings, (boxes, variances) = (
            self.definition.detection_output_param,
            box_coding.split_priors(priors),
        )
        nms, images = settings.nms_param, []
        for image, (own, chances) in enumerate(zip(offsets, scores, strict=True)):
            chances = chances.reshape(len(boxes), -1)
            labels, rows = self.candidates(chances, nms.top_k if nms.HasField("top_k") else -1)
            moves = own.reshape(len(boxes), -1, 4)[rows, 0 if settings.share_location else labels]
            moves = moves if settings.variance_encoded_in_target else moves * variances[rows]
            found = _decoded(moves, boxes[rows], settings.code_type, size)
            limit = settings.keep_top_k if settings.keep_top_k >= 0 else None
            best = chances[rows, labels]
            kept = suppress(found + INCLUSIVE, best, nms.nms_threshold, groups=labels, limit=limit)
            images.append(box_coding.detection_rows(image, labels[kept], best[kept], found[kept]))
        return box_coding.detection_blob(images).reshape(-1, box_coding.DETECTION_WIDTH)


def _decoded(offsets: Floats, priors: Floats, code_type: int, size: Sequence[int] | None) -> Floats:
    """Boxes in pixels, clipped to any (height, width)."""
    is_centred = code_type == box_coding.CENTER_SIZE
    boxes = box_coding.decode(offsets, priors + INCLUSIVE * is_centred, code_type)
    return (
        boxes if size is None else boxes.clip(0, np.tile(np.array(size[::-1], np.float32) - 1, 2))
    )


class Proposal(OpenCvLayer, HostLayer):
    """OpenCV's Proposal, which always gives `post_nms_topn` regions.

    The last may be empty. None is dropped for being small.
    """

    bottom_count = (3, 3)
    top_count = (1, 2)
    host_bottoms = (0, 1, 2)

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        settings = self.definition.proposal_param
        if min([*settings.ratio, *settings.scale], default=0) <= 0:
            raise DefinitionError("give each ratio and scale, above 0")
        widths = np.floor(settings.base_size / np.sqrt(settings.ratio) + 0.5)
        bases = np.stack([widths, np.floor(widths * settings.ratio + 0.5)], 1)
        self._sides = (bases[:, None] * np.reshape(settings.scale, (-1, 1))).reshape(-1, 2)
        return ()

    def expected_results(self, shapes: Sequence[Shape]) -> Sequence[tuple[Shape, str]]:
        count, (scores, offsets, image) = len(self._sides), shapes
        wanted = (1, 2 * count, *scores[2:]), (1, 4 * count, *scores[2:])
        if len(scores) != 4 or (scores, offsets) != wanted or math.prod(image) < 2:
            raise ShapeError(
                f"{count} anchors need bottoms (1, {2 * count}, H, W), (1, {4 * count}, H, W) and "
                f"(1, 3), not {', '.join(map(str, shapes))}"
            )
        rows = self.definition.proposal_param.post_nms_topn
        return [((rows, width), "float32") for width in (5, 1)]

    def call_host(self, bottoms: Sequence[Array]) -> Sequence[NDArray[Any]]:
        results = self.expected_results([bottom.shape for bottom in bottoms])
        settings, (scores, offsets, image) = self.definition.proposal_param, bottoms
        step = np.full(2, settings.feat_stride)
        centre = np.full((1, 2), settings.base_size / 2) / step
        anchors = _boxes_around(scores.shape[2:], centre, step, self._sides) - INCLUSIVE
        chances = scores[0, len(self._sides) :].transpose(1, 2, 0).ravel()
        best = ranked(chances, settings.pre_nms_topn or None)
        best = best[chances[best] > 0]
        moves, size = (
            offsets[0].transpose(1, 2, 0).reshape(-1, 4)[best],
            [*map(int, image.flat[:2])],
        )
        boxes = _decoded(moves, anchors[best].astype(np.float32), box_coding.CENTER_SIZE, size)
        kept = suppress(boxes + INCLUSIVE, None, settings.nms_thresh, limit=settings.post_nms_topn)
        regions, likelihoods = (np.zeros(*result) for result in results)
        regions[: len(kept), 1:], likelihoods[: len(kept), 0] = boxes[kept], chances[best[kept]]
        return [regions, likelihoods]

    def forward(self, call: Call) -> Tops:
        return call.hosted[: len(self.definition.top)]
