"""The methods by which a convolution or a gradient of one can be computed, and which to prefer."""

from __future__ import annotations

import itertools
import math
from typing import Literal, NamedTuple

from recaffe.backends.convolution.problem import ConvolutionProblem
from recaffe.backends.convolution.winograd import is_allowed
from recaffe.backends.cuda import winograd
from recaffe.backends.cuda.launch import ALIGNMENT
from recaffe.backends.cuda.tensor_cores.product import COLUMN_MULTIPLE
from recaffe.backends.gpu.kernel import ceil_div
from recaffe.graph.ops import Shape
from recaffe.graph.tensor import ITEM_SIZES

# Tensor cores want rows of a multiple of 16 bytes.
ROW_MULTIPLE = 8
_FEW_CHANNELS = 4
_MOST_CUDNN_AXES = 5
_MOST_UNFOLDED_BYTES = 1 << 30
_LEAST_WINOGRAD_CHANNELS = 16
_LEAST_WINOGRAD_TILES = 32
# Where our kernel beats the libraries, as measured on an H100.
_LEAST_OWN_FLOPS = 1 << 24
_LEAST_LIBRARY_TERMS = 1024
_CUDNN_CHANNEL_MULTIPLE = 64
_SPLIT_FLOPS_A_BYTE, _BYTES_OF_TWO_LAUNCHES = 35, 16 << 20


class Method(NamedTuple):
    name: Literal["cudnn", "implicit", "product", "winograd", "blocks", "depthwise"]
    tile: Shape = ()
    # Whether the long sum of a weight gradient is cut into parts that run side by side.
    split: bool = False


class Engines(NamedTuple):
    """What may multiply, on this card and in this precision."""

    # Whether the libraries may round float32 operands, or are given narrow ones.
    library_tensor_cores: bool
    # Whether our own kernel on the tensor cores is worth using for floats.
    own_tensor_cores: bool


def methods(problem: ConvolutionProblem, engines: Engines) -> list[Method]:
    """The methods that can compute a convolution, the likeliest to be fastest first.

    "product" can compute anything.
    """
    if problem.dtype == "float32" and engines.own_tensor_cores and problem.groups > 1:
        # cuDNN's grouped kernels for TF32 are slower than our exact methods.
        engines = engines._replace(library_tensor_cores=False)
    usual = _usual_methods(problem, engines)
    if not (engines.own_tensor_cores and suits_implicit(problem)):
        return usual
    implicit = Method("implicit")
    is_first = _prefers_implicit(problem, usual[0], engines)
    return [implicit, *usual] if is_first else [*usual, implicit]


def suits_implicit(problem: ConvolutionProblem) -> bool:
    read, written, _ = problem.sides
    is_strided = {*problem.window.stride} != {1}
    return (
        (problem.direction == "forward" or (problem.direction == "data" and not is_strided))
        and read * ITEM_SIZES[problem.dtype] % ALIGNMENT == 0
        and written % COLUMN_MULTIPLE == 0
    )


def _prefers_implicit(problem: ConvolutionProblem, usual: Method, engines: Engines) -> bool:
    read, written, shape = problem.sides
    if usual.name == "blocks" or problem.flops < _LEAST_OWN_FLOPS:
        return False
    if problem.dtype != "float32":
        if {*problem.window.kernel} == {1}:
            # A gradient's epilogue is one that the libraries lack.
            return read < _LEAST_LIBRARY_TERMS or problem.direction == "data"
        is_wide = read % _CUDNN_CHANNEL_MULTIPLE == 0 and read > _CUDNN_CHANNEL_MULTIPLE
        return problem.groups > 1 or not is_wide
    if engines.library_tensor_cores or problem.is_pointwise:
        return False
    if usual.name != "winograd":
        return True
    # Winograd's method saves arithmetic, but writes and reads each of its points.
    points = math.prod([m + k - 1 for m, k in zip(usual.tile, problem.window.kernel, strict=True)])
    tiles = shape[0] * math.prod(map(ceil_div, shape[2:], usual.tile))
    images = tiles * (read + written) * (2 * points + math.prod(usual.tile))
    moved = 4 * problem.groups * (images + points * read * written) + _BYTES_OF_TWO_LAUNCHES
    return problem.flops < moved * _SPLIT_FLOPS_A_BYTE


def _usual_methods(problem: ConvolutionProblem, engines: Engines) -> list[Method]:
    w, y, window, groups = problem.w, problem.y, problem.window, problem.groups
    tensor_cores = engines.library_tensor_cores
    # For these cuDNN 9.19 has a float32 engine that is off by 0.5%, with no note to say so.
    is_risky = window[:2] == ((5, 5), (1, 1)) and not tensor_cores
    library = [Method("cudnn")] * (len(w) <= _MOST_CUDNN_AXES and not is_risky)
    if problem.is_depthwise:
        return [Method("depthwise"), *library]
    outputs, terms = w[0] // groups, math.prod(w[1:])
    # Our own kernel cuts long sums by itself.
    is_cut = not tensor_cores and not engines.own_tensor_cores
    products = _with_splits(problem, Method("product"), is_cut and outputs <= 64)
    unfolded = y[0] * math.prod(y[2:]) * groups * terms * ITEM_SIZES[problem.dtype]
    is_huge = unfolded > _MOST_UNFOLDED_BYTES
    if problem.is_pointwise:
        return products + library
    if w[1] <= _FEW_CHANNELS and groups == 1 and problem.direction != "data":
        blocks = [Method("blocks")] * ({*window.dilation} == {1})
        # Unfolding costs less in training, where the weights' gradient shares it.
        is_fast = tensor_cores or (engines.own_tensor_cores and problem.stable)
        is_long = terms > 100 or (engines.own_tensor_cores and problem.stable and tensor_cores)
        is_wide = is_long and w[1] * math.prod(window.stride) >= (12 if is_fast else 32)
        return blocks + products + library if is_wide or is_huge else products + blocks + library
    if tensor_cores:
        is_odd = w[1] % ROW_MULTIPLE or outputs % ROW_MULTIPLE
        return products + library if is_odd and not is_huge else library + products
    others = library + products if is_huge else products + library
    if min(w[1], outputs) < _LEAST_WINOGRAD_CHANNELS or not is_allowed():
        return others
    size = problem.sides[2][2:]
    # With few tiles, the filters' points are most of what has to be read.
    tiles = [
        tile
        for tile in winograd.tile_sizes(window, size)
        if y[0] * math.prod(map(ceil_div, size, tile)) >= _LEAST_WINOGRAD_TILES
    ]
    ways = [
        _with_splits(problem, Method("winograd", tile), is_cut and outputs <= 128)
        for tile in tiles[:3]
    ]
    return [*itertools.chain(*ways), *others]


def _with_splits(problem: ConvolutionProblem, method: Method, split_first: bool) -> list[Method]:
    splits = (split_first, not split_first) if problem.direction == "weights" else (False,)
    return [method._replace(split=split) for split in splits]
