"""How the coordinates of two NetSpec tops relate, and the Crop layer that aligns them.

A map is (axis, scale, shift): on each axis after `axis`, coordinate x becomes scale * x + shift.
An axis of None fits any other.
"""

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from caffe.net_spec import Function, Top, layers

Map: TypeAlias = tuple[int | None, Any, Any]

PASS_THROUGH_LAYERS = [
    *("AbsVal", "BatchNorm", "Bias", "BNLL", "Clip", "Dropout", "Eltwise", "ELU", "Exp", "Log"),
    *("LRN", "MVN", "Power", "PReLU", "ReLU", "Scale", "Sigmoid", "Split", "Swish", "TanH"),
    "Threshold",
]

_IDENTITY: Map = (None, 1, 0)


class UndefinedMapException(Exception):
    """The layer does not carry coordinates from its bottom to its top."""


class AxisMismatchException(Exception):
    """Two maps disagree on which axes are spatial."""


def conv_params(fn: Function) -> tuple[int, NDArray[Any], NDArray[Any], NDArray[Any]]:
    """A sliding window's axis, stride, kernel size (dilated) and padding."""
    given = {**fn.params, **fn.params.get("convolution_param", fn.params.get("pooling_param", {}))}
    _require(
        not any(key.endswith(("_h", "_w")) for key in given),
        "Give kernel_size, stride and pad as lists, not in their _h and _w forms.",
    )
    stride, dilation = (np.atleast_1d(given.get(key, 1)) for key in ("stride", "dilation"))
    kernel = dilation * (np.atleast_1d(given["kernel_size"]) - 1) + 1
    return given.get("axis", 1), stride, kernel, np.atleast_1d(given.get("pad", 0))


def crop_params(fn: Function) -> tuple[int, NDArray[Any]]:
    """A Crop layer's first cropped axis, and its offsets."""
    given = fn.params.get("crop_param", fn.params)
    return given.get("axis", 2), np.atleast_1d(given.get("offset", 0))


def coord_map(fn: Function) -> Map:
    """The map from a layer's bottom to its top."""
    if fn.type_name in PASS_THROUGH_LAYERS:
        return _IDENTITY
    if fn.type_name == "Crop":
        first_axis, offset = crop_params(fn)
        return first_axis - 1, 1, -offset
    if fn.type_name not in ("Convolution", "Deconvolution", "Im2col", "Pooling"):
        raise UndefinedMapException(f"A {fn.type_name} layer has no coordinate map.")
    axis, stride, kernel, pad = conv_params(fn)
    centre = (kernel - 1) / 2 - pad
    spreading = (axis, stride, centre)
    return spreading if fn.type_name == "Deconvolution" else inverse(spreading)


def compose(base_map: Map, next_map: Map) -> Map:
    """The map that applies `next_map`, then `base_map`."""
    axes = {base_map[0], next_map[0]} - {None}
    if len(axes) > 1:
        raise AxisMismatchException(f"One map has axis {base_map[0]}, the other {next_map[0]}.")
    _, scale, shift = base_map
    return next(iter(axes), None), scale * next_map[1], scale * next_map[2] + shift


def inverse(coord_map: Map) -> Map:
    """The map that undoes this one."""
    axis, scale, shift = coord_map
    return axis, 1 / scale, -shift / scale


def coord_map_from_to(top_from: Top, top_to: Top) -> Map:
    """The map between two tops, found through an ancestor of both."""
    maps_to_source = dict(_ancestors(top_from))
    for ancestor, map_to_target in _ancestors(top_to):
        if ancestor in maps_to_source:
            return compose(map_to_target, inverse(maps_to_source[ancestor]))
    raise RuntimeError("The two tops have no common ancestor through spatial layers.")


def crop(top_from: Top, top_to: Top) -> Top:
    """A Crop layer that cuts from `top_from` the part that lies over `top_to`."""
    axis, scale, shift = coord_map_from_to(top_from, top_to)
    offset = -np.atleast_1d(shift)
    _require(np.allclose(scale, 1), f"Cannot crop: scale mismatch ({scale}).")
    _require(np.all(offset >= -1e-9), f"Cannot crop at a negative offset ({offset}).")
    whole = np.rint(offset).astype(int)
    _require(np.allclose(offset, whole), f"Cannot crop at a noninteger offset ({offset}).")
    settings = {"axis": 2 if axis is None else axis + 1, "offset": whole.tolist()}
    cropped: Top = layers.Crop(top_from, top_to, crop_param=settings)
    return cropped


def _ancestors(top: Top) -> Iterator[tuple[Top, Map]]:
    """`top` and what it comes from, nearest first, each with its map to `top`."""
    found = [(top, _IDENTITY)]
    seen = {top}
    for current, onward in found:
        yield current, onward
        try:
            step = coord_map(current.fn)
        except UndefinedMapException:
            continue
        # Crop's second bottom gives only a size.
        for bottom in current.fn.inputs[: 1 if current.fn.type_name == "Crop" else None]:
            if bottom not in seen:
                seen.add(bottom)
                found.append((bottom, compose(onward, step)))


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)  # the type that pycaffe's callers catch
