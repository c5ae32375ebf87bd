"""Which layers multiply bytes, and how. The others compute in fp16."""

from __future__ import annotations

from recaffe.backends.convolution.ops import arranged
from recaffe.backends.convolution.problem import ConvolutionProblem
from recaffe.backends.cuda import own_ops
from recaffe.backends.cuda.convolutions import implicit
from recaffe.backends.cuda.launch import ALIGNMENT
from recaffe.backends.cuda.methods import suits_implicit
from recaffe.backends.cuda.tensor_cores.product import COLUMN_MULTIPLE
from recaffe.graph import ops
from recaffe.graph.tensor import Node, Tensor


def suits(node: Node) -> bool:
    if isinstance(node.op, ops.MatrixProduct):
        terms, columns = node.inputs[1].shape
        return terms % ALIGNMENT == 0 and columns % COLUMN_MULTIPLE == 0
    return suits_implicit(ConvolutionProblem.of(node, "int8"))


def scaled_product(node: Node, scale: Tensor, like: Tensor) -> Tensor:
    """The node's integer sums, times a `scale` for each channel."""
    x, weights = node.inputs
    if not isinstance(node.op, ops.MatrixProduct):
        return implicit(ConvolutionProblem.of(node, "int8"), x, weights, like.dtype, scale)
    matrix = arranged(weights.reshape((1, *weights.shape)), (0, 2, 1))
    op = own_ops.Implicit(own_ops.dense_window((), ()))
    return x.graph.apply(op, (x, matrix, scale), like.shape, like.dtype)
