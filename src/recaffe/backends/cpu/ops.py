"""The ops that only this back end has. `select` writes them in place of convolutions."""

from __future__ import annotations

from dataclasses import dataclass

from recaffe.graph.ops import Op, Shape, Window


@dataclass(frozen=True)
class Interleave(Op):
    """Channel j of input i becomes channel j * inputs + i."""


@dataclass(frozen=True)
class Pack(Op):
    """Weights packed for a product.

    (groups, columns, outer, inner) as (groups, panels, lines, width), in words of `dtype`.
    """

    dtype: str


@dataclass(frozen=True)
class WinogradWeights(Op):
    """Panels as the planes of F(outputs, kernel), for the data gradient `flipped`."""

    outputs: int
    kernel: Shape
    flipped: bool


@dataclass(frozen=True)
class Convolving(Op):
    """The base of this back end's convolutions.

    `flops` are those of the direct convolution that this stands for.
    """

    window: Window
    groups: int
    flops: int


@dataclass(frozen=True)
class Direct(Convolving):
    """A convolution as a product.

    A padded input and panels. A `planar` input has too few channels to run along.
    """

    planar: bool


@dataclass(frozen=True)
class DirectDataGradient(Convolving):
    """A data gradient as products, of a padded gradient and panels."""


@dataclass(frozen=True)
class DirectWeightGradient(Convolving):
    """A weight gradient as outer products, of a padded input and a gradient."""

    planar: bool


@dataclass(frozen=True)
class Winograd(Convolving):
    """Winograd's convolution of an input and planes, whose panels are `vectors` wide."""

    outputs: int
    vectors: int


@dataclass(frozen=True)
class WinogradWeightGradient(Convolving):
    """A weight gradient by Winograd's method.

    Gives (groups, channels, taps, outputs rounded up to vectors).
    """

    outputs: int


@dataclass(frozen=True)
class Depthwise(Convolving):
    """A convolution of narrow groups, or its data gradient.

    An input, or if `transposed` a gradient, and weights as (taps * group size, channels).
    """

    transposed: bool


@dataclass(frozen=True)
class DepthwiseWeightGradient(Convolving):
    """A depthwise convolution's weight gradient, as (taps, channels)."""
