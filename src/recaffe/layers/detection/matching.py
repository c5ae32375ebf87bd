"""What MultiBoxLoss trains each prior toward: matching it to an object, and mining the rest."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from recaffe.formats.caffe.schema import Message
from recaffe.layers.softmax import LARGEST_TERM
from recaffe.vision import box_coding
from recaffe.vision.boxes import Floats, Indices, areas, overlaps, ranked, suppress

UNMATCHED, EXCLUDED = -1, -2
# The class of a prior that takes no part in the loss.
IGNORED = -1
_LEAST_OVERLAP = 1e-6
_LEAST_MINED_AREA = 1e-5


def match(boxes: Floats, objects: Floats, settings: Message) -> tuple[Indices, Floats]:
    """Each box's object, or UNMATCHED or EXCLUDED, and its largest overlap with any.

    Objects first take their best boxes, one each and the best pair first. With PER_PREDICTION
    every other box then takes its best object, if they overlap enough.
    """
    matches = np.full(len(boxes), UNMATCHED)
    table = overlaps(objects, boxes)
    if settings.ignore_cross_boundary_bbox:
        outside = ((boxes < 0) | (boxes > 1)).any(1)
        matches[outside], table[:, outside] = EXCLUDED, 0
    largest = table.max(0, initial=0)
    if settings.match_type == settings.PER_PREDICTION and len(objects):
        close = np.flatnonzero((largest >= settings.overlap_threshold) & (largest > _LEAST_OVERLAP))
        matches[close] = table[:, close].argmax(0)

    favourites, numbers = table.argmax(1), np.arange(len(objects))
    for _ in numbers:
        offers = table[numbers, favourites]
        winner = np.lexsort((favourites, -offers))[0]
        if offers[winner] <= _LEAST_OVERLAP:
            break
        box = favourites[winner]
        matches[box], table[winner], table[:, box] = winner, 0, 0
        displaced = favourites == box
        favourites[displaced] = table[displaced].argmax(1)
    return matches, largest


class Targets(NamedTuple):
    """What one image teaches: `offsets` and `weights` (P, boxes a prior, 4), and `classes` (P)."""

    offsets: NDArray[np.float32]
    weights: NDArray[np.float32]
    classes: NDArray[np.float32]


class Assigner:
    def __init__(self, settings: Message, priors: Floats) -> None:
        self._settings = settings
        self._priors, self._variances = box_coding.split_priors(priors)

    def assign(self, offsets: Floats, scores: Floats, labels: Floats, targets: Targets) -> int:
        """Fill in the `targets` of an image that has objects, and return the matches' number."""
        settings, count = self._settings, 0
        classes, objects = labels[:, 1], labels[:, box_coding.LABEL_BOX]
        if settings.map_object_to_agnostic:
            taught = np.full_like(classes, settings.background_label_id + 1)
        else:
            taught = classes
        if settings.use_prior_for_matching:
            by_prior = match(self._priors, objects, settings)

        for slot in [0] if settings.share_location else np.unique(classes).astype(int):
            own = (classes == slot) | settings.share_location
            if settings.use_prior_for_matching:
                boxes, (matches, largest) = self._priors, by_prior
                matches = np.where((matches < 0) | own[matches.clip(0)], matches, UNMATCHED)
            else:
                boxes = self._decoded(offsets[:, slot])
                matches, largest = match(boxes, objects * own[:, None], settings)
            found = np.flatnonzero(matches >= 0)
            targets.classes[found] = taught[matches[found]]
            self._aim(targets, slot, found, objects[matches[found]], boxes[found])
            if settings.mining_type != settings.NONE:
                found = self._mine(offsets[:, 0], scores, matches, largest, targets)
            count += len(found)
        return count

    def _decoded(self, offsets: Floats) -> Floats:
        if not self._settings.encode_variance_in_target:
            offsets = offsets * self._variances
        return box_coding.decode(offsets, self._priors, self._settings.code_type)

    def _aim(
        self, targets: Targets, slot: int, found: Indices, objects: Floats, boxes: Floats
    ) -> None:
        settings, variances = self._settings, self._variances[found]
        wanted = box_coding.encode(objects, self._priors[found], settings.code_type)
        in_target = settings.encode_variance_in_target
        weights = 1 / variances if in_target else np.ones_like(variances)
        if settings.bp_inside:
            weights *= (boxes >= 0) & (boxes <= 1)
        targets.offsets[found, slot] = wanted if in_target else wanted / variances
        targets.weights[found, slot] = weights

    def _mine(
        self, offsets: Floats, scores: Floats, matches: Indices, largest: Floats, targets: Targets
    ) -> Indices:
        """Teach the background to the priors that do worst. Returns the matches that remain."""
        settings, found = self._settings, np.flatnonzero(matches >= 0)
        classes = np.where(matches >= 0, targets.classes, settings.background_label_id)
        losses = self._class_losses(scores, classes.astype(np.intp))
        if settings.mining_type == settings.MAX_NEGATIVE:
            eligible = np.flatnonzero((matches == UNMATCHED) & (largest < settings.neg_overlap))
            wanted = int(np.float32(len(found)) * np.float32(settings.neg_pos_ratio))
        else:
            eligible, wanted = np.arange(len(matches)), settings.sample_size
            gaps = np.abs(offsets[found] - targets.offsets[found, 0]) * targets.weights[found, 0]
            near = gaps if settings.loc_loss_type == settings.L2 else np.minimum(gaps, 1)
            losses[found] += (near * (gaps - near / 2)).sum(1)

        nms = settings.nms_param
        if settings.HasField("nms_param") and nms.nms_threshold > 0:
            boxes = self._priors if settings.use_prior_for_nms else self._decoded(offsets)
            worst = eligible[ranked(losses[eligible], nms.top_k if nms.top_k > 0 else None)]
            worst = worst[areas(boxes[worst]) >= _LEAST_MINED_AREA]
            chosen = worst[suppress(boxes[worst], None, nms.nms_threshold, limit=wanted)]
        else:
            chosen = eligible[ranked(losses[eligible], wanted)]

        targets.classes[chosen[matches[chosen] == UNMATCHED]] = settings.background_label_id
        if settings.mining_type == settings.MAX_NEGATIVE:
            return found
        easy = np.setdiff1d(found, chosen)
        targets.classes[easy], targets.weights[easy] = IGNORED, 0
        return np.intersect1d(found, chosen)

    def _class_losses(self, scores: Floats, classes: Indices) -> Floats:
        # Classes first, because NumPy reduces a short last axis slowly.
        table, last = np.ascontiguousarray(scores.T), scores.shape[1] - 1
        own = np.where(classes <= last, table[classes.clip(0, last), np.arange(len(classes))], 0)
        with np.errstate(all="ignore"):
            if self._settings.conf_loss_type == self._settings.LOGISTIC:
                return np.asarray(np.logaddexp(0, table).sum(0) - own)
            top = table.max(0)
            losses = np.log(np.exp(table - top).sum(0)) + (top - own)
            return np.asarray(np.minimum(losses, LARGEST_TERM))
