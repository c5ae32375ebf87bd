"""Telling pictures from arrays of numbers in a model's arguments, and checking the arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from recaffe.errors import UsageError
from recaffe.graph.ops import Shape
from recaffe.runtime.context import Array
from recaffe.vision.decode import is_image_like


def is_picture(given: Any, usual: Shape) -> bool:
    """Whether it is one picture, for an input whose shape is `usual`."""
    if not isinstance(given, np.ndarray):
        return is_image_like(given)
    if given.dtype != np.uint8 or len(usual) != 4:
        return False
    return given.ndim == 2 or (given.ndim == 3 and given.shape[2] in (1, 3, 4))


def pictures_in(given: Any, usual: Shape) -> Sequence[Any] | None:
    """The pictures, if it is one or a batch. Bytes in the input's own layout are numbers."""
    if isinstance(given, np.ndarray) and given.dtype.kind == "f":
        return None
    if is_picture(given, usual):
        return [given]
    is_batch = isinstance(given, list | tuple) or (
        isinstance(given, np.ndarray) and given.ndim == 4
    )
    if not is_batch or not len(given) or not is_picture(given[0], usual):
        return None
    is_planar = all(isinstance(x, np.ndarray) and x.ndim == 3 and len(x) == usual[1] for x in given)
    return None if is_planar else given


def checked_array(place: str, given: ArrayLike, usual: Shape) -> Array:
    """Numbers for an input, as dense float32."""
    array = np.asarray(given)
    if array.dtype.kind not in "buif":
        raise UsageError(f"{place} takes an array of numbers; for files, use read_images")
    if array.ndim != len(usual) and all(usual):
        hint = "; add the batch axis with x[None]" if array.ndim + 1 == len(usual) else ""
        raise UsageError(f"{place} is like {usual}, but the array is {array.shape}{hint}")
    if array.ndim == 4 == len(usual) and array.shape[1] != usual[1] == array.shape[3]:
        raise UsageError(
            f"{place} is like {usual}, but the array is {array.shape}; put the channels "
            "first with x.transpose(0, 3, 1, 2)"
        )
    return np.asarray(array, np.float32, order="C")
