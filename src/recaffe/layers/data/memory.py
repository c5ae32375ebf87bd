"""MemoryData."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe.errors import DefinitionError, UsageError
from recaffe.graph.ops import Shape
from recaffe.layers.base import Call, HostLayer, Tops, Weight, register

log = logging.getLogger(__name__)


@register("MemoryData")
class MemoryData(HostLayer):
    """The next N rows of the caller's arrays, round and round: (N, C, H, W) and (N, 1, 1, 1).

    As in Caffe, the labels are (N) until the first forward.
    """

    bottom_count = (0, 0)
    top_count = (2, 2)

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        settings = self.definition.memory_data_param
        self._shape = (settings.batch_size, settings.channels, settings.height, settings.width)
        if not all(self._shape):
            raise DefinitionError(
                "memory_data_param needs a positive batch_size, channels, height and width"
            )
        if self.definition.HasField("transform_param"):
            log.warning("MemoryData layer %r ignores its transform_param.", self.name)
        self._label_shape: Shape = self._shape[:1]
        self._arrays: tuple[NDArray[np.float32], NDArray[np.float32]] | None = None
        self._row = 0
        return ()

    def set_arrays(self, data: NDArray[np.float32], labels: NDArray[np.float32]) -> None:
        """Start on these arrays. They are not copied, so later changes to them show."""
        for name, array in (("data", data), ("labels", labels)):
            if not isinstance(array, np.ndarray) or array.dtype != np.float32:
                raise UsageError(f"The {name} must be a float32 array.")
            if not array.flags.c_contiguous:
                raise UsageError(f"The {name} must be C contiguous: use np.ascontiguousarray.")
        batch_size, *row = self._shape
        if list(data.shape[1:]) != row:
            raise UsageError(f"The data has shape {data.shape}; its rows must be {tuple(row)}.")
        if labels.shape[:1] != (len(data),) or labels.size != len(data):
            raise UsageError(f"The labels have shape {labels.shape}, for {len(data)} rows of data.")
        if not len(data) or len(data) % batch_size:
            raise UsageError(
                f"The number of rows, {len(data)}, must be a multiple of batch size {batch_size}."
            )
        self._arrays, self._row = (data, labels.reshape(-1, 1, 1, 1)), 0

    def expected_results(self, shapes: Sequence[Shape]) -> Sequence[tuple[Shape, str]]:
        return [(self._shape, "float32"), (self._label_shape, "float32")]

    def call_host(self, bottoms: Sequence[NDArray[np.float32]]) -> Sequence[NDArray[Any]]:
        if self._arrays is None:
            raise UsageError("it has no data yet; call net.set_input_arrays(data, labels) first")
        batch = [array[self._row : self._row + self._shape[0]] for array in self._arrays]
        self._row = (self._row + self._shape[0]) % len(self._arrays[0])
        self._label_shape = batch[1].shape
        return batch

    def forward(self, call: Call) -> Tops:
        return call.hosted
