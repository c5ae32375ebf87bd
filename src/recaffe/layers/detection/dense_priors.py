"""FaceBoxes' priors, of which a cell has a grid for each small size."""

from __future__ import annotations

import math

import numpy as np

from recaffe.errors import DefinitionError
from recaffe.formats.caffe.schema import Message
from recaffe.vision.boxes import Floats

# FaceBoxes' own code knows these sizes: where it puts their boxes, from the cell's centre.
_FACE_SHIFTS = {32: (-16, -8, 0, 8), 64: (-16, 0)}


def _grid(shifts: Floats | tuple[int, ...], width: float, height: float) -> Floats:
    return np.array([(x, y, width, height) for y in shifts for x in shifts], np.float64)


def face_boxes(settings: Message) -> Floats:
    """A cell's boxes in FaceBoxes' own fork, as rows of shift x, shift y, width and height."""
    sides = [int(size) for size in settings.min_size]
    return np.concatenate([_grid(_FACE_SHIFTS.get(n, (0,)), n - 1, n - 1) for n in sides])


def fixed_boxes(settings: Message) -> Floats:
    """A cell's boxes for `fixed_size` and `density`, as in FaceBoxes' ports and OpenVINO."""
    sizes, ratios = settings.fixed_size, list(settings.fixed_ratio) or [1.0]
    numbers = [*sizes, *ratios, *settings.density]
    if len(settings.density) != len(sizes) or not all(0 < n < math.inf for n in numbers):
        raise DefinitionError("give a density for each fixed_size, and all of them above 0")
    if settings.min_size or settings.aspect_ratio or max(settings.density) > min(sizes):
        raise DefinitionError(
            "fixed_size takes no min_size, no aspect_ratio, and a smaller density"
        )
    grids = []
    for size, density in zip(map(int, sizes), settings.density, strict=True):
        shifts = (np.arange(density) + 0.5) * (size // density) - size // 2
        grids += [_grid(shifts, size * ratio**0.5, size / ratio**0.5) for ratio in ratios]
    return np.concatenate(grids)
