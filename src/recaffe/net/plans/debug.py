"""Caffe's debug_info lines: the mean magnitude of what each layer has just written."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import numpy as np

from recaffe.net.blobs.blob import Blob
from recaffe.net.blobs.synced_memory import SyncedMemory
from recaffe.net.wiring.wired_layer import WiredLayer

logger = logging.getLogger(__name__)


def log_forward(wired: WiredLayer) -> None:
    for blob in wired.tops:
        _log("Forward", wired, f"top blob {blob.name} data", blob, blob.data_memory)
    specs = wired.definition.param
    for index, blob in enumerate(wired.weights):
        name = specs[index].name if index < len(specs) else ""
        _log("Forward", wired, f"param blob {name or index} data", blob, blob.data_memory)


def log_backward(wired: WiredLayer) -> None:
    for blob, has_gradient in zip(wired.bottoms, wired.bottom_gradients, strict=True):
        if has_gradient:
            _log("Backward", wired, f"bottom blob {blob.name} diff", blob, blob.diff_memory)
    for index, blob in enumerate(wired.weights):
        if wired.weight_gradients[index]:
            _log("Backward", wired, f"param blob {index} diff", blob, blob.diff_memory)


def log_norms(layers: Sequence[WiredLayer]) -> None:
    weights = {blob.diff_memory: blob for wired in layers for blob in wired.weights}.values()
    l1, squares = np.zeros(2), np.zeros(2)
    for blob in weights:
        for side, memory in enumerate((blob.data_memory, blob.diff_memory)):
            values = memory.peek(blob.shape).astype(np.float64)
            l1[side] += np.abs(values).sum()
            squares[side] += np.square(values).sum()
    logger.info(
        "    [Backward] All net params (data, diff): L1 norm = (%g, %g); L2 norm = (%g, %g)",
        *l1,
        *np.sqrt(squares),
    )


def _log(stage: str, wired: WiredLayer, what: str, blob: Blob, memory: SyncedMemory) -> None:
    mean = np.abs(memory.peek(blob.shape)).sum(dtype=np.float64) / max(blob.count, 1)
    logger.info("    [%s] Layer %s, %s: %g", stage, wired.name, what, mean)
