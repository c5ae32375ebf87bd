"""Resize, and the Upsample that it replaced."""

from __future__ import annotations

import math

import numpy as np

from recaffe.formats.draft.model import Draft, NoExactForm, Value
from recaffe.formats.onnx.node import Node, operator

_COORDINATES = {
    "half_pixel": "HALF_PIXEL",
    "pytorch_half_pixel": "HALF_PIXEL",
    "half_pixel_symmetric": "HALF_PIXEL",
    "asymmetric": "ASYMMETRIC",
    "align_corners": "ALIGN_CORNERS",
}
_ROUNDINGS = {
    "round_prefer_floor": "HALF_DOWN",
    "round_prefer_ceil": "HALF_UP",
    "floor": "FLOOR",
    "ceil": "CEIL",
}
# At a whole scale, these only repeat each pixel.
_REPEATING = {("ASYMMETRIC", "FLOOR"), ("HALF_PIXEL", "HALF_DOWN"), ("HALF_PIXEL", "HALF_UP")}


@operator("Resize", "Upsample")
def resize(draft: Draft, node: Node) -> Value:
    x, mode = node.x, node.require("mode", "nearest", "linear", "cubic").upper()
    sizes, scales, is_scaled = _target(node)
    if (*sizes[:2], *scales[:2]) != (*x.shape[:2], 1, 1) or x.ndim < 3:
        raise NoExactForm("it resizes the batch or the channels; only later axes can be")
    if node.opset >= 11:
        transformation = node.require("coordinate_transformation_mode", *_COORDINATES)
        rounding = _ROUNDINGS[node.require("nearest_mode", *_ROUNDINGS)]
    elif mode == "NEAREST" and min(scales) < 1:
        raise NoExactForm("runtimes disagree on which pixel is nearest before opset 11")
    else:
        transformation, rounding = "asymmetric", "FLOOR"
    coordinates = _coordinates(transformation, x, sizes, scales)
    node.ignore("extrapolation_value")
    if (
        node.attribute("antialias", 0)
        and mode != "NEAREST"
        and (min(scales) < 1 or mode == "CUBIC")
    ):
        raise NoExactForm("antialias=1 is not supported")
    if node.attribute("exclude_outside", 0) and mode == "CUBIC":
        raise NoExactForm("exclude_outside=1 is not supported")
    coefficient = node.attribute("cubic_coeff_a", -0.75)

    if sizes == list(x.shape) and set(scales) == {1}:
        return x
    is_whole = all(scale.is_integer() for scale in scales)
    if mode == "NEAREST" and x.ndim == 4 and is_whole and (coordinates, rounding) in _REPEATING:
        down, across = map(int, scales[2:])
        factors = {"scale": down} if down == across else {"scale_h": down, "scale_w": across}
        return draft.add("Upsample", [x], sizes, **factors)
    return draft.add(
        "Interpolate",
        [x],
        sizes,
        mode=mode,
        coordinates=coordinates,
        rounding=rounding if mode == "NEAREST" else None,
        cubic_coefficient=coefficient if mode == "CUBIC" else None,
        **({"scale": scales[2:]} if is_scaled or is_whole else {"size": sizes[2:]}),
    )


def _target(node: Node) -> tuple[list[int], list[float], bool]:
    """The size and the scale of every axis, and whether it is the scales that were given."""
    shape = np.array(node.x.shape)
    axes = node.attribute("axes", list(range(len(shape))))
    given = node.constant(2 if node.opset >= 11 else 1, "scales", ())
    sizes, scales = shape.copy(), np.ones(len(shape))
    node.require("keep_aspect_ratio_policy", "stretch")
    if given.size:
        scales[axes] = given
        sizes = np.floor(shape * scales).astype(np.int64)
        if (sizes != np.floor(shape.astype(np.float32) * scales.astype(np.float32))).any():
            # Such as 0.7 of 10. Runtimes multiply in float32, where that reaches 7.
            sizes = np.floor(shape.astype(np.float32) * scales.astype(np.float32)).astype(np.int64)
            return sizes.tolist(), scales.tolist(), False
    else:
        sizes[axes] = node.integers(3, "sizes")
        scales = sizes / shape
    return sizes.tolist(), scales.tolist(), bool(given.size)


def _coordinates(transformation: str, x: Value, sizes: list[int], scales: list[float]) -> str:
    """The layer's name for the transformation, if the two agree at these sizes."""
    axes = list(zip(x.shape, sizes, scales, strict=True))[2:]
    is_exact = all(math.isclose(n * scale, size, rel_tol=1e-6) for n, size, scale in axes)
    if transformation in ("align_corners", "half_pixel_symmetric") and not is_exact:
        raise NoExactForm(f"{transformation} needs scales that give whole sizes")
    if transformation == "pytorch_half_pixel" and any(size == 1 < n for n, size, _ in axes):
        raise NoExactForm("pytorch_half_pixel cannot shrink an axis to 1")
    return _COORDINATES[transformation]
