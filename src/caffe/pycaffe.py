"""pycaffe's Net."""

from __future__ import annotations

import logging
import os
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from caffe._parallel import NCCL
from caffe._process import chosen_device
from recaffe.backends.base import Options
from recaffe.errors import ShapeError, UsageError, suggestion
from recaffe.formats.files import PathLike
from recaffe.layers.python import BlobVec, Layer, Python
from recaffe.net import net as engine
from recaffe.net.blobs.blob import Blob
from recaffe.net.wiring.wired_layer import WiredLayer, errors_at

__all__ = ["Blob", "Layer", "Net"]

logger = logging.getLogger("recaffe.pycaffe")

Arrays = dict[str, NDArray[np.float32]]
_Net = TypeVar("_Net", bound="Net")
# Scripts from Python 2 encode their paths, and pycaffe takes them so.
_PATHS = str, bytes, os.PathLike
_CALL = "call Net(definition, caffe.TEST, weights=file)"


class UnknownLayerError(UsageError, ValueError):
    """A `start` or `end` that names no layer. A ValueError, as in pycaffe."""


class UnknownBlobError(UsageError, KeyError):
    """A name that is no blob's. A KeyError, as in pycaffe."""

    __str__ = UsageError.__str__  # KeyError's would quote the message.


class ArrayShapeError(ShapeError, ValueError):
    """An array that does not fit its blob. A ValueError, as in pycaffe."""


class Net:
    """A net to run from Python, with its blobs, layers and weights by name.

    Call `Net(definition, phase, weights=file)`, or in the old order `Net(definition, file, phase)`.
    The net stays on the device that it was made on until `to` moves it.
    """

    def __init__(
        self,
        network_file: PathLike,
        phase: int | PathLike,
        level: int | None = None,
        stages: Iterable[str] | None = None,
        weights: PathLike | None = None,
        *,
        device: str | None = None,
        precision: str = "float32",
        calibration: PathLike | None = None,
    ) -> None:
        if isinstance(phase, _PATHS) and level is not None:
            weights, phase, level = phase, level, None
        if isinstance(phase, _PATHS) or phase not in (0, 1):
            raise UsageError(f"the phase is caffe.TRAIN or caffe.TEST, not {phase!r}; {_CALL}")
        if isinstance(level, _PATHS):
            raise UsageError(f"the level is a number, not {level!r}; {_CALL}")
        network_file = os.fsdecode(network_file)
        stages = [stages] if isinstance(stages, str) else list(stages or ())
        device = device or chosen_device()
        where: Any = {"device": device, "options": Options(precision), "calibration": calibration}
        self._wrap(engine.Net(network_file, phase, level or 0, stages, **where))
        if weights is not None:
            self.copy_from(weights)
        self._may_lack_weights = weights is None

    @classmethod
    def _over(cls, net: engine.Net) -> Net:
        wrapper = cls.__new__(cls)
        wrapper._wrap(net)
        return wrapper

    def _wrap(self, net: engine.Net) -> None:
        self._net, self._may_lack_weights, self._has_explained_zeros = net, False, False
        layers = net.layers
        self._layer_names = [wired.name for wired in layers]
        self._blob_names = list(net.blobs)
        self.name = net.name
        self.inputs, self.outputs = list(net.inputs), list(net.outputs)
        self.blobs = OrderedDict(net.blobs)
        self.layers = [_layer_of(wired) for wired in layers]
        self.layer_dict = OrderedDict(zip(self._layer_names, self.layers, strict=True))
        self.params = OrderedDict(
            (name, layer.blobs)
            for name, layer in zip(self._layer_names, self.layers, strict=True)
            if layer.blobs
        )
        self.top_names = OrderedDict((s.name, list(s.layer.definition.top)) for s in layers)
        self.bottom_names = OrderedDict((s.name, [b.name for b in s.bottoms]) for s in layers)
        weights = {b: w for s in layers for b, w in zip(s.tops, s.loss_weights, strict=True)}
        self.blob_loss_weights = OrderedDict((n, weights[b]) for n, b in net.blobs.items())
        # Private in pycaffe, but scripts use them.
        self._blobs = list(self.blobs.values())
        self._blob_loss_weights = list(self.blob_loss_weights.values())
        self._inputs, self._outputs = self._blob_ids(self.inputs), self._blob_ids(self.outputs)

    def _blob_ids(self, names: Iterable[str]) -> list[int]:
        return [self._blob_names.index(name) for name in names]

    def _top_ids(self, layer: int) -> list[int]:
        return self._blob_ids(self.top_names[self._layer_names[layer]])

    def _bottom_ids(self, layer: int) -> list[int]:
        return self._blob_ids(self.bottom_names[self._layer_names[layer]])

    def __reduce__(self) -> NoReturn:
        raise TypeError("a net cannot be pickled or copied; make another from the same files")

    def __repr__(self) -> str:
        return repr(self._net)

    def _repr_html_(self) -> str:
        return self._net._repr_html_()

    @property
    def device(self) -> str:
        return self._net.backend.name

    def to(self: _Net, device: str) -> _Net:
        """Move to another device, with the weights and all that the blobs hold."""
        self._net.move_to(device)
        return self

    def forward(
        self,
        blobs: Sequence[str] | None = None,
        start: str | None = None,
        end: str | None = None,
        **inputs: ArrayLike,
    ) -> Arrays:
        """Run layers `start` to `end`, inclusive, and return views of the outputs and `blobs`.

        Keywords give all the inputs, or none.
        """
        net = self._net
        first = 0 if start is None else self._layer_index(start)
        last = None if end is None else self._layer_index(end)
        extras = () if blobs is None else self._known_blobs(blobs, self.inputs)
        if inputs:
            for blob, array in self._batch_for(self.inputs, inputs, "inputs"):
                blob.data[...] = array
        if self._may_lack_weights:
            self._warn_of_zero_weights()
        net.forward(first, last)
        net.raise_faults()
        names = self.outputs if end is None else self.top_names[end]
        return {name: net.blobs[name].data for name in (*names, *extras)}

    def backward(
        self,
        diffs: Sequence[str] | None = None,
        start: str | None = None,
        end: str | None = None,
        **outputs: ArrayLike,
    ) -> Arrays:
        """Run from layer `start` back to `end`, and return the diffs of the inputs and `diffs`.

        Keywords give the diffs of all the outputs, or none.
        """
        last = len(self.layers) - 1 if start is None else self._layer_index(start)
        first = 0 if end is None else self._layer_index(end)
        extras = () if diffs is None else self._known_blobs(diffs, self.outputs)
        if outputs:
            for blob, array in self._batch_for(self.outputs, outputs, "outputs"):
                blob.diff[...] = array
        self._backward(last, first)
        names = self.inputs if end is None else self.bottom_names[end]
        if not self._has_explained_zeros:
            self._explain_zero_gradients(first, last, names, extras, start)
        return {name: self.blobs[name].diff for name in (*names, *extras)}

    def _forward(self, start: int, end: int) -> float:
        self._check_indices(start, end)
        self._net.forward(start, end)
        self._net.raise_faults()
        return self._net.loss(start, end)

    def _backward(self, start: int, end: int) -> None:
        self._check_indices(start, end)
        self._net.backward(start, end)
        self._net.backend.synchronize()

    def forward_all(self, blobs: Sequence[str] | None = None, **inputs: ArrayLike) -> Arrays:
        """`forward` over any number of items, a batch at a time. The results are copies."""
        collected = _Collector()
        for count, batch in self._batches(inputs):
            collected.add(self.forward(blobs, None, None, **batch), count, batch)
        return collected.joined()

    def forward_backward_all(
        self,
        blobs: Sequence[str] | None = None,
        diffs: Sequence[str] | None = None,
        **arrays: ArrayLike,
    ) -> tuple[Arrays, Arrays]:
        """`forward_all` with a `backward` after each batch. Keywords give inputs and top diffs."""
        data, gradients = _Collector(), _Collector()
        for count, batch in self._batches(arrays):
            inputs = {name: batch[name] for name in batch if name not in self.outputs}
            outputs = {name: batch[name] for name in batch if name in self.outputs}
            data.add(self.forward(blobs, None, None, **inputs), count, batch)
            gradients.add(self.backward(diffs, None, None, **outputs), count, batch)
        return data.joined(), gradients.joined()

    def reshape(self) -> None:
        """Carry the inputs' shapes through the net. `forward` does so too."""
        self._net.reshape()

    def clear_param_diffs(self) -> None:
        self._net.clear_weight_diffs()

    def copy_from(self, filename: PathLike) -> None:
        """Load the weights of the layers that the file has under the same names."""
        self._net.load_weights(os.fsdecode(filename))

    def load_hdf5(self, filename: PathLike) -> None:
        self.copy_from(filename)

    def save(self, filename: PathLike) -> None:
        self._net.save_weights(os.fsdecode(filename))

    def save_hdf5(self, filename: PathLike) -> None:
        self._net.save_weights(os.fsdecode(filename), hdf5=True)

    def share_with(self, other: Net) -> None:
        """Use the very weights of the other net's layers of the same names."""
        self._net.share_weights_with(other._net)

    def set_input_arrays(self, data: NDArray[np.float32], labels: NDArray[np.float32]) -> None:
        """Feed the MemoryData layer from these float32 arrays, which are not copied."""
        from recaffe.layers.data.memory import MemoryData

        for wired in self._net.layers:
            if isinstance(wired.layer, MemoryData):
                with errors_at(wired.place):
                    return wired.layer.set_arrays(data, labels)
        raise UsageError(f"{self._net.origin}: set_input_arrays needs a MemoryData layer")

    def before_forward(self, callback: Callable[[int], object]) -> None:
        """Call `callback(index)` before each layer's forward. The layers then run one by one."""
        self._net.runner.watch("before_forward", callback)

    def after_forward(self, callback: Callable[[int], object]) -> None:
        self._net.runner.watch("after_forward", callback)

    def before_backward(self, callback: Callable[[int], object]) -> None:
        self._net.runner.watch("before_backward", callback)

    def after_backward(self, callback: Callable[[int], object] | NCCL) -> None:
        # An NCCL already sends gradients during backward, without running layer by layer.
        if not isinstance(callback, NCCL):
            self._net.runner.watch("after_backward", callback)

    def _warn_of_zero_weights(self) -> None:
        from recaffe.solver.nets import warn_of_zero_weights

        self._may_lack_weights = False
        warn_of_zero_weights(self._net)

    def _explain_zero_gradients(
        self,
        first: int,
        last: int,
        returned: Sequence[str],
        asked: Sequence[str],
        start: str | None,
    ) -> None:
        """Warn, once, of returned diffs that are zero for want of `force_backward`.

        A net that trains is run backward for its weights, so its inputs' zeros are no news.
        """
        net = self._net
        active = [wired for wired in net.layers[first : last + 1] if wired.needs_backward]
        if net.definition.force_backward:
            return
        reached = {*self.outputs}
        for wired in active:
            pairs = zip(wired.bottoms, wired.bottom_gradients, strict=True)
            reached.update(blob.name for blob, gets_gradient in pairs if gets_gradient)
        missed = [name for name in asked if name not in reached]
        is_idle = not active or (start is not None and net.layers[last] not in active)
        if is_idle or (not net.training and reached.isdisjoint(returned)):
            missed += [name for name in returned if name not in reached]
        if missed:
            self._has_explained_zeros = True
            logger.warning(
                "%s: backward gives %s no gradient, since it only goes from a loss to what learns. "
                "Add force_backward: true at the top of the definition.",
                *(net.origin, ", ".join(map(repr, dict.fromkeys(missed)))),
            )

    def _layer_index(self, name: str) -> int:
        if name not in self.layer_dict:
            writers = [layer for layer, tops in self.top_names.items() if name in tops]
            advice = f"; that blob is written by {', '.join(writers)}" if writers else ""
            advice = advice or suggestion(str(name), self.layer_dict)
            raise UnknownLayerError(f"{self._net.origin} has no layer {name!r}{advice}")
        return self._layer_names.index(name)

    def _known_blobs(self, names: Iterable[str], keywords: Sequence[str]) -> list[str]:
        listed = [names] if isinstance(names, str) else list(names)
        for name in listed:
            if not isinstance(name, str):
                example = "=array, ".join(keywords or ["name"])
                raise UsageError(f"give arrays by name, as in ({example}=array)")
            if name not in self.blobs:
                advice = suggestion(str(name), self.blobs)
                raise UnknownBlobError(f"{self._net.origin} has no blob {name!r}{advice}")
        return listed

    def _check_indices(self, *indices: int) -> None:
        if min(indices) < 0 or max(indices) >= len(self.layers):
            raise UsageError(f"layers {indices} are not among the net's {len(self.layers)}")

    def _batch_for(
        self, names: Sequence[str], given: Mapping[str, ArrayLike], what: str
    ) -> list[tuple[Blob, NDArray[Any]]]:
        if given.keys() != set(names):
            raise UsageError(f"the keywords are {list(given)}, but the net's {what} are {names}")
        pairs = [(self.blobs[name], np.asarray(array)) for name, array in given.items()]
        for blob, array in pairs:
            if array.shape[:1] != blob.shape[:1]:
                raise UsageError(
                    f"{blob.name} is given as {array.shape}, which is not a batch of the blob's "
                    f"{blob.shape}; reshape the blob first, or use forward_all"
                )
            if array.shape != blob.shape and not _broadcasts(array.shape, blob.shape):
                raise ArrayShapeError(
                    f"{self._net.origin}: {blob.name} is given as {array.shape}, but the blob is "
                    f"{blob.shape}; put channels before rows and columns, or reshape the blob first"
                )
        return pairs

    def _batches(self, given: Mapping[str, ArrayLike]) -> Iterator[tuple[int, Arrays]]:
        """Each batch, padded with zeros, and how many of its items are real."""
        arrays = {name: np.asarray(array) for name, array in given.items()}
        lengths = {len(array) for array in arrays.values()}
        if len(lengths) != 1 or not arrays.keys() <= self.blobs.keys():
            raise UsageError(f"give arrays of one length as keywords named {self.inputs}")
        size = max(self.blobs[next(iter(arrays))].shape[0], 1)
        (total,) = lengths
        for first in range(0, total, size):
            count = min(size, total - first)
            batch = {name: array[first : first + size] for name, array in arrays.items()}
            if count < size:
                for name, array in batch.items():
                    batch[name] = np.zeros((size, *array.shape[1:]), np.float32)
                    batch[name][:count] = array
            yield count, batch


class _Collector:
    """Joins the results of batches. One without a row for each item is kept whole."""

    def __init__(self) -> None:
        self._parts: dict[str, list[NDArray[np.float32]]] = {}

    def add(self, results: Arrays, count: int, batch: Arrays) -> None:
        size = len(next(iter(batch.values())))
        for name, array in results.items():
            part = array[:count] if array.shape[:1] == (size,) else np.atleast_1d(array)
            self._parts.setdefault(name, []).append(part.copy())

    def joined(self) -> Arrays:
        return {name: np.concatenate(parts) for name, parts in self._parts.items()}


def _broadcasts(shape: Sequence[int], onto: Sequence[int]) -> bool:
    """Whether NumPy assigns an array of this shape to one of that."""
    pairs = zip_longest(reversed(shape), reversed(onto), fillvalue=1)
    return all(size in (1, wanted) for size, wanted in pairs)


def _layer_of(wired: WiredLayer) -> Layer:
    if isinstance(wired.layer, Python):
        instance: Layer = wired.layer.instance
        return instance
    layer = Layer()
    layer.type, layer.blobs = wired.definition.type, BlobVec(wired.weights)
    return layer
