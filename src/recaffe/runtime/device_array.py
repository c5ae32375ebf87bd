"""Arrays that stay on a GPU, which come from and go to other libraries through DLPack."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe.backends.base import Backend
from recaffe.errors import UsageError
from recaffe.graph.views import View

# kDLCPU and kDLCUDAHost in dlpack.h.
_ON_THE_HOST = 1, 3


class DeviceArray:
    """What a model returns for inputs on a GPU.

    `torch.from_dlpack` and `cupy.from_dlpack` take it without a copy, and `numpy.asarray` brings
    it to the host.
    """

    def __init__(self, backend: Backend, view: View) -> None:
        self._backend, self.view = backend, view
        self.shape, self.ndim, self.dtype = view.shape, len(view.shape), view.dtype

    def __repr__(self) -> str:
        return f"<DeviceArray {self.shape} of {self.dtype} on {self._backend.name}>"

    def __dlpack__(self, **request: Any) -> Any:
        return self._backend.export(self.view, self.view.memory, request)

    def __dlpack_device__(self) -> tuple[int, int] | None:
        return self._backend.dlpack_device

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError(f"{self!r} cannot come to the host without a copy")
        array = np.empty(self.shape, dtype or np.float32)
        self._backend.download(self.view, array)
        return array

    def with_axis(self, axis: int) -> DeviceArray:
        """The same elements, with one more axis of size 1."""
        view = self.view
        shape, strides = ((*x[:axis], 1, *x[axis:]) for x in (view.shape, view.strides))
        return DeviceArray(self._backend, view._replace(shape=shape, strides=strides))


def is_on_a_gpu(given: Any) -> bool:
    if isinstance(given, np.ndarray) or not hasattr(given, "__dlpack_device__"):
        return False
    return given.__dlpack_device__()[0] not in _ON_THE_HOST


def borrowed(place: str, given: Any, backend: Backend) -> DeviceArray:
    """Another library's array, where it lies."""
    if tuple(given.__dlpack_device__()) != backend.dlpack_device:
        raise UsageError(
            f"{place} is given an array on another device than the model's, {backend.name}; load "
            "the model on the array's CUDA device, or copy the array to the host"
        )
    try:
        return DeviceArray(backend, backend.borrow(given))
    except (UsageError, BufferError, TypeError) as error:
        raise UsageError(f"{place}: {error}") from None


def copy_of(view: View, backend: Backend) -> DeviceArray:
    """A copy of the view, as dense float32 in memory of its own."""
    own = backend.empty(view.shape)
    backend.copy(view, own)
    return DeviceArray(backend, own)
