"""A trained net as a function of arrays."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from recaffe.api.deploy import deploy_definition, is_for_training, layers_for_testing, sources
from recaffe.api.preprocessing import Preprocessing
from recaffe.backends.base import Options
from recaffe.data.threads import map_on_threads
from recaffe.errors import UsageError
from recaffe.formats.files import PathLike
from recaffe.formats.models import read_definition
from recaffe.formats.schema import Message, pb
from recaffe.net.net import Net

Array = NDArray[np.float32]


def load(
    model: PathLike,
    weights: PathLike | None = None,
    *,
    device: str | None = None,
    precision: str = "float32",
    outputs: str | Sequence[str] | None = None,
) -> Model:
    """Load a deploy definition, or a training definition, whose data and losses are left out.

    `outputs` names the blobs to return, by default those that no layer reads.
    """
    definition = read_definition(model)
    loaded = Model(definition, os.fspath(model), weights, device, Options(precision), outputs)
    if weights is None and loaded._net.learnables:
        raise UsageError(f"{model} has layers with weights; give their caffemodel too")
    return loaded


class Model:
    """What `recaffe.load` returns. Any thread may call it, and calls take turns."""

    def __init__(
        self,
        definition: Message,
        origin: str,
        weights: PathLike | None,
        device: str | None,
        options: Options,
        outputs: str | Sequence[str] | None = None,
    ) -> None:
        self._definition = definition
        if is_for_training(definition):
            definition = deploy_definition(definition, origin)
        self._net = net = Net(
            definition, pb.TEST, device=device, options=options, onlookers=False, origin=origin
        )
        names = [outputs] if isinstance(outputs, str) else outputs or net.outputs
        #: The shape that the definition gives each input, and the outputs' shapes for those.
        self.inputs = {name: net.blobs[name].shape for name in net.inputs}
        self.outputs = {blob.name: blob.shape for blob in net.keep(names)}
        if weights is not None:
            net.load_weights(weights)
        writers = [s.index for s in net.sites if any(top.name in names for top in s.tops)]
        self._last = max(writers, default=None)
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return self._net.describe("Model", list(self.outputs))

    def _repr_html_(self) -> str:
        return self._net._repr_html_()

    @property
    def device(self) -> str:
        return self._net.backend.name

    def __call__(self, /, *arrays: ArrayLike, **named: ArrayLike) -> Any:
        """As `run`, but a single output comes as an array and not in a dict."""
        results = self.run(*arrays, **named)
        return next(iter(results.values())) if len(results) == 1 else results

    def run(self, /, *arrays: ArrayLike, **named: ArrayLike) -> dict[str, Array]:
        """New arrays of the outputs, for inputs given in order or by name.

        The batch may have any size, and so may the other axes if the layers allow it.
        """
        net = self._net
        given = dict(zip(self.inputs, arrays, strict=False)) | named
        if given.keys() != self.inputs.keys() or len(given) != len(arrays) + len(named):
            raise UsageError(f"{net.origin} takes one array for each of {list(self.inputs)}")
        checked = {name: self._checked(name, array) for name, array in given.items()}
        with self._lock:
            for name, array in checked.items():
                net.blobs[name].reshape(array.shape)
                net.blobs[name].data_cell.send(array)
            net.forward(0, self._last)
            net.raise_faults()
            blobs = [net.blobs[name] for name in self.outputs]
            return {blob.name: blob.data_cell.copy(blob.shape) for blob in blobs}

    def read_images(self, paths: PathLike | Iterable[PathLike]) -> Array:
        """A batch of image files, prepared as the training definition prepares its test data."""
        paths = [paths] if isinstance(paths, str | os.PathLike) else paths
        prepare = self._preprocessing
        images = list(map_on_threads(prepare, paths))
        return np.array(images, np.float32).reshape(-1, *prepare.shape)

    @cached_property
    def _preprocessing(self) -> Preprocessing:
        return Preprocessing(image_source(layers_for_testing(self._definition)), self._net.origin)

    def _checked(self, name: str, given: ArrayLike) -> Array:
        array, usual = np.asarray(given), self.inputs[name]
        place = f"{self._net.origin}: input {name!r}"
        if array.dtype.kind not in "buif":
            raise UsageError(f"{place} takes an array of numbers; for files, use read_images")
        if array.ndim != len(usual) and all(usual):
            hint = "; add the batch axis with x[None]" if array.ndim + 1 == len(usual) else ""
            raise UsageError(f"{place} is like {usual}, but the array is {array.shape}{hint}")
        if array.ndim == 4 == len(usual) and array.shape[1] != usual[1] == array.shape[3]:
            raise UsageError(
                f"{place} is like {usual}, but the array is {array.shape}; put the channels "
                "first with x.transpose(0, 3, 1, 2)"
            )
        return np.asarray(array, np.float32, order="C")


def image_source(layers: Sequence[Message]) -> Message:
    """The first data layer, or a stand-in that `Preprocessing` will refuse."""
    return next(iter(sources(layers)), pb.LayerParameter())
