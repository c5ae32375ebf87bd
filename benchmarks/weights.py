"""Seeded inputs and weights under which the benchmark nets behave like trained ones."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks import nets
from recaffe.formats.caffe.schema import pb
from recaffe.formats.caffe.weights import write_weights

Array = NDArray[np.float32]
Weights = dict[str, list[Array]]


def random_input(shape: nets.Shape, seed: int = 0) -> Array:
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def random_labels(net: list[nets.Layer], seed: int = 0) -> Array:
    classes = net[-2].shape[1]
    return np.random.default_rng(seed).integers(0, classes, nets.label_shape(net)).astype("f4")


def random_weights(name: str, seed: int = 0, size: int | None = None) -> Weights:
    """Each layer's blobs in Caffe's order and layout.

    BatchNorm holds the statistics of what really reaches it from a `random_input` of this `size`.
    """
    net = nets.layers(name, train=False, size=size)
    rng = np.random.default_rng([seed, 1])

    def uniform(shape: nets.Shape, centre: float, radius: float) -> Array:
        values = rng.random(shape, dtype=np.float32)
        values *= 2 * radius
        values += centre - radius
        return values

    weights: Weights = {}
    for layer in net:
        if layer.type == "Scale" and layer.parameters:
            # A positive shift keeps deep nets from amplifying rounding errors chaotically.
            weights[layer.name] = [uniform(layer.parameters[0], c, 0.2) for c in (0.6, 0.4)]
        elif layer.multiply_adds:
            kernel, *bias = layer.parameters
            weights[layer.name] = [uniform(kernel, 0, math.sqrt(6 / math.prod(kernel[1:])))]
            weights[layer.name] += [uniform(shape, 0, 0.1) for shape in bias]
    last_norm = max((i for i, layer in enumerate(net) if layer.type == "BatchNorm"), default=0)
    if not last_norm and net[-1].type == "Softmax":
        weights[net[-2].name][0] *= 0.25  # A saturated softmax would hide errors in the scores.
    blobs = {"data": random_input(net[0].shape, seed + 1)}
    for layer in net[1 : last_norm + 1]:
        bottoms = [blobs[bottom] for bottom in layer.bottoms]
        if layer.type == "BatchNorm":
            samples = bottoms[0].reshape(layer.shape[1], -1)
            weights[layer.name] = [samples.mean(1), samples.var(1), np.ones(1, np.float32)]
        blobs[layer.top] = _forward(layer, bottoms, weights.get(layer.name, []))
    return weights


def write_caffemodel(path: Path, weights: Weights) -> None:
    layers = [(pb.LayerParameter(name=name), blobs, None) for name, blobs in weights.items()]
    write_weights(path, "random", layers)


def _forward(layer: nets.Layer, bottoms: list[Array], blobs: list[Array]) -> Any:
    """One sample through any of the layers that come before a BatchNorm."""
    x = bottoms[0]
    per_channel = (-1, *[1] * (x.ndim - 2))
    match layer.type:
        case "BatchNorm":
            return (x - blobs[0].reshape(per_channel)) / np.sqrt(blobs[1] + 1e-5).reshape(
                per_channel
            )
        case "Scale":
            return x * blobs[0].reshape(per_channel) + blobs[1].reshape(per_channel)
        case "ReLU":
            return np.maximum(x, 0)
        case "Eltwise":
            return x + bottoms[1]
        case "Concat":
            return np.concatenate(bottoms, axis=1)
        case "Pooling":
            padded = _padded(layer, x, -np.inf)
            return np.max([padded[where] for _, where in _taps(layer, layer.shape)], axis=0)
        case "Convolution":
            groups, padded = layer.settings.get("group", 1), _padded(layer, x, 0)
            kernel = blobs[0].reshape(groups, -1, *blobs[0].shape[1:])
            y = sum(
                kernel[tap].copy() @ padded[where].reshape(groups, kernel.shape[2], -1)
                for tap, where in _taps(layer, layer.shape)
            )
            return np.reshape(y, layer.shape)
        case "Deconvolution":
            top = np.zeros(layer.shape, np.float32)
            for tap, where in _taps(layer, x.shape):
                top[where] += np.tensordot(blobs[0][tap], x[0], (0, 0))
            return top
    raise NotImplementedError(layer.type)


def _padded(layer: nets.Layer, x: Array, value: float) -> Array:
    # The extra stride is room for pooling's last window, which may overhang.
    _, stride, pad = layer.window
    return np.pad(x, [(0, 0)] * 2 + [(pad, pad + stride)] * (x.ndim - 2), constant_values=value)


def _taps(layer: nets.Layer, strided: nets.Shape) -> Iterator[tuple[Any, Any]]:
    """For each kernel position, its index in the weights and the elements that it touches."""
    kernel, stride, _ = layer.window
    space = strided[2:]
    for tap in np.ndindex(*[kernel] * len(space)):
        where = (slice(t, t + stride * n, stride) for t, n in zip(tap, space, strict=True))
        yield (..., *tap), (..., *where)
