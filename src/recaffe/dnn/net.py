"""A net with OpenCV's methods."""

from __future__ import annotations

import dataclasses
import functools
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from recaffe.backends.base import Options
from recaffe.dnn.blobs import scalar
from recaffe.dnn.description import Description
from recaffe.dnn.importers.base import Imported
from recaffe.dnn.layer import Layer
from recaffe.dnn.opencv import catchable_methods
from recaffe.dnn.profile import shares_of, timed_launches
from recaffe.dnn.targets import device_and_precision
from recaffe.dnn.weights import Array
from recaffe.errors import UsageError
from recaffe.runtime.context import ExecutionContext
from recaffe.vision.normalize import normalize


class _Forward(NamedTuple):
    """The blobs that a forward computed, and its nanoseconds in the engine and in each head."""

    blobs: tuple[str, ...]
    nanoseconds: int
    in_regions: dict[Layer, int]


@catchable_methods
class Net(Description):
    """A net with the interface of `cv2.dnn.Net`, made by the `readNet` functions.

    Results are copies. As in OpenCV, the first forward makes the engine. Until then a script may
    register layers, set weights, and give inputs of any shape.
    """

    def __init__(self, imported: Imported | None = None) -> None:
        # A script may change this net's weights and its device, so the context is not shared.
        self._context: ExecutionContext | None = None
        self._device: str | None = None
        self._options = Options()
        # The inputs that have been set, with their values while there is no engine.
        self._given: dict[str, Array | None] = {}
        self._last: _Forward | None = None
        self._shares: tuple[Hashable, NDArray[np.float64]] | None = None
        # For an ONNX model, what makes OpenCV's own net of it.
        self.in_opencv: Callable[[], Any] | None = None
        super().__init__(imported)

    def _describe(self, imported: Imported) -> None:
        self._start_afresh()
        super()._describe(imported)
        # Weak, so that dropping the net frees its memory at once.
        start_afresh = weakref.WeakMethod(self._start_afresh)
        for layer in self._layers:
            layer.on_new_weights = lambda: (start_afresh() or _nothing)()

    def setPreferableBackend(self, backendId: int) -> None:
        """Does nothing: the target alone chooses the device."""

    def setPreferableTarget(self, targetId: int) -> None:
        """Run on the first GPU of that kind, in the target's precision, or else on the CPU."""
        device, precision = device_and_precision(targetId)
        self._use(device, dataclasses.replace(self._options, precision=precision))
        for layer in self._layers:
            layer.preferableTarget = targetId

    def enableFusion(self, fusion: bool) -> None:
        """Does nothing: every layer's result can be had either way."""

    def enableWinograd(self, useWinograd: bool) -> None:
        """Does nothing: the engine chooses each convolution's method."""

    def setInput(
        self,
        blob: ArrayLike,
        name: str = "",
        scalefactor: float = 1.0,
        mean: ArrayLike | None = None,
    ) -> None:
        """The input of this name, or the first, becomes (blob - mean) * scalefactor."""
        name, values = self._input(name), np.asarray(blob)
        if values.dtype.kind not in "buif":
            raise UsageError(f"an input is an array of numbers, not {type(blob).__name__}")
        values, offsets = np.asarray(values, np.float32, order="C"), None
        if mean is not None and any(means := scalar(mean)):
            if values.ndim != 4 or values.shape[1] > 4:
                raise UsageError(f"a mean is for images of up to 4 channels, not {values.shape}")
            offsets = np.array(means[: values.shape[1]], np.float32)[:, None, None]
        if offsets is not None or scalefactor != 1:
            values = normalize(values, offsets, np.float32(scalefactor))
        if not self._imported.suits({name: values.shape}):
            self._start_afresh()
        if self._context:
            self._context.send({name: values})
        self._given[name] = None if self._context else values.copy()

    def forward(
        self, outputName: Any = None, outBlobNames: Any = None, *, outputBlobs: Any = ...
    ) -> Any:
        """`([outputName])` gives a layer's result, by default the last layer's.

        `(outBlobNames)` gives a tuple with that of each of these layers, and
        `(outputBlobs, outputName)` a tuple of all the results of one.
        """
        for names in (outBlobNames, outputName):
            if names is not None and not isinstance(names, str) and any(map(_is_name, names)):
                return tuple(tops[0] for tops in self._compute(names, first_only=True))
        name = next(filter(_is_name, (outBlobNames, outputName)), "") or self._layers[-1].name
        if outputBlobs is not ... or _is_name(outBlobNames) or isinstance(outputName, list | tuple):
            return self._compute([name], first_only=False)[0]
        return self._compute([name], first_only=True)[0][0]

    def forwardAndRetrieve(self, outBlobNames: Sequence[str]) -> tuple[tuple[Array, ...], ...]:
        """All the results of each of these layers."""
        return self._compute(outBlobNames, first_only=False)

    def getPerfProfile(self) -> tuple[int, NDArray[np.float64]]:
        """The last forward's nanoseconds, and each layer's part of them.

        Timing every kernel would slow every forward. So the first call for a size of input runs
        the net again to measure the layers' shares, and later calls use those.
        """
        if self._last is None or self._context is None:
            return 0, np.zeros(len(self._layers) - 1)
        context, last, engine = self._context, self._last, self._context.net
        key = last.blobs, tuple(engine.blobs[name].shape for name in engine.inputs)
        if self._shares is None or self._shares[0] != key:
            # Another engine, so that what this one's layers remember stays as it is.
            if any(wired.is_stateful for wired in engine.layers):
                inputs = {name: engine.blobs[name].read() for name in engine.inputs}
                context = ExecutionContext(engine.replica(engine.compiler))
                context.run(inputs, last.blobs)
            timings = timed_launches(context.net, functools.partial(context.compute, last.blobs))
            self._shares = key, shares_of(context.net, self._imported.layers, timings)
        times = self._shares[1] * last.nanoseconds
        times += [last.in_regions.get(layer, 0) for layer in self._imported.layers]
        return last.nanoseconds + sum(last.in_regions.values()), times

    def _compute(self, names: Sequence[str], first_only: bool) -> tuple[tuple[Array, ...], ...]:
        if not self._given or self.empty():
            raise UsageError(f"{self._origin}: read a net and call setInput before forward")
        if not len(names):
            raise UsageError("forward needs the name of at least one layer")
        context = self._context or self._start()
        layers = [self.getLayer(name) for name in names]
        tops = [layer.tops[:1] if first_only else layer.tops for layer in layers]
        blobs, started = tuple(name for own in tops for name in own), time.perf_counter_ns()
        values = context.compute(blobs)
        if not self._imported.has_vectors:
            values |= {name: x.reshape(-1, 1) for name, x in values.items() if x.ndim < 2}
        last, results = _Forward(blobs, time.perf_counter_ns() - started, {}), []
        for layer, own in zip(layers, tops, strict=True):
            arrays = tuple(values[name] for name in own)
            if layer.region:
                started = time.perf_counter_ns()
                arrays = (layer.region(arrays[0], context.net.blobs[self._input("")].shape),)
                last.in_regions[layer] = time.perf_counter_ns() - started
            results.append(arrays)
        self._last = last
        return tuple(results)

    def _start(self) -> ExecutionContext:
        given = {name: array for name, array in self._given.items() if array is not None}
        shapes = {name: array.shape for name, array in given.items()}
        engine = self._open(shapes, self._device, self._options)
        self._imported.weights.load_into(engine)
        self._context = ExecutionContext(engine)
        self._context.send(given)
        self._given = dict.fromkeys(given)
        return self._context

    def _use(self, device: str | None, options: Options) -> None:
        # Scripts set the target for every frame.
        if (device, options) != (self._device, self._options):
            self._device, self._options = device, options
            self._start_afresh()

    def _start_afresh(self) -> None:
        """Drop the engine, and keep its inputs for the next."""
        if self._context:
            self._given = {name: self._context.net.blobs[name].read() for name in self._given}
        self._context = self._last = self._shares = None


def _is_name(value: Any) -> bool:
    return isinstance(value, str)


def _nothing() -> None:
    pass
