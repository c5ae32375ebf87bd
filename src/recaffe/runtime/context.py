"""One caller's buffers, and the one place where inputs are sent, run and fetched."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recaffe.backends.base import DirectCall
from recaffe.formats.caffe.schema import Message, pb
from recaffe.graph.views import View
from recaffe.layers.base import Call, Context, Layer, Tops
from recaffe.net.net import Net
from recaffe.runtime import parts
from recaffe.runtime.device_array import DeviceArray, copy_of
from recaffe.vision.preparation import ImageBatch, Preparation

Array = NDArray[np.float32]
# The blobs that take an ImageBatch's arrays. Their spaces keep them apart from users' names.
_BATCH_BLOBS = ("image pixels", "image placements")
_PREPARE = "image preparation"

Inputs = Mapping[str, NDArray[Any] | DeviceArray]
# Arrays on the host, or for inputs on a GPU, DeviceArrays.
Results = dict[str, Any]


class Pictures(NamedTuple):
    """The bytes that take the place of a net's one input."""

    preparation: Preparation
    pixels: NDArray[np.uint8] | DeviceArray
    placements: Array | None = None


class _LastRun:
    """What was last asked of the contexts that share one caller's memory, and how to repeat it."""

    request: object = None
    call: DirectCall | None = None


class ExecutionContext:
    """Runs a net for one caller at a time. Results are new arrays.

    If it `is_sealed`, nothing but `run` and `start` ever reads or changes the net.
    """

    def __init__(self, net: Net, is_sealed: bool = False) -> None:
        self.net, self._is_sealed = net, is_sealed
        self._last = _LastRun()
        self._for_images: dict[Preparation, ExecutionContext] = {}
        self._writers = {top.name: wired.index for wired in net.layers for top in wired.tops}
        is_fp16 = net.options.precision == "fp16"
        self._for_fp16 = _rounded_inputs(net) if is_sealed and is_fp16 else set()
        self._bytes: dict[str, View] = {}
        self._count_parts = functools.lru_cache(16)(functools.partial(parts.count_parts, net))

    def send(self, inputs: Inputs, wanted: Sequence[str] = ()) -> None:
        """Give these inputs their shapes and values. The others keep theirs.

        `wanted` are the blobs that will be read.
        """
        backend, self._last.request, self._last.call = self.net.backend, None, None
        for name, array in inputs.items():
            blob = self.net.blobs[name]
            if isinstance(array, DeviceArray):
                view = array.view
            elif array.dtype != np.uint8 or blob.data_memory.dtype == "uint8":
                blob.send(array, name in self._for_fp16 and name not in wanted)
                continue
            elif not backend.asynchronous:
                blob.send(array.astype(np.float32))
                continue
            else:
                # A quarter as much crosses the bus, and the plan widens it.
                view = self._bytes[name] = backend.empty(
                    array.shape, "uint8", self._bytes.get(name)
                )
                backend.upload(view, array)
            blob.reshape(view.shape)
            blob.data_memory.bind(view)

    def compute(self, names: Iterable[str]) -> dict[str, Array]:
        """Run as far as these blobs need, and return them."""
        names = list(names)
        self._forward(names)
        return {name: self.net.blobs[name].read() for name in names}

    def run(self, inputs: Inputs | Pictures, names: Iterable[str]) -> Results:
        if isinstance(inputs, Pictures):
            twin, inputs = self._twin(inputs, names := list(names))
            return twin.run(inputs, names)
        names, last = tuple(names), self._last
        request = id(self), names, [(name, type(x), x.shape, x.dtype) for name, x in inputs.items()]
        is_repeat = request == last.request
        if is_repeat and last.call:
            outputs = last.call([np.ascontiguousarray(x) for x in inputs.values()])
            return dict(zip(names, outputs, strict=True))
        results = self._run(inputs, names)
        last.request = request
        if is_repeat and self._is_sealed:
            last.call = self._direct_call(inputs, names)
        return results

    def _direct_call(self, inputs: Inputs, names: Sequence[str]) -> DirectCall | None:
        blobs = self.net.blobs
        for name, x in inputs.items():
            if not isinstance(x, np.ndarray) or x.dtype != blobs[name].data_memory.dtype:
                return None
        fed = [blobs[name].data_memory.storage(x.shape) for name, x in inputs.items()]
        fetched = [blobs[name].data_memory.on_device(blobs[name].shape) for name in names]
        return self.net.runner.direct_call(fed, fetched)

    def _run(self, inputs: Inputs, names: tuple[str, ...]) -> Results:
        if not self.net.backend.asynchronous or self.net.backend.shares_memory:
            self.send({name: x for name, x in inputs.items() if not self._share(name, x)}, names)
            return self.compute(names)
        first, *others = pieces = self._divided(inputs, names)
        if not others:
            return self._start(first, names)()
        results = [wait() for wait in [self._start(piece, names) for piece in pieces]]
        return {name: np.concatenate([each[name] for each in results]) for name in names}

    def start(self, inputs: Inputs | Pictures, names: Sequence[str]) -> Callable[[], Results]:
        """As `run`, but a GPU is waited for only when the returned function is called.

        Until then the inputs may be changed, and the context used again.
        """
        if isinstance(inputs, Pictures):
            twin, inputs = self._twin(inputs, names)
            return twin.start(inputs, names)
        if self.net.backend.asynchronous:
            return self._start(inputs, names)
        results = self.run(inputs, names)
        return lambda: results

    def _start(self, inputs: Inputs, names: Sequence[str]) -> Callable[[], Results]:
        self.send(inputs, names)
        self._forward(names)
        blobs, backend = [self.net.blobs[name] for name in names], self.net.backend
        if any(isinstance(array, DeviceArray) for array in inputs.values()):
            copies = {b.name: copy_of(b.data_memory.on_device(b.shape), backend) for b in blobs}
            return lambda: copies
        waits = {blob.name: blob.data_memory.start_copy(blob.shape) for blob in blobs}
        return lambda: {name: wait() for name, wait in waits.items()}

    def run_images(
        self, preparation: Preparation, batch: ImageBatch, names: Sequence[str]
    ) -> Results:
        return self.run(Pictures(preparation, *batch), names)

    def _share(self, name: str, array: NDArray[Any] | DeviceArray) -> bool:
        """Make the caller's own memory an input, if the device can read it where it lies."""
        view = self.net.backend.share(array) if isinstance(array, np.ndarray) else None
        if view is not None:
            self.net.blobs[name].reshape(view.shape)
            self.net.blobs[name].data_memory.bind(view)
        return view is not None

    def _forward(self, names: Sequence[str]) -> None:
        self.net.forward(0, max([self._writers[name] for name in names], default=0))
        self.net.raise_faults()

    def _divided(self, inputs: Inputs, names: tuple[str, ...]) -> list[Inputs]:
        arrays = {name: x for name, x in inputs.items() if isinstance(x, np.ndarray)}
        size = sum(array.nbytes for array in arrays.values())
        if size < 2 * parts.LEAST_BYTES or len(arrays) < len(inputs):
            return [inputs]
        count = self._count_parts(tuple([(n, x.shape) for n, x in arrays.items()]), size, names)
        if count == 1:
            return [inputs]
        columns = [np.split(array, count) for array in arrays.values()]
        return [dict(zip(arrays, row, strict=True)) for row in zip(*columns, strict=True)]

    def _twin(self, pictures: Pictures, names: Sequence[str]) -> tuple[ExecutionContext, Inputs]:
        """The context of a net that begins with the preparation, and its inputs."""
        preparation, *arrays = pictures
        if preparation not in self._for_images:
            net, layer = self.net, functools.partial(_Prepare, preparation)
            twin = net.replica(net.compiler, _taking_bytes(net, preparation), {_PREPARE: layer})
            twin.keep(names)
            twin.blobs[_BATCH_BLOBS[0]].data_memory.dtype = "uint8"
            self._for_images[preparation] = context = ExecutionContext(twin, self._is_sealed)
            context._last = self._last
        inputs = {name: x for name, x in zip(_BATCH_BLOBS, arrays, strict=True) if x is not None}
        return self._for_images[preparation], inputs


def _rounded_inputs(net: Net) -> set[str]:
    """The inputs that are read only by convolutions, which in fp16 begin by rounding them."""
    exact: set[str] = set()
    for wired in net.layers:
        definition = wired.layer.definition
        if definition.type != "Convolution" or definition.convolution_param.group > 1:
            exact.update(blob.name for blob in wired.bottoms)
    return set(net.inputs) - exact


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
