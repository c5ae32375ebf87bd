"""The op with which back ends bring weights into the layout that their kernels read."""

from __future__ import annotations

from dataclasses import dataclass

from recaffe.graph.ops import Op
from recaffe.graph.tensor import Tensor
from recaffe.graph.views import Order, plain_order


@dataclass(frozen=True)
class Arrange(Op):
    """A copy that is dense in `order`. Unlike the copies that layout adds, it is a node, and so
    is made only once for stable weights.
    """

    order: Order


def arranged(x: Tensor, order: Order | None = None, dtype: str | None = None) -> Tensor:
    """A dense copy. By default in Caffe's order, and of the same type."""
    return x.graph.apply(Arrange(order or plain_order(x.ndim)), [x], x.shape, dtype or x.dtype)
