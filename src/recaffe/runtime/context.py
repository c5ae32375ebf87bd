"""One caller's buffers, and the one place where inputs are sent, run and fetched."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe.formats.caffe.schema import Message, pb
from recaffe.layers.base import Call, Context, Layer, Tops
from recaffe.net.net import Net
from recaffe.vision.preparation import ImageBatch, Preparation

Array = NDArray[np.float32]
# The blobs that take an ImageBatch's arrays. Their spaces keep them apart from users' names.
_BATCH_BLOBS = ("image pixels", "image placements")
_PREPARE = "image preparation"


class ExecutionContext:
    """Runs a net for one caller at a time. Results are new arrays."""

    def __init__(self, net: Net) -> None:
        self.net = net
        self._for_images: dict[Preparation, ExecutionContext] = {}
        self._writers = {top.name: wired.index for wired in net.layers for top in wired.tops}

    def send(self, inputs: Mapping[str, NDArray[Any]]) -> None:
        """Give these inputs their shapes and values. The others keep theirs."""
        for name, array in inputs.items():
            self.net.blobs[name].send(array)

    def compute(self, names: Iterable[str]) -> dict[str, Array]:
        """Run as far as these blobs need, and return them."""
        net, names = self.net, list(names)
        net.forward(0, max([self._writers[name] for name in names], default=0))
        net.raise_faults()
        return {name: net.blobs[name].read() for name in names}

    def run(self, inputs: Mapping[str, NDArray[Any]], names: Iterable[str]) -> dict[str, Array]:
        self.send(inputs)
        return self.compute(names)

    def run_images(
        self, preparation: Preparation, batch: ImageBatch, names: Sequence[str]
    ) -> dict[str, Array]:
        """As `run`, on a net of one input. It has a twin that begins with the preparation."""
        if preparation not in self._for_images:
            net, layer = self.net, functools.partial(_Prepare, preparation)
            twin = net.replica(net.compiler, _taking_bytes(net, preparation), {_PREPARE: layer})
            twin.keep(names)
            self._for_images[preparation] = ExecutionContext(twin)
        arrays = {name: x for name, x in zip(_BATCH_BLOBS, batch, strict=True) if x is not None}
        return self._for_images[preparation].run(arrays, names)


class _Prepare(Layer):
    bottom_count = (1, 2)

    def __init__(self, preparation: Preparation, definition: Message, context: Context) -> None:
        super().__init__(definition, context)
        self._preparation = preparation

    def forward(self, call: Call) -> Tops:
        return self._preparation.trace(*call.bottoms)


def _taking_bytes(net: Net, preparation: Preparation) -> Message:
    """The net's definition, with bytes and their preparation in the place of its Input layer."""
    (name,) = net.inputs
    count = max(net.blobs[name].shape[0], 1)
    shapes = [(count, *preparation.shape, 1), (count, 4)][: 1 + preparation.has_letterbox]
    entry = pb.LayerParameter(name="images", type="Input", top=_BATCH_BLOBS[: len(shapes)])
    entry.input_param.shape.extend(pb.BlobShape(dim=shape) for shape in shapes)
    prepare = pb.LayerParameter(name=name, type=_PREPARE, bottom=entry.top, top=[name])
    definition = copy.deepcopy(net.definition)
    del definition.layer[:]
    definition.layer.extend([entry, prepare])
    definition.layer.extend(layer for layer in net.definition.layer if layer.type != "Input")
    return definition
