"""One description of a convolution or a gradient of one, whichever back end is to compute it."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from recaffe.graph import ops
from recaffe.graph.ops import Shape, Window
from recaffe.graph.tensor import Node

AnyConvolution = ops.Convolution | ops.ConvolutionDataGradient | ops.ConvolutionWeightGradient
Direction = Literal["forward", "data", "weights"]

_OPS: dict[Direction, type[AnyConvolution]] = {
    "forward": ops.Convolution,
    "data": ops.ConvolutionDataGradient,
    "weights": ops.ConvolutionWeightGradient,
}


class ConvolutionProblem(NamedTuple):
    """All that the choice of an algorithm depends on. As text, it is the tuner's key.

    `x` and `y` are the shapes of the forward pass's input and output, whatever the direction.
    """

    direction: Direction
    x: Shape
    y: Shape
    window: Window
    groups: int
    # What a direct product would multiply.
    dtype: str = "float32"
    # Whether the weights are prepared once, rather than on every run.
    stable: bool = False

    @classmethod
    def of(cls, node: Node, dtype: str = "float32", stable: bool = False) -> ConvolutionProblem:
        op, (first, second), (output,) = node.op, node.inputs, node.outputs
        assert isinstance(op, AnyConvolution)
        if isinstance(op, ops.Convolution):
            return cls("forward", first.shape, output.shape, op.window, op.groups, dtype, stable)
        if isinstance(op, ops.ConvolutionDataGradient):
            return cls("data", output.shape, first.shape, op.window, op.groups, dtype, stable)
        return cls("weights", first.shape, second.shape, op.window, op.groups, dtype)

    def __str__(self) -> str:
        shapes = " to ".join("x".join(map(str, shape)) for shape in (self.x, self.y))
        names = ("kernel", "stride", "pad", "dilation")
        window = ", ".join(
            f"{n} {'x'.join(map(str, v))}" for n, v in zip(names, self.window, strict=True)
        )
        use = "inference" if self.stable else "training"
        return f"{self.direction} {shapes}, {window}, {self.groups} groups, {self.dtype} {use}"

    @property
    def op(self) -> AnyConvolution:
        return _OPS[self.direction](self.window, self.groups)

    @property
    def w(self) -> Shape:
        """The shape of the weights."""
        return self.y[1], self.x[1] // self.groups, *self.window.kernel

    @property
    def shapes(self) -> tuple[Shape, Shape, Shape]:
        """The shapes of the op's two inputs and its output."""
        x, w, y = self.x, self.w, self.y
        return {"forward": (x, w, y), "data": (y, w, x), "weights": (x, y, w)}[self.direction]

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.y) * math.prod(self.w[1:])

    @property
    def sides(self) -> tuple[int, int, Shape]:
        """A group's channels read and written, and the shape of the image written."""
        read, written = (self.y, self.x) if self.direction == "data" else (self.x, self.y)
        return read[1] // self.groups, written[1] // self.groups, written

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.x[1] == self.y[1] > 1

    @property
    def is_pointwise(self) -> bool:
        return {*self.window.kernel, *self.window.stride} == {1} and self.x[2:] == self.y[2:]
