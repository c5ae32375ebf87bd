"""The losses that train detectors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe.errors import DataError, DefinitionError, ShapeError
from recaffe.graph import functions as fn
from recaffe.graph.ops import Shape
from recaffe.graph.tensor import Tensor
from recaffe.layers.base import Call, HostLayer, Tops, Weight, register
from recaffe.layers.detection.matching import IGNORED, Assigner, Targets
from recaffe.layers.labels import loss_divisor, normalization_mode
from recaffe.layers.loss import Loss, total
from recaffe.layers.neuron import softplus
from recaffe.layers.softmax import LARGEST_TERM
from recaffe.vision import box_coding
from recaffe.vision.boxes import Floats


def smooth_l1(gap: Tensor, sigma: float = 1) -> Tensor:
    """(sigma * gap)^2 / 2 within 1 / sigma^2 of zero, and straight lines beyond."""
    slope = fn.minimum(fn.maximum(gap * sigma**2, -1), 1)
    return fn.with_gradient(slope * (gap - slope * (0.5 / sigma**2)), [gap], lambda g: [g * slope])


def one_shape(bottoms: Sequence[Tensor]) -> list[Tensor]:
    """All in the shape of the first. They may differ only in how a sample is laid out."""
    first = bottoms[0]
    if any(x.size != first.size or x.shape[:1] != first.shape[:1] for x in bottoms):
        shapes = " and ".join(str(x.shape) for x in bottoms)
        raise ShapeError(f"the bottoms must have one shape, but are {shapes}")
    return [x.reshape(first.shape) for x in bottoms]


@register("SmoothL1Loss")
class SmoothL1Loss(Loss):
    """loss = sum(outer * smooth_l1(inner * (a - b))) / N. The weights are optional bottoms.

    With a `loss_param` that chooses one, the divisor is SmoothL1LossOHEM's, as in R-FCN.
    """

    bottom_count = (2, 4)
    differentiable_bottoms = 2

    def forward(self, call: Call) -> Tops:
        sigma, first = self.definition.smooth_l1_loss_param.sigma, call.bottoms[0]
        if not sigma > 0:
            raise DefinitionError(f"sigma must be above 0, not {sigma:g}")
        a, b, *weights = one_shape(call.bottoms)
        terms = smooth_l1((a - b) * weights[0] if weights else a - b, sigma)
        if len(weights) == 2:
            terms = terms * weights[1]
        settings = self.definition.loss_param
        places = call.graph.full(first.shape[:1] + first.shape[2:], 1)
        batch = math.prod(first.shape[:1])
        return total(terms) / loss_divisor(settings, settings.BATCH_SIZE, places, batch)


@register("MultiBoxLoss")
class MultiBoxLoss(HostLayer):
    """loss = (loc_weight * the offsets' loss + the scores' loss) / matches.

    The bottoms are offsets (N, 4 * P), scores (N, P * classes), P priors and AnnotatedData's
    labels. The host chooses each prior's target; the results' shapes do not depend on them.
    """

    bottom_count = (4, 4)
    host_bottoms = (0, 1, 2, 3)
    loss_weight = 1.0
    differentiable_bottoms = 2

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        settings = self.definition.multibox_loss_param
        mines = settings.mining_type != settings.NONE
        if settings.HasField("do_neg_mining") and settings.do_neg_mining != mines:
            raise DefinitionError("do_neg_mining contradicts mining_type; give only mining_type")
        if mines and not settings.share_location:
            raise DefinitionError("share_location: false needs mining_type: NONE")
        if not 0 <= settings.neg_pos_ratio < math.inf or settings.sample_size < 1:
            raise DefinitionError("neg_pos_ratio must be 0 or more, and sample_size 1 or more")
        largest = settings.background_label_id + settings.map_object_to_agnostic
        needs_score = settings.conf_loss_type == settings.SOFTMAX or settings.map_object_to_agnostic
        if needs_score and largest >= settings.num_classes > 0:
            raise DefinitionError(f"num_classes must be above {largest}; count the background")
        return ()

    def expected_results(self, shapes: Sequence[Shape]) -> Sequence[tuple[Shape, str]]:
        settings = self.definition.multibox_loss_param
        priors = box_coding.count_priors(shapes, settings)
        box_coding.check_rows(shapes[3], box_coding.LABEL_WIDTH, "the fourth bottom, the labels,")
        boxes = (shapes[0][0], priors, 1 if settings.share_location else settings.num_classes, 4)
        return [(shape, "float32") for shape in (boxes, boxes, boxes[:2], ())]

    def call_host(self, bottoms: Sequence[NDArray[np.float32]]) -> Sequence[NDArray[Any]]:
        settings = self.definition.multibox_loss_param
        (shape, _), *_ = self.expected_results([bottom.shape for bottom in bottoms])
        offsets = bottoms[0].reshape(shape)
        scores = bottoms[1].reshape(*shape[:2], settings.num_classes)
        labels = self._usable(bottoms[3].reshape(-1, box_coding.LABEL_WIDTH), shape[0])
        unmatched = (
            settings.background_label_id if settings.mining_type == settings.NONE else IGNORED
        )
        batch = [np.zeros(shape, "f4"), np.zeros(shape, "f4"), np.full(shape[:2], unmatched, "f4")]
        assigner, matches = Assigner(settings, bottoms[2]), 0
        for image in np.unique(labels[:, 0]).astype(int):
            own, targets = labels[labels[:, 0] == image], Targets(*(a[image] for a in batch))
            matches += assigner.assign(offsets[image], scores[image], own, targets)
        return [*batch, np.array(self._divisor(matches, *shape[:2]), np.float32)]

    def _usable(self, labels: Floats, images: int) -> Floats:
        settings = self.definition.multibox_loss_param
        labels = labels.compress(labels[:, 0] != -1, 0)
        classes = math.inf if settings.map_object_to_agnostic else settings.num_classes
        for image, label in labels[:, :2].tolist():
            if not 0 <= image < images:
                raise DataError(f"a label is for image {image:g}, but the batch has {images}")
            if not 0 <= label < classes or label == settings.background_label_id:
                raise DataError(
                    f"an object has class {label:g}, which is the background or is not below "
                    f"num_classes {settings.num_classes}; check both against the label map"
                )
        keeps_all = settings.use_difficult_gt and not settings.ignore_difficult_gt
        return labels if keeps_all else labels.compress(labels[:, 7] == 0, 0)

    def _divisor(self, matches: int, images: int, priors: int) -> int:
        settings = self.definition.loss_param
        mode = normalization_mode(settings, settings.VALID)
        others = {settings.FULL: images * priors, settings.BATCH_SIZE: images, settings.NONE: 1}
        return max(others.get(mode, matches), 1)

    def forward(self, call: Call) -> Tops:
        settings = self.definition.multibox_loss_param
        wanted, weights, classes, divisor = call.hosted
        gap = fn.where(weights, (call.bottoms[0].reshape(wanted.shape) - wanted) * weights, 0)
        terms = gap * gap * 0.5 if settings.loc_loss_type == settings.L2 else smooth_l1(gap)
        scores = call.bottoms[1].reshape((*classes.shape, settings.num_classes))
        parts: list[Tensor] = [
            total(terms) * settings.loc_weight,
            self._class_loss(scores, classes.reshape((*classes.shape, 1))),
        ]
        # In the fork, a part that gets no gradient is no part of the loss either.
        counted: list[bool] = list(self.definition.propagate_down) or [True, True]
        return (parts[0] * counted[0] + parts[1] * counted[1]) / divisor

    def _class_loss(self, scores: Tensor, classes: Tensor) -> Tensor:
        settings = self.definition.multibox_loss_param
        chosen, counted = fn.equal(fn.positions(scores, 2), classes), classes > IGNORED
        if settings.conf_loss_type == settings.LOGISTIC:
            probabilities, terms = fn.sigmoid(scores), softplus(fn.where(chosen, -scores, scores))
        else:
            shifted = scores - scores.max([2])
            powers = fn.exp(shifted)
            norm = powers.sum([2])
            probabilities = powers / norm
            terms = fn.minimum(fn.log(norm) - fn.where(chosen, shifted, 0).sum([2]), LARGEST_TERM)
        return fn.with_gradient(
            total(fn.where(counted, terms, 0)),
            [scores],
            lambda g: [fn.where(counted, (probabilities - chosen) * g, 0)],
        )
