"""SSD's prior boxes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from recaffe.errors import DefinitionError, ShapeError
from recaffe.formats.caffe.schema import Message, pb
from recaffe.graph.ops import Shape
from recaffe.layers.base import Call, Layer, Tops, Weight, register
from recaffe.layers.detection.dense_priors import face_boxes, fixed_boxes
from recaffe.vision.boxes import Floats


@register("PriorBox")
class PriorBox(Layer):
    """(1, 2, 4 * boxes): boxes around each cell of a map, then their variances.

    Only the shapes of the bottoms, the map and the image, matter. Coordinates are fractions of
    the image. For each `min_size` a cell has a square of that side, one of side
    sqrt(min_size * max_size), and a box of the first one's area for each aspect ratio.

    TextBoxes repeats each box half a cell lower. FaceBoxes spreads 16 boxes of size 32 and 4 of
    size 64 over a cell, or `density` by `density` boxes of each `fixed_size`.
    """

    bottom_count = (1, 2)
    differentiable_bottoms = 0
    fork_fields = (
        *(f"prior_box_param.{name}" for name in ("fixed_size", "fixed_ratio", "density")),
        "dialect: FACEBOXES",
        "dialect: TEXTBOXES",
    )

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        settings = self.definition.prior_box_param
        self._boxes = _cell_boxes(settings, self.definition.dialect)
        self._variances = list(settings.variance) or [0.1]
        if len(self._variances) not in (1, 4) or min(self._variances) <= 0:
            raise DefinitionError("give variance once or four times, and above 0")
        self._image = _pair(settings, "img_size", "img_w", "img_h")
        self._step = _pair(settings, "step", "step_w", "step_h")
        if len(shapes) == 1 and not self._image:
            raise DefinitionError("give the image as a second bottom, or its img_size")
        return ()

    def forward(self, call: Call) -> Tops:
        settings, shapes = self.definition.prior_box_param, [x.shape for x in call.bottoms]
        if any(len(shape) != 4 or 0 in shape[2:] for shape in shapes):
            raise ShapeError(f"the bottoms must be (N, C, H, W), not {', '.join(map(str, shapes))}")
        cells = np.array(shapes[0][:1:-1])
        image = np.array(self._image or shapes[1][:1:-1])
        places = np.stack(np.meshgrid(*map(np.arange, cells)), -1).reshape(-1, 1, 2)
        is_text = self.definition.dialect == self.definition.TEXTBOXES
        if is_text:
            places = places + np.resize([0, 0, 0, 0.5], (len(self._boxes), 2))
        shifts, halves = self._boxes[:, :2], self._boxes[:, 2:] / 2
        centres = (places + settings.offset) * (self._step or image / cells) + shifts
        boxes = np.concatenate([(centres - halves) / image, (centres + halves) / image], -1)
        if settings.clip or (is_text and not settings.HasField("clip")):
            boxes = boxes.clip(0, 1)
        elif settings.fixed_size:
            boxes = boxes.clip([0, 0, -np.inf, -np.inf], [np.inf, np.inf, 1, 1])
        variances = np.broadcast_to(self._variances, boxes.shape)
        return call.graph.constant(np.stack([boxes, variances]).reshape(1, 2, -1))


def count_priors(settings: Message, dialect: int) -> int | None:
    """How many boxes a cell has in this dialect, if the settings suit it."""
    try:
        return len(_cell_boxes(settings, dialect))
    except DefinitionError:
        return None


def _cell_boxes(settings: Message, dialect: int) -> Floats:
    """A row for each of a cell's boxes: its shift across and down, and its sides, in pixels."""
    if settings.fixed_size or settings.density or settings.fixed_ratio:
        return fixed_boxes(settings)
    is_text = dialect == pb.LayerParameter.TEXTBOXES
    sides = _box_sides(settings, float if is_text else int)
    if dialect == pb.LayerParameter.FACEBOXES:
        if len(sides) != len(settings.min_size):
            raise DefinitionError("FaceBoxes' priors take no max_size and no aspect_ratio")
        return face_boxes(settings)
    return np.pad(sides, [(0, 0), (2, 0)]).repeat(2 if is_text else 1, axis=0)


def _box_sides(settings: Message, whole: Callable[[float], float]) -> np.typing.NDArray[np.float64]:
    """The width and height of each of a cell's boxes, in pixels."""
    least, most = settings.min_size, settings.max_size
    numbers = [*least, *most, *settings.aspect_ratio]
    if not least or not all(0 < number < math.inf for number in numbers):
        raise DefinitionError("give at least one min_size; sizes and aspect ratios must be above 0")
    if most and (len(most) != len(least) or any(b <= a for a, b in zip(least, most, strict=True))):
        raise DefinitionError("give one larger max_size for each min_size, or none")
    ratios = [1.0]
    for ratio in settings.aspect_ratio:
        if all(abs(ratio - known) >= 1e-6 for known in ratios):
            ratios += [ratio, 1 / ratio] if settings.flip else [ratio]
    sides: list[tuple[float, float]] = []
    # SSD drops the fraction of a size, and its models were trained on the result.
    for index, side in enumerate(map(whole, least)):
        squares = [side, math.sqrt(side * whole(most[index]))] if most else [side]
        sides += [(square, square) for square in squares]
        sides += [(side * math.sqrt(ratio), side / math.sqrt(ratio)) for ratio in ratios[1:]]
    return np.array(sides, np.float64)


def _pair(settings: Message, both: str, *each: str) -> tuple[float, ...] | None:
    given = [field for field in (both, *each) if settings.HasField(field)]
    values = tuple(getattr(settings, field) for field in given)
    if given not in ([], [both], list(each)) or not all(value > 0 for value in values):
        raise DefinitionError(f"give {both}, or both {' and '.join(each)}, above 0")
    return (values * 2)[:2] or None
