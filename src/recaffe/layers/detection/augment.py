"""What AnnotatedData does to one image and its labels, which are rows as in its second top."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from recaffe.data.datum import describe_shape
from recaffe.errors import DataError, DefinitionError
from recaffe.formats.caffe.schema import Message
from recaffe.layers.data.resizing import random_mode
from recaffe.layers.data.transform import size_setting
from recaffe.layers.detection import frames
from recaffe.layers.detection.frames import Size
from recaffe.vision.box_coding import LABEL_BOX
from recaffe.vision.boxes import Floats, areas, intersections, overlaps
from recaffe.vision.decode import MAX_PIXELS, Pixels
from recaffe.vision.distortion import check_distortion, distort
from recaffe.vision.interpolation import interpolate

# FaceBoxes drops a face unless both its sides are longer than this, in pixels.
_LEAST_FACE = 15


def sample_crops(
    batch_sampler: Message,
    objects: Floats,
    random: np.random.Generator,
    square: Floats | None = None,
) -> Floats:
    """Those of `max_trials` random boxes that meet the constraint with some object.

    Given the sides of the image's largest `square`, in fractions of it, the boxes are square.
    """
    sampler, trials = batch_sampler.sampler, batch_sampler.max_trials
    scales = random.uniform(sampler.min_scale, sampler.max_scale, (trials, 1))
    ratios = random.uniform(sampler.min_aspect_ratio, sampler.max_aspect_ratio, (trials, 1))
    sides = scales * ratios.clip(scales**2, scales**-2) ** [0.5, -0.5]
    if square is not None:
        sides = scales * square
    corners = random.random((trials, 2)) * (1 - sides)
    crops = np.hstack([corners, corners + sides])
    if bounds := batch_sampler.sample_constraint.ListFields():
        met = np.ones((trials, len(objects)), bool)
        for field, bound in bounds:
            end, measure = field.name.split("_", 1)
            values = _measure(measure, crops, objects)
            met &= values >= bound if end == "min" else values <= bound
        crops = crops[met.any(1)]
    return crops[: batch_sampler.max_sample] if batch_sampler.HasField("max_sample") else crops


def _jittered(jitter: float, keeps_shape: bool, random: np.random.Generator) -> Floats:
    """MobileNet-YOLO's crop, which is short of each side by up to none, half or all of `jitter`."""
    most = jitter * random.choice([0, 0.5, 1], p=[0.2, 0.2, 0.6])
    sides = 1 - most * random.random(1 if keeps_shape else 2)
    corner = random.random(2) * (1 - sides)
    return np.hstack([corner, corner + sides])[None]


def _measure(name: str, crops: Floats, objects: Floats) -> Floats:
    if name == "jaccard_overlap":
        return overlaps(crops, objects)
    whole = areas(crops)[:, None] if name == "sample_coverage" else areas(objects)
    return intersections(crops, objects) / np.maximum(whole, 1e-30)


class Augmenter:
    """Distorts, expands, takes a sampled crop, resizes, crops to size and mirrors, in that order.

    `mean` is (C, 1, 1), (1, 1, 1) or an image. It fills what expanding adds, and an image is
    subtracted here, before the last crop, making the result float32.
    """

    def __init__(
        self, definition: Message, resize: Message | None, mean: Floats | None, training: bool
    ) -> None:
        settings, own = definition.transform_param, definition.annotated_data_param
        self._settings, self._training, samplers = settings, training, own.batch_sampler
        self._is_faceboxes = definition.dialect == definition.FACEBOXES
        jitters = not samplers and (own.yolo_data_type or own.HasField("yolo_data_jitter"))
        self._jitter = own.yolo_data_jitter if jitters else 0
        if not 0 <= self._jitter < 1:
            raise DefinitionError("yolo_data_jitter must be 0 or more, and below 1")
        self._samplers = [sampler for sampler in samplers if sampler.use_original_image]
        self._mean_image = mean if settings.HasField("mean_file") else None
        self._fill = 0 if mean is None else mean.mean((1, 2), keepdims=True).round().clip(0, 255)
        self.resize = resize
        self._crop = size_setting(settings, "crop_h", "crop_w")
        if settings.crop_size:
            self._crop = settings.crop_size, settings.crop_size
        if settings.resize_height or settings.resize_width:
            raise DefinitionError("give the size in resize_param, and nowhere else")
        if self.resize is not None:
            frames.check_resize(self.resize)
        if not 1 <= settings.expand_param.max_expand_ratio <= 100:
            raise DefinitionError("max_expand_ratio must be from 1 to 100")
        check_distortion(settings.distort_param)
        for sampler in (entry.sampler for entry in samplers):
            if not 0 < sampler.min_scale <= sampler.max_scale <= 1:
                raise DefinitionError("a sampler needs 0 < min_scale <= max_scale <= 1")
            if not 0 < sampler.min_aspect_ratio <= sampler.max_aspect_ratio < np.inf:
                raise DefinitionError("a sampler needs 0 < min_aspect_ratio <= max_aspect_ratio")

    def __call__(
        self, image: Pixels, labels: Floats, random: np.random.Generator
    ) -> tuple[NDArray[Any], Floats]:
        image, labels = self._sampled(image, labels, random)
        if self.resize is not None:
            place = frames.picture_box(self.resize, image.shape[1:])
            sides = np.tile(place[2:] - place[:2], 2)
            labels[:, LABEL_BOX] = labels[:, LABEL_BOX].clip(0, 1) * sides + np.tile(place[:2], 2)
            image = self._resized(image, self.resize, random)
        if self._mean_image is not None and self._mean_image.shape != image.shape:
            raise DataError(
                f"it becomes {describe_shape(image.shape)}, but the mean in mean_file is "
                f"{describe_shape(self._mean_image.shape)}; use mean_value"
            )
        centred = image if self._mean_image is None else image - self._mean_image
        return self._cropped(centred, labels, random)

    def _cropped(
        self, image: NDArray[Any], labels: Floats, random: np.random.Generator
    ) -> tuple[NDArray[Any], Floats]:
        size, crop = image.shape[1:], self._crop or image.shape[1:]
        slack = np.subtract(size, crop)
        if slack.min() < 0:
            raise DataError(
                f"the crop of {describe_shape(crop)} does not fit in {describe_shape(size)}; use "
                "a smaller crop, or a larger resize_param"
            )
        top, left = random.integers(slack + 1) if self._training else slack // 2
        frame = np.array([left, top, left + crop[1], top + crop[0]]) / (size[::-1] * 2)
        labels = self._seen_in(frame, labels, size[::-1])
        image = image[:, top : top + crop[0], left : left + crop[1]]
        if self._settings.mirror and random.random() < 0.5:
            image, labels[:, [3, 5]] = image[..., ::-1], 1 - labels[:, [5, 3]]
        if self.resize is not None and (unit := frames.own_unit(self.resize)):
            labels[:, LABEL_BOX] *= np.tile(np.divide(crop, unit)[::-1], 2)
        return image, labels

    def _sampled(
        self, image: Pixels, labels: Floats, random: np.random.Generator
    ) -> tuple[Pixels, Floats]:
        """A sampled crop of the expanded image, and its labels. Only that part is ever made."""
        expansion, size = self._settings.expand_param, np.array(image.shape[:0:-1])
        start, sides = np.zeros(2, int), size
        if expansion.max_expand_ratio >= 1.01 and random.random() < expansion.prob:
            sides = (size * random.uniform(1, expansion.max_expand_ratio)).astype(int)
            start = -(random.random(2) * (sides - size)).astype(int)
            labels = self._seen_in(np.r_[start, start + sides] / np.tile(size, 2), labels, size)
        square = sides.min() / sides if self._is_faceboxes else None
        crops = [
            sample_crops(each, labels[:, LABEL_BOX], random, square) for each in self._samplers
        ]
        if self._jitter:
            resize = self.resize
            pads = resize is not None and resize.resize_mode == resize.FIT_LARGE_SIZE_AND_PAD
            crops = [_jittered(self._jitter, pads, random)]
        if sum(map(len, crops)):
            crop = random.choice(np.concatenate(crops))
            labels = self._seen_in(crop, labels, sides)
            start = start + (crop[:2] * sides).astype(int)
            sides = np.maximum(((crop[2:] - crop[:2]) * sides).astype(int), 1)
        if sides.prod() > MAX_PIXELS:
            raise DataError(f"expanded, it is beyond {MAX_PIXELS:,} pixels; lower max_expand_ratio")

        (left, top), (right, bottom) = start.clip(0, size), (start + sides).clip(0, size)
        shown = image[:, top:bottom, left:right]
        if self._settings.HasField("distort_param"):
            shown = distort(shown, self._settings.distort_param, random)
        x, y = (-start).clip(0)
        return _placed(shown, (y, x), (sides[1], sides[0]), self._fill), labels

    def _resized(self, image: Pixels, resize: Message, random: np.random.Generator) -> Pixels:
        mode = random_mode(resize, random)
        image = interpolate(image, *frames.fitted_size(resize, image.shape[1:]), mode)
        if resize.resize_mode != resize.FIT_LARGE_SIZE_AND_PAD:
            return image
        size = resize.height, resize.width
        slack = np.subtract(size, image.shape[1:])
        if resize.pad_mode != resize.CONSTANT:
            margins = [(0, 0), *zip(slack // 2, slack - slack // 2, strict=True)]
            if resize.pad_mode == resize.MIRRORED:
                return np.pad(image, margins, "reflect")
            return np.pad(image, margins, "edge")
        if len(resize.pad_value) not in (0, 1, len(image)):
            raise DefinitionError(f"give pad_value once, or for each of the {len(image)} channels")
        fill = np.rint(list(resize.pad_value) or [0]).clip(0, 255).reshape(-1, 1, 1)
        return _placed(image, tuple(slack // 2), size, fill)

    def _seen_in(self, frame: Floats, labels: Floats, pixels: ArrayLike) -> Floats:
        """The labels that a view of `frame` keeps, in fractions of it. `pixels` are the sides."""
        boxes, constraint = labels[:, LABEL_BOX], self._settings.emit_constraint
        seen = frames.relative_to(frame, boxes)
        kept = (seen[:, 2:] > seen[:, :2]).all(1)
        if constraint.emit_type == constraint.MIN_OVERLAP:
            kept &= _measure("object_coverage", frame[None], boxes)[0] > constraint.emit_overlap
        elif self._settings.HasField("emit_constraint"):
            centres = (boxes[:, :2] + boxes[:, 2:]) / 2
            kept &= ((centres >= frame[:2]) & (centres <= frame[2:])).all(1)
            if self._is_faceboxes:
                kept &= ((boxes[:, 2:] - boxes[:, :2]) * np.array(pixels) > _LEAST_FACE).all(1)
        labels = labels[kept]
        labels[:, LABEL_BOX] = seen[kept]
        return labels


def _placed(image: Pixels, corner: Sequence[int], size: Size, fill: Floats | int) -> Pixels:
    if image.shape[1:] == size:
        return image
    canvas = np.empty((len(image), *size), np.uint8)
    canvas[...] = fill
    canvas[:, corner[0] :, corner[1] :][:, : image.shape[1], : image.shape[2]] = image
    return canvas
