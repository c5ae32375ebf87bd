"""YOLOv3 heads to time post-processing on, and its plain, vectorised NumPy version."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from benchmarks.detection_models import NANO

Array = NDArray[Any]
Pairs = Sequence[tuple[float, float]]


def generated_heads(objects: int = 40, seed: int = 0) -> list[Array]:
    """(255, 13, 13), 26 and 52. Each object stirs the anchors of a cell and of its neighbour."""
    random = np.random.default_rng(seed)
    heads = [random.normal(-7, 1.2, (3, 85, side, side)) for side in (13, 26, 52)]
    for head in heads:
        head[:, :4] = random.normal(0, 0.5, head[:, :4].shape)
    for _ in range(objects):
        head = heads[random.integers(3)]
        row, column = random.integers(head.shape[2] - 1, size=2)
        for value in (4, 5 + random.integers(80)):
            head[:, value, row, column : column + 2] = random.normal(2, 1.5, (3, 2))
    return [head.reshape(255, *head.shape[2:]).astype(np.float32) for head in heads]


def trained_heads(corpus: Path) -> list[Array]:
    """The Nano model's (75, 10, 10) and (75, 20, 20), for a letterboxed photograph."""
    import cv2

    image = cv2.resize(cv2.imread(str(corpus / NANO.image)), (320, 240))
    boxed = np.pad(image, ((40, 40), (0, 0), (0, 0)), constant_values=128)
    net = cv2.dnn.readNet(*map(str, NANO.files(corpus)))
    net.setInput(cv2.dnn.blobFromImage(boxed, NANO.scale, swapRB=True))
    return [head[0] for head in net.forward(["conv_68", "conv_78"])]


def quantized(heads: Sequence[Array], dtype: str) -> tuple[list[Array], Pairs]:
    """Each head over its own range, with its (scale, zero point)."""
    if dtype == "float32":
        return list(heads), [(1, 0)] * len(heads)
    limits, stored, pairs = np.iinfo(dtype), [], []
    for head in heads:
        scale = float(np.ptp(head)) / 255
        zero = limits.min - round(float(head.min()) / scale)
        stored.append((np.rint(head / scale) + zero).clip(limits.min, limits.max).astype(dtype))
        pairs.append((scale, zero))
    return stored, pairs


def plain_decode(
    heads: Sequence[Array],
    image_size: Sequence[int],
    pairs: Pairs,
    anchors: ArrayLike,
    confidence: float = 0.25,
    nms: float = 0.45,
) -> Array:
    """Rows of (left, top, right, bottom, score, class), from heads that come coarsest first."""
    net = np.float32(heads[0].shape[:0:-1]) * 32
    shares = np.asarray(anchors, np.float32).reshape(len(heads), -1, 2, 1, 1)[::-1]
    tables = []
    for head, (scale, zero), own in zip(heads, pairs, shares, strict=True):
        _, rows, columns = head.shape
        real = ((head.astype(np.float32) - zero) * scale).reshape(len(own), -1, rows, columns)
        chances = 1 / (1 + np.exp(-real))
        centres = (chances[:, :2] + np.indices((rows, columns), np.float32)[::-1]) * (
            net[0] / columns
        )
        halves = np.exp(real[:, 2:4]) * own / 2
        boxes = np.concatenate([centres - halves, centres + halves], axis=1)
        scores = (chances[:, 5:] * chances[:, 4:5]).transpose(0, 2, 3, 1)
        a, y, x, label = np.unravel_index(np.flatnonzero(scores > confidence), scores.shape)
        columns = boxes[a, :, y, x], scores[a, y, x, label], label.astype(np.float32)
        tables.append(np.column_stack(columns))
    found = np.concatenate(tables)
    found = found[np.argsort(-found[:, 4], kind="stable")]

    kept, waiting = [], np.arange(len(found))
    areas = (found[:, 2] - found[:, 0]) * (found[:, 3] - found[:, 1])
    while len(waiting):
        kept.append(waiting[0])
        best, rest = found[waiting[0]], found[waiting[1:]]
        sides = np.minimum(best[2:4], rest[:, 2:4]) - np.maximum(best[:2], rest[:, :2])
        shared = np.maximum(sides[:, 0], 0) * np.maximum(sides[:, 1], 0)
        overlap = shared / (areas[waiting[0]] + areas[waiting[1:]] - shared)
        waiting = waiting[1:][(overlap <= nms) | (rest[:, 5] != best[5])]
    found = found[kept]

    image = np.array(image_size[::-1])
    shown = np.minimum(net, image * net[::-1] // image[::-1])
    points = (found[:, :4].reshape(-1, 2, 2) - (net - shown) // 2) * (image / shown)
    found[:, :4] = points.clip(0, image).reshape(-1, 4)
    return found
