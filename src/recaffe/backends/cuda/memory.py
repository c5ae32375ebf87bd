"""Device memory: our own, and that of other libraries' arrays."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from recaffe.backends.gpu.kernel import ALIGNMENT
from recaffe.errors import UsageError
from recaffe.graph.ops import Shape
from recaffe.graph.tensor import ITEM_SIZES
from recaffe.graph.views import View, dense_strides


@dataclass(frozen=True, eq=False)
class Allocation:
    address: int
    nbytes: int
    # Gives the memory back when it is dropped.
    owner: Any


class Borrowed(NamedTuple):
    address: int
    shape: Shape
    byte_strides: Shape
    dtype: str
    owner: Any

    def view(self) -> View:
        """The array as a view for our kernels.

        Its memory starts where ours would, so that a misaligned array shows in the offset.
        """
        if self.dtype not in ITEM_SIZES:
            raise UsageError(f"the array is {self.dtype}; convert it to float32, float16 or uint8")
        if min(self.byte_strides, default=0) < 0:
            raise UsageError("the array runs backwards through memory; make a contiguous copy")
        item = ITEM_SIZES[self.dtype]
        # Libraries give an axis of size 1 any stride. Programs are compiled for each set.
        axes = zip(self.shape, self.byte_strides, dense_strides(self.shape), strict=True)
        strides = tuple([stride // item if size > 1 else usual for size, stride, usual in axes])
        offset = self.address // item % ALIGNMENT
        view = View(None, offset, self.shape, strides, self.dtype)
        start, size = self.address - offset * item, (offset + view.span) * item
        return view._replace(memory=Allocation(start, size, self.owner))
