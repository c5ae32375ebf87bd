"""Winograd's convolution: transform patches, multiply plane by plane, and transform back.

With the matrices of `_matrices`, a tile of outputs is A' [(G w G') * (B' x B)] A. The weights'
gradient is the same form, read the other way: G' [(A y A') * (B' x B)] G.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from recaffe.backends.convolution.problem import AnyConvolution
from recaffe.backends.convolution.winograd import is_allowed, matrices
from recaffe.backends.gpu.kernel import Kernel, Launch, Target, ceil_div
from recaffe.backends.gpu.templates import epilogue_macros, grouped, storing, template
from recaffe.backends.gpu.walk import Epilogue, Walk
from recaffe.backends.opencl.kernels.gemm import Axes, Matrix, Multiplier
from recaffe.graph import ops
from recaffe.graph.ops import Shape, Window
from recaffe.graph.views import View, dense_strides

# Transformed arrays are (tiles or outputs, channels, patch, patch), and lie plane by plane.
PLANES = (2, 3, 0, 1)

_PATCHES = {(3, 3): (4, 6), (5, 5): (6, 8)}

Array = NDArray[np.float64]


class _Tiling(NamedTuple):
    """How an image is cut into tiles. Tile t of an image starts at `t * step - pad`."""

    counts: Shape
    step: int = 0
    pad: Shape = (0, 0)


def patches(window: Window) -> tuple[int, ...]:
    """The sides of the patches with which this window can be computed."""
    is_plain = window.stride == window.dilation == (1, 1) and is_allowed()
    return _PATCHES.get(window.kernel, ()) if is_plain else ()  # type: ignore[arg-type]


def tile_counts(image: Shape, patch: int, window: Window) -> Shape:
    return tuple([ceil_div(size, patch - window.kernel[0] + 1) for size in image[2:]])


def weights_launch(target: Target, weights: View, planes: View, flipped: bool) -> Launch:
    _, g, _ = _matrices(planes.shape[2], weights.shape[2])
    return _transform(
        target, g[:, ::-1] if flipped else g, weights, storing(planes), _Tiling((1, 1))
    )


def launches(
    multiplier: Multiplier,
    op: AnyConvolution,
    patch: int,
    inputs: Sequence[View],
    epilogue: Epilogue,
) -> list[Launch]:
    target, (x, other), window, size = multiplier.target, inputs, op.window, op.window.kernel[0]
    a, g, b = _matrices(patch, size)
    for_weights = isinstance(op, ops.ConvolutionWeightGradient)
    is_transposed = isinstance(op, ops.ConvolutionDataGradient)
    image = other if for_weights else epilogue.outputs[0]
    tiling = _Tiling(tile_counts(image.shape, patch, window), patch - size + 1)
    pad = tuple([size - 1 - n for n in window.pad]) if is_transposed else window.pad

    def new_planes(rows: int, columns: int) -> View:
        shape = rows, columns, patch, patch
        return multiplier.step.new_scratch(shape)._replace(strides=dense_strides(shape, PLANES))

    def by_tile(planes: View, outer: int, inner: int) -> Matrix:
        return Matrix(grouped(planes, 1, op.groups), Axes((3, 4, 1), (outer,), (inner,)))

    def by_output(planes: View, outer: int, inner: int) -> Matrix:
        return Matrix(grouped(planes, 0, op.groups), Axes((3, 4, 0), (outer,), (inner,)))

    tiles = x.shape[0] * math.prod(tiling.counts)
    xs, ys = new_planes(tiles, x.shape[1]), new_planes(tiles, image.shape[1])
    found = [_transform(target, b.T, x, storing(xs), tiling._replace(pad=pad))]
    if for_weights:
        ws = new_planes(*epilogue.outputs[0].shape[:2])
        result = by_output(ws, 1, 2)
        found.append(_transform(target, a, other, storing(ys), tiling))
        found += multiplier(by_tile(ys, 2, 0), by_tile(xs, 2, 0), storing(result.view), result.axes)
        return [*found, _transform(target, g.T, ws, epilogue, _Tiling((1, 1)), to_planes=False)]
    weights = by_output(other, 2, 1) if is_transposed else by_output(other, 1, 2)
    result = by_tile(ys, 0, 2)
    found += multiplier(by_tile(xs, 0, 2), weights, storing(result.view), result.axes)
    return [*found, _transform(target, a.T, ys, epilogue, tiling, to_planes=False)]


def _matrices(patch: int, kernel: int) -> tuple[Array, Array, Array]:
    """Winograd's matrices A, G and B."""
    b_transposed, g, a_transposed = map(np.array, matrices(patch - kernel + 1, kernel))
    return a_transposed.T, g, b_transposed.T


def _transform(
    target: Target,
    matrix: Array,
    source: View,
    epilogue: Epilogue,
    tiling: _Tiling,
    to_planes: bool = True,
) -> Launch:
    output = epilogue.outputs[0]
    image, planes = (source, output) if to_planes else (output, source)
    kernel = Kernel(target, "winograd", [source, *epilogue.operands, *epilogue.outputs])
    (down, across), channels = tiling.counts, image.shape[1]
    for name, value in {"channels": channels, "tiles_down": down, "tiles_across": across}.items():
        kernel.index(value, name)
    top, left, height, width = map(kernel.index, (*tiling.pad, *image.shape[2:]))
    in_image = (
        f"const index_t y = tile_y * {tiling.step} - {top} + a, x = tile_x * {tiling.step} - {left}"
        f" + b; const bool inside = y < {height} && x < {width};"
    )
    in_planes = "const index_t y = a, x = b; const bool inside = true;"
    rest = {"y": [2], "x": [3], "channel": [1]}
    sides = [
        (Walk(kernel, image.shape, {"image": [0], **rest}), in_image),
        (Walk(kernel, planes.shape, {"tile": [0], **rest}), in_planes),
    ]
    (reader, source_place), (writer, target_place) = sides if to_planes else sides[::-1]
    rows = [", ".join(f"{number:.9e}f" for number in row) for row in matrix]
    macros = {
        "TO": matrix.shape[0],
        "FROM": matrix.shape[1],
        "MATRIX": "{{" + "}, {".join(rows) + "}}",
        "TILE(n)": kernel.divisor(channels).format("n"),
        "BAND(n)": kernel.divisor(across).format("n"),
        "IMAGE(n)": kernel.divisor(down).format("n"),
        "SOURCE(a, b)": source_place,
        "TARGET(a, b)": target_place,
        "LOAD": reader.load(source, "element"),
        **epilogue_macros(writer, epilogue),
    }
    body = template("winograd", __package__)
    return kernel.launch_over(body, planes.shape[0] * channels, macros=macros)
