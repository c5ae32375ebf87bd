"""Caffe's debug_info lines: the mean magnitude of what each layer has just written."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import numpy as np

from recaffe.net.blob import Blob
from recaffe.net.cell import Cell
from recaffe.net.site import Site

logger = logging.getLogger(__name__)


def log_forward(site: Site) -> None:
    for blob in site.tops:
        _log("Forward", site, f"top blob {blob.name} data", blob, blob.data_cell)
    specs = site.layer.definition.param
    for index, blob in enumerate(site.weights):
        name = specs[index].name if index < len(specs) else ""
        _log("Forward", site, f"param blob {name or index} data", blob, blob.data_cell)


def log_backward(site: Site) -> None:
    for blob, has_gradient in zip(site.bottoms, site.bottom_gradients, strict=True):
        if has_gradient:
            _log("Backward", site, f"bottom blob {blob.name} diff", blob, blob.diff_cell)
    for index, blob in enumerate(site.weights):
        if site.weight_gradients[index]:
            _log("Backward", site, f"param blob {index} diff", blob, blob.diff_cell)


def log_norms(sites: Sequence[Site]) -> None:
    weights = {blob.diff_cell: blob for site in sites for blob in site.weights}.values()
    l1, squares = np.zeros(2), np.zeros(2)
    for blob in weights:
        for side, cell in enumerate((blob.data_cell, blob.diff_cell)):
            values = cell.peek(blob.shape).astype(np.float64)
            l1[side] += np.abs(values).sum()
            squares[side] += np.square(values).sum()
    logger.info(
        "    [Backward] All net params (data, diff): L1 norm = (%g, %g); L2 norm = (%g, %g)",
        *l1,
        *np.sqrt(squares),
    )


def _log(stage: str, site: Site, what: str, blob: Blob, cell: Cell) -> None:
    mean = np.abs(cell.peek(blob.shape)).sum(dtype=np.float64) / max(blob.count, 1)
    logger.info("    [%s] Layer %s, %s: %g", stage, site.name, what, mean)
