"""A net of one layer, in recaffe or real Caffe. Keeps to Python 3.8."""

from __future__ import annotations

import functools
import importlib
import signal
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from benchmarks.worker import Step

caffe: Any = importlib.import_module("caffe")
# A row that takes longer ends its worker, and counts as a failure.
MOST_SECONDS = 12


def _noise(shape: Any, random: Any, classes: int = 0) -> Any:
    """A short random pattern, repeated: drawing millions of values would take longest of all."""
    pattern = random.randint(classes, size=65521) if classes else random.uniform(0.1, 1, 65521)
    return np.resize(pattern.astype(np.float32), tuple(shape))


def _put(blob: Any, part: str, values: Any) -> None:
    """As an earlier layer would. recaffe copies in, on every pass, what a script has viewed."""
    if hasattr(blob, "data_memory"):
        getattr(blob, f"{part}_memory").assign(values)
    else:
        getattr(blob, part)[...] = values


def _get(blob: Any, part: str) -> Any:
    if hasattr(blob, "data_memory"):
        return getattr(blob, f"{part}_memory").copy(blob.shape)
    return getattr(blob, part).copy()


@functools.lru_cache(maxsize=1)
def _filled_net(definition: str, classes: tuple[int, ...]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "layer.prototxt"
        path.write_text(definition)
        net = caffe.Net(str(path), caffe.TRAIN)
    random = np.random.RandomState(0)
    for name, count in zip(net.inputs, classes):  # noqa: B905
        _put(net.blobs[name], "data", _noise(net.blobs[name].shape, random, count))
    for weight in net.layers[-1].blobs:
        _put(weight, "data", (_noise(weight.shape, random) - 0.55) / 8)
    return net


def passes(definition: str = "", classes: tuple[int, ...] = (), backward: bool = False) -> Step:
    """The forward pass or, with `backward`, all that a solver's iteration asks of the layer.

    Blobs stay where they are between calls, as they do inside a net. The first call returns what
    is to be compared: the first top, or the gradient of the first weight or else the first bottom.
    """
    if not definition:
        return lambda: 0
    if hasattr(signal, "alarm"):
        signal.alarm(MOST_SECONDS)
    net = _filled_net(definition, tuple(classes))
    last, is_first = len(net.layers) - 1, True
    if backward:
        for name in net.outputs:
            _put(net.blobs[name], "diff", _noise(net.blobs[name].shape, np.random.RandomState(1)))

    def step() -> Any:
        nonlocal is_first
        net._forward(0, last)
        if backward:
            net.clear_param_diffs()
            net._backward(last, 0)
        elif hasattr(net, "device"):
            net._net.backend.synchronize()
        if not is_first:
            return 0
        is_first = False
        if hasattr(signal, "alarm"):
            signal.alarm(0)
        if backward:
            return _get([*net.layers[-1].blobs, *net.blobs.values()][0], "diff")
        return _get(net.blobs[min(net.outputs)], "data") if net.outputs else 1

    return step
