"""Telling pictures from arrays of numbers in a model's arguments, and checking the arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from recaffe.errors import UsageError
from recaffe.graph.ops import Shape
from recaffe.runtime.device_array import DeviceArray
from recaffe.vision.decode import is_image_like


def is_usual(given: Any, usual: Shape) -> bool:
    """Whether it is just what a model's one input asks for, and so needs no other check."""
    is_floats = type(given) is np.ndarray and given.dtype == np.float32
    return is_floats and given.shape == usual != () and given.flags.c_contiguous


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


def are_pictures_on_a_gpu(array: DeviceArray, usual: Shape) -> bool:
    """Whether it is a batch of bytes with the channels last."""
    return array.dtype == "uint8" and array.ndim == 4 == len(usual) and array.shape[1] != usual[1]


def checked_array(
    place: str, given: ArrayLike | DeviceArray, usual: Shape
) -> NDArray[Any] | DeviceArray:
    """Numbers for an input. On the host they become dense float32, unless they are bytes."""
    if isinstance(given, DeviceArray):
        _check_axes(place, given, usual)
        return given
    array = np.asarray(given)
    if array.dtype.kind not in "buif":
        raise UsageError(f"{place} takes an array of numbers; for files, use read_images")
    _check_axes(place, array, usual)
    return np.asarray(array, np.uint8 if array.dtype == np.uint8 else np.float32, order="C")


def _check_axes(place: str, array: NDArray[Any] | DeviceArray, usual: Shape) -> None:
    if array.ndim != len(usual) and all(usual):
        hint = "; add the batch axis with x[None]" if array.ndim + 1 == len(usual) else ""
        raise UsageError(f"{place} is like {usual}, but the array is {array.shape}{hint}")
    if array.ndim == 4 == len(usual) and array.shape[1] != usual[1] == array.shape[3]:
        raise UsageError(
            f"{place} is like {usual}, but the array is {array.shape}; put the channels "
            "first with x.transpose(0, 3, 1, 2)"
        )
