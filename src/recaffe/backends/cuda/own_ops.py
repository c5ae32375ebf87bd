"""The ops into which this back end rewrites convolutions and products."""

from __future__ import annotations

from dataclasses import dataclass

from recaffe.backends.convolution.problem import AnyConvolution
from recaffe.backends.convolution.winograd import Matrix
from recaffe.graph.ops import Op, Shape, Window


def dense_window(kernel: Shape, stride: Shape) -> Window:
    return Window(kernel, stride, (0,) * len(kernel), (1,) * len(kernel))


@dataclass(frozen=True)
class LibraryConvolution(Op):
    """A convolution through cuDNN, on operands that are dense and channels-last."""

    core: AnyConvolution


@dataclass(frozen=True)
class Depthwise(Op):
    """A convolution with one channel a group, by the depthwise kernels."""

    core: AnyConvolution


@dataclass(frozen=True)
class Unfold(Op):
    """What each window sees: (N, C, *in) to (N, groups * width, *out).

    A group's channels go tap by tap, and zeros make up its width.
    """

    window: Window
    groups: int


@dataclass(frozen=True)
class Fold(Op):
    """The transpose of Unfold."""

    window: Window
    groups: int


@dataclass(frozen=True)
class Pointwise(Op):
    """A 1x1 convolution as matrix products.

    (N, groups * K, *size) and matrices (groups, K, M) give (N, groups * M, *size).
    """


@dataclass(frozen=True)
class Implicit(Op):
    """An implicit GEMM on the tensor cores: Pointwise of Unfold, with nothing stored between.

    A third input, if there is one, scales each channel of the result. Integer sums need that before
    they are stored. A negative dilation walks the window backwards.
    """

    window: Window


@dataclass(frozen=True)
class Products(Op):
    """A batch of matrix products: (B, M, K) and (B, K, N) give (B, M, N)."""

    # Whether float32 operands must keep all their bits even in tf32, as Winograd's points must.
    is_exact: bool = False


@dataclass(frozen=True)
class ToTiles(Op):
    """Winograd's input transform: (N, C, *size) to (points, groups, N * tiles, C / groups).

    On each axis there are `counts` tiles, `steps` apart from `-pad` on, each multiplied by that
    axis's matrix. Outside the input is zero.
    """

    matrices: tuple[Matrix, ...]
    counts: Shape
    steps: Shape
    pad: Shape


@dataclass(frozen=True)
class FromTiles(Op):
    """Winograd's output transform, for tiles that lie edge to edge.

    What overhangs the output is dropped.
    """

    matrices: tuple[Matrix, ...]
