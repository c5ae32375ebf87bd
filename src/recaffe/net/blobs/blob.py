"""Caffe's blob: a shape, with data and a diff."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recaffe.errors import DeviceError, ShapeError
from recaffe.graph.ops import Shape
from recaffe.net.blobs.synced_memory import SyncedMemory

MOST_AXES = 32
# 256 GiB of float32: beyond any machine that this runs on, so surely a mistake.
MOST_ELEMENTS = 1 << 36
# Below this many bytes, asking the system how much memory there is costs more than it saves.
WORTH_CHECKING = 256 << 20
_ADVICE = "check the sizes, or use a smaller batch and raise iter_size"
# kDLCPU in dlpack.h.
_DLPACK_HOST = 1, 0


class _Exported(NamedTuple):
    """What `from_dlpack` takes."""

    memory: SyncedMemory
    shape: Shape

    def __dlpack__(self, **request: Any) -> Any:
        return self.memory.export(self.shape, request)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.memory.backend.dlpack_device or _DLPACK_HOST


class Blob:
    """A named array of a net: a shape, with data and a diff.

    `data` and `diff` are writable float32 views in Caffe's axis order, on every device.
    """

    def __init__(
        self, name: str, data: SyncedMemory, diff: SyncedMemory, shape: Shape = (0,)
    ) -> None:
        self.name = name
        self.shape = shape
        self.data_memory = data
        self.diff_memory = diff
        self.on_reshape: Callable[[], None] | None = None

    def __repr__(self) -> str:
        return f"Blob({self.name!r}, shape={self.shape})"

    @property
    def data(self) -> NDArray[np.float32]:
        return self.data_memory.lend(self.shape)

    @property
    def diff(self) -> NDArray[np.float32]:
        return self.diff_memory.lend(self.shape)

    def peek(self) -> NDArray[np.float32]:
        """The data, to be read at once and not written. Unlike `data`, it is not watched."""
        return self.data_memory.peek(self.shape)

    def read(self) -> NDArray[np.float32]:
        """The data in a new array."""
        return self.data_memory.copy(self.shape)

    def assign(self, array: NDArray[Any]) -> None:
        """Take over an array of the blob's size as its data."""
        self.data_memory.assign(array.reshape(self.shape))

    def send(self, array: NDArray[Any], for_fp16: bool = False) -> None:
        """Take the array's shape, and copy it straight to the device."""
        if array.shape != self.shape:
            self.reshape(array.shape)
        self.data_memory.send(array, for_fp16)

    def __dlpack__(self, **request: Any) -> Any:
        """`torch.from_dlpack(blob)` is `data`, on the device that has it."""
        return _Exported(self.data_memory, self.shape).__dlpack__(**request)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _Exported(self.data_memory, self.shape).__dlpack_device__()

    @property
    def dlpack_diff(self) -> _Exported:
        """The diff, for another library's `from_dlpack`."""
        return _Exported(self.diff_memory, self.shape)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def _legacy_axis(self, axis: int) -> int:
        if len(self.shape) > 4:
            raise ShapeError(
                f"blob {self.name!r} is {self.shape}: num, channels, height and width are for at "
                "most four axes, so use shape"
            )
        return (*self.shape, 1, 1, 1, 1)[axis]

    num = property(functools.partial(_legacy_axis, axis=0))
    channels = property(functools.partial(_legacy_axis, axis=1))
    height = property(functools.partial(_legacy_axis, axis=2))
    width = property(functools.partial(_legacy_axis, axis=3))

    def reshape(self, *sizes: Any) -> None:
        if len(sizes) == 1 and isinstance(sizes[0], Sequence | np.ndarray) and np.ndim(sizes[0]):
            sizes = tuple(sizes[0])
        shape = tuple(map(operator.index, sizes))
        if shape == self.shape:
            return
        size = 4 * math.prod(checked_shape(self.name, shape))
        backend = self.data_memory.backend
        if size > WORTH_CHECKING and (memory := backend.memory()) and size > memory.total:
            raise DeviceError(
                f"blob {self.name!r} would be {shape}, which is {size / 2**30:.1f} GiB, and "
                f"{backend.name} has {memory.total / 2**30:.1f} GiB; {_ADVICE}"
            )
        self.shape = shape
        if self.on_reshape:
            self.on_reshape()


def checked_shape(name: str, shape: Shape) -> Shape:
    if min(shape, default=0) < 0:
        raise ShapeError(f"blob {name!r} cannot be {shape}: sizes are 0 or more")
    if len(shape) > MOST_AXES:
        raise ShapeError(f"blob {name!r} has {len(shape)} axes; the limit is {MOST_AXES}")
    if math.prod(shape) > MOST_ELEMENTS:
        raise ShapeError(
            f"blob {name!r} would be {shape}, which is {math.prod(shape) >> 28} GiB; {_ADVICE}"
        )
    return shape
