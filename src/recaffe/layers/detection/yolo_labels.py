"""The objects that YOLO's training layers are given, in each of the forks' three layouts."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from recaffe.errors import DataError, ShapeError
from recaffe.graph.ops import Shape
from recaffe.vision.box_coding import LABEL_BOX, LABEL_WIDTH
from recaffe.vision.boxes import Floats, Indices

# A row is the class from 0, and the box's centre x, centre y, width and height.
ROW_WIDTH = 5
MOBILENET_YOLO, CAFFE_YOLOV2, INTEL = "MobileNet-YOLO", "caffe-yolov2", "Intel Caffe"


class Objects(NamedTuple):
    """The labelled objects of one image. Boxes are centres and sides, in fractions of it."""

    classes: Indices
    boxes: Floats


def fork_of(labels: Shape, images: int) -> str:
    """Whose data layer gives labels of this shape."""
    if len(labels) == 4 and labels[3] == LABEL_WIDTH:
        return INTEL
    if len(labels) < 2 or labels[0] != images or math.prod(labels[1:]) % ROW_WIDTH:
        raise ShapeError(
            f"the labels must be rows of class, x, y, width and height for each of {images} "
            f"image(s), or AnnotatedData's (1, 1, objects, 8), not {labels}"
        )
    return CAFFE_YOLOV2 if len(labels) == 2 else MOBILENET_YOLO


def as_rows(annotated: Floats) -> Floats:
    """AnnotatedData's rows, in which class 0 is the background, as YOLO's."""
    starts, ends = np.split(annotated[..., LABEL_BOX], 2, axis=-1)
    return np.concatenate([annotated[..., 1:2] - 1, (starts + ends) / 2, ends - starts], axis=-1)


def objects_by_image(labels: Floats, images: int, classes: int) -> list[Objects]:
    if fork_of(labels.shape, images) == INTEL:
        annotated = labels.reshape(-1, LABEL_WIDTH)
        tables = [as_rows(annotated[annotated[:, 0] == image]) for image in range(images)]
    else:
        tables = list(labels.reshape(images, math.prod(labels.shape[1:]) // ROW_WIDTH, ROW_WIDTH))
    found = []
    for rows in tables:
        rows = rows[(rows[:, 3:] != 0).all(1)]
        inside = ((rows[:, 1:3] >= 0) & (rows[:, 1:3] <= 1) & (rows[:, 3:] > 0)).all(1)
        if len(strays := rows[~(inside & (rows[:, 0] >= 0) & (rows[:, 0] < classes))]):
            raise DataError(
                f"an object has class {strays[0, 0]:g} and the box {strays[0, 1:]}; classes are 0 "
                f"to {classes - 1}, and a box is its centre and sides in fractions of the image"
            )
        found.append(Objects(rows[:, 0].astype(np.intp), rows[:, 1:]))
    return found
