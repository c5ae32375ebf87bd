"""The matrices of Winograd's convolution.

F(m, r) gives m outputs of an r-tap filter with m + r - 1 multiplications (Lavin and Gray, "Fast
Algorithms for Convolutional Neural Networks"). By Toom and Cook's construction, the matrices follow
from the points at which the polynomials are evaluated.
"""

from __future__ import annotations

import functools
import os
from typing import NamedTuple

import numpy as np
from numpy.polynomial import polynomial
from numpy.typing import ArrayLike

from recaffe.errors import UsageError

Matrix = tuple[tuple[float, ...], ...]

# By the side of a tile, besides infinity: 0, any other lone point, then opposite pairs.
# Near-reciprocal points round least.
_POINTS: dict[int, tuple[float, ...]] = {
    1: (),
    2: (0,),
    3: (0, 1),
    4: (0, 1, -1),
    5: (0, 0.5, 1, -1),
    6: (0, 0.625, -0.625, 1.5, -1.5),
    7: (0, 1, 0.5, -0.5, 1.75, -1.75),
    8: (0, 0.5, -0.5, 1, -1, 2, -2),
}


class Matrices(NamedTuple):
    """Along one axis, y = output @ ((weights @ w) * (input @ x)): the paper's A', G and B'.

    The weights' gradient is weights' @ ((output' @ dy) * (input @ x)).
    """

    input: Matrix
    weights: Matrix
    output: Matrix


def is_allowed() -> bool:
    """False under RECAFFE_CONVOLUTION=direct, which trades speed for Caffe's own rounding error."""
    choice = os.environ.get("RECAFFE_CONVOLUTION") or "fastest"
    if choice not in ("direct", "fastest"):
        raise UsageError(f"RECAFFE_CONVOLUTION is {choice!r}. Choose direct or fastest.")
    return choice == "fastest"


@functools.cache
def matrices(outputs: int, taps: int) -> Matrices:
    """Those of F(outputs, taps), for tiles of up to 8 inputs."""
    points = np.array(_POINTS[outputs + taps - 1], float)
    others = [np.delete(points, index) for index in range(len(points))]

    def evaluation(terms: int) -> ArrayLike:
        # At infinity, the highest term is all that counts.
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    interpolation = [[*polynomial.polyfromroots(roots), 0] for roots in others]
    divisors = [np.prod(point - roots) for point, roots in zip(points, others, strict=True)]
    return Matrices(
        input=_matrix(np.vstack([*interpolation, polynomial.polyfromroots(points)])),
        weights=_matrix(evaluation(taps) / np.array([*divisors, 1])[:, None]),
        output=transposed(_matrix(evaluation(outputs))),
    )


def transposed(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix, strict=True))


def _matrix(rows: ArrayLike) -> Matrix:
    return tuple(map(tuple, np.array(rows, float).tolist()))
