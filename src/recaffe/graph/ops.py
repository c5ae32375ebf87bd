"""The ops. Shapes are logical, in Caffe's axis order, and belong to a node's tensors.

Nothing here computes: shape rules are in `functions`, derivatives in `autodiff`, and the
meaning of each op is its entry in the reference back end.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from numpy.typing import NDArray

from recaffe.graph.scalar import Expression

Shape = tuple[int, ...]


class Op:
    """A hashable description of a computation."""


class Window(NamedTuple):
    """Output position `o` sees input `o * stride - pad + tap * dilation` on each spatial axis.

    The output's size decides how far the last window overhangs.
    """

    kernel: Shape
    stride: Shape
    pad: Shape
    dilation: Shape


@dataclass(frozen=True, eq=False)
class Constant(Op):
    """A small table computed on the host."""

    array: NDArray[Any]


@dataclass(frozen=True)
class Map(Op):
    """Each result of `expression`, with the inputs broadcast to the outputs' common shape.

    Storing to an integer type rounds to the nearest even and saturates.
    """

    expression: Expression


@dataclass(frozen=True)
class Reduce(Op):
    """Each result of `expression` over `shape`, reduced along the axes where outputs have size 1.

    The sum of nothing is 0 and its maximum is minus infinity. NaN wins a maximum.
    """

    kind: Literal["sum", "max"]
    shape: Shape
    expression: Expression
    # Whether the value cancels out of all results, and serves only to keep their digits.
    is_origin: bool = False


@dataclass(frozen=True)
class Reshape(Op):
    """The same elements in the same logical order."""


@dataclass(frozen=True)
class Permute(Op):
    axes: Shape


@dataclass(frozen=True)
class Slice(Op):
    """The box that begins at `start` and has the output's shape."""

    start: Shape


@dataclass(frozen=True)
class Pad(Op):
    """Zeros, with the input placed at `start`."""

    start: Shape


@dataclass(frozen=True)
class Concat(Op):
    axis: int


@dataclass(frozen=True)
class Convolution(Op):
    """x (N, C, *in) and weights (O, C/groups, *kernel) give (N, O, *out). Outside x is zero."""

    window: Window
    groups: int


@dataclass(frozen=True)
class ConvolutionDataGradient(Op):
    """(N, O, *out) and weights give (N, C, *in): the transpose of Convolution, or deconvolution."""

    window: Window
    groups: int


@dataclass(frozen=True)
class ConvolutionWeightGradient(Op):
    """x (N, C, *in) and (N, O, *out) give (O, C/groups, *kernel)."""

    window: Window
    groups: int


@dataclass(frozen=True)
class MatrixProduct(Op):
    """(M, K) times (K, N). Transposes are `Permute` views of the operands."""


@dataclass(frozen=True)
class MaxPool(Op):
    """The largest value above -FLT_MAX in each window and, as a second output, its tap number.

    The first in row order wins. A window with none gives -FLT_MAX and the number of taps.
    The second output is dropped when nothing reads it.
    """

    window: Window


@dataclass(frozen=True)
class MaxPoolGradient(Op):
    """Pooled values and their tap numbers give the input-sized sum of what each tap selects."""

    window: Window


@dataclass(frozen=True)
class SumPool(Op):
    window: Window


@dataclass(frozen=True)
class SumPoolGradient(Op):
    window: Window


@dataclass(frozen=True)
class Gather(Op):
    """output[i] = x[i], with the coordinate on each of `axes` taken from an index input instead.

    The indices, and x on its other axes, broadcast. An index is truncated and clamped to its
    axis, and NaN counts as 0, so no value of it can reach outside x.
    """

    axes: Shape


@dataclass(frozen=True)
class ScatterAdd(Op):
    """The transpose of Gather: the first input is summed into zeros, in a repeatable order."""

    axes: Shape


@dataclass(frozen=True)
class Random(Op):
    """Uniform numbers in [0, 1): a hash of two int32 keys, `salt` and the element's number."""

    salt: int


# The multipliers of Random's mixing function: Chris Wellons's "lowbias32" constants.
HASH_FACTORS = (0x7FEB352D, 0x846CA68B)


@dataclass(frozen=True)
class Fused(Op):
    """`core` on the first `arity` inputs, then a map whose operand 0 is its result.

    Operand i of the epilogue is input `arity + i - 1`. Its last `sums` results are added up over
    all axes but the channels. Only the fusion pass makes these.
    """

    core: Op
    arity: int
    epilogue: Expression
    sums: int = 0


@dataclass(frozen=True)
class Identity(Op):
    """A second name for a value. Gone before any back end sees the graph."""


@dataclass(frozen=True, eq=False)
class CustomGradient(Op):
    """The first input, whose gradient `rule` hands straight to the other inputs.

    Gone before any back end sees the graph.
    """

    # From the result's gradient to each input's, or None. Tensors are defined above the ops.
    rule: Callable[[Any], Sequence[Any]]


VIEWS = (Reshape, Permute, Slice)
