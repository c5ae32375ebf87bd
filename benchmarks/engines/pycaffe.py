"""recaffe or real Caffe, whichever `import caffe` finds. Keeps to Python 3.8."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from benchmarks.worker import Step

caffe: Any = importlib.import_module("caffe")


def infer(model: str, weights: str, data: str, **options: str) -> Step:
    net = caffe.Net(model, caffe.TEST, weights=weights, **options)
    images = np.load(data)

    def step() -> Any:
        net.blobs["data"].data[...] = images
        return net.forward()["prob"].copy()

    return step


def train(solver: str, data: str, label: str, **options: str) -> Step:
    trainer = caffe.get_solver(solver, **options)
    images, labels = np.load(data), np.load(label)

    def step() -> float:
        trainer.net.blobs["data"].data[...] = images
        trainer.net.blobs["label"].data[...] = labels
        trainer.step(1)
        return float(trainer.net.blobs["loss"].data)

    return step


def pyramid_sizes(seen: set[tuple[int, int]]) -> list[tuple[int, int]]:
    """MTCNN's levels for a VGA image and 20-pixel faces, each widened until it is a new size."""
    sizes = []
    height, width = 288.0 + len(seen) % 37, 384.0
    while height >= 12:
        size = round(height), round(width)
        while size in seen:
            size = size[0], size[1] + 1
        seen.add(size)
        sizes.append(size)
        height, width = height * 0.709, width * 0.709
    return sizes


def pyramid(model: str, weights: str, images: int) -> Step:
    """Each call scores the pyramids of `images` images, and no size ever comes twice."""
    net = caffe.Net(model, caffe.TEST, weights=weights)
    pixels = np.random.RandomState(0).uniform(-1, 1, (1, 3, 512, 1024)).astype(np.float32)
    seen: set[tuple[int, int]] = set()

    def step() -> Any:
        outputs = []
        for height, width in [size for _ in range(images) for size in pyramid_sizes(seen)]:
            net.blobs["data"].reshape(1, 3, height, width)
            net.blobs["data"].data[...] = pixels[..., :height, :width]
            outputs += [blob.flatten() for _, blob in sorted(net.forward().items())]
        return np.concatenate(outputs)

    return step
