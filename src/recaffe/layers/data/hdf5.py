"""HDF5Data and HDF5Output."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe.data.hdf5 import Hdf5Loader, Hdf5Writer
from recaffe.data.source import Loader
from recaffe.errors import DefinitionError, ShapeError
from recaffe.formats.caffe.schema import Message
from recaffe.graph.ops import Shape
from recaffe.layers.base import MANY, Call, HostLayer, Tops, Weight, register
from recaffe.layers.data.source import SourceLayer

log = logging.getLogger(__name__)


@register("HDF5Data")
class Hdf5Data(SourceLayer):
    """Each top is the next N rows of the dataset of its name, in the files that a list names."""

    top_count = (1, MANY)
    settings_field = "hdf5_data_param"

    def open(self, path: Path, settings: Message) -> Loader:
        if self.definition.HasField("transform_param"):
            raise DefinitionError(
                "HDF5Data takes no transform_param; follow it with a Power, Scale or Crop layer"
            )
        loader = Hdf5Loader(path, self.definition.top, settings.shuffle)
        log.info("Number of HDF5 files: %d", len(loader.files))
        return loader

    def forward(self, call: Call) -> Tops:
        return call.hosted


@register("HDF5Output")
class Hdf5Output(HostLayer):
    """Each forward appends its two bottoms, given four axes, to the datasets data and label."""

    bottom_count = (2, 2)
    top_count = (0, 0)
    differentiable_bottoms = 0
    host_bottoms = (0, 1)

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        name = self.definition.hdf5_output_param.file_name
        if not name:
            raise DefinitionError("hdf5_output_param needs a file_name")
        self._writer = Hdf5Writer(f"{name}.{self.context.rank}" if self.context.rank else name)
        return ()

    def expected_results(self, shapes: Sequence[Shape]) -> Sequence[tuple[Shape, str]]:
        return ()

    def call_host(self, bottoms: Sequence[NDArray[np.float32]]) -> Sequence[NDArray[Any]]:
        data, label = (array.reshape(array.shape + (1,) * (4 - array.ndim)) for array in bottoms)
        self._writer.append({"data": data, "label": label})
        return ()

    def forward(self, call: Call) -> Tops:
        data, label = (bottom.shape for bottom in call.bottoms)
        if (data or (1,))[0] != (label or (1,))[0]:
            raise ShapeError(f"the data {data} and the labels {label} differ in their first axis")
        return []

    def position(self) -> Any:
        return self._writer.rows

    def seek(self, position: Any) -> None:
        self._writer.rows = int(position)
