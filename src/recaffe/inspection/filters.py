"""A picture of the first convolution's filters."""

from __future__ import annotations

import base64
import io
import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from recaffe.inspection.entry import Entry

_MOST_FILTERS = 256


def filters_picture(entry: Entry, is_rgb: bool) -> str | None:
    """A data URL, if the layer has trained filters for a grey or colour input."""
    source = entry.sources[0] if entry.sources else None
    while source and source[0].sources and not source[0].multiply_adds:
        source = source[0].sources[0]
    if (
        not (entry.wired and entry.is_trained and entry.definition.type == "Convolution")
        or not source
    ):
        return None
    weights = entry.wired.weights[0]
    if source[0].sources or len(weights.shape) != 4 or weights.shape[1] not in (1, 3):
        return None
    filters, file = weights.peek()[:_MOST_FILTERS], io.BytesIO()
    Image.fromarray(mosaic(filters if is_rgb else filters[:, ::-1])).save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def mosaic(weights: NDArray[np.float32]) -> NDArray[np.uint8]:
    """RGBA tiles of RGB filters. Zero is mid grey, and each filter fills the range by itself."""
    count, _, height, width = weights.shape
    weights = np.nan_to_num(weights)
    peaks = np.abs(weights).max((1, 2, 3), keepdims=True)
    levels = np.rint(127.5 + 127.5 * (weights / np.where(peaks > 0, peaks, 1)))
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    tiles = np.zeros((rows * columns, height + 1, width + 1, 4), np.uint8)
    tiles[:count, :-1, :-1, :3] = levels.transpose(0, 2, 3, 1)
    tiles[:count, :-1, :-1, 3] = 255
    grid = tiles.reshape(rows, columns, height + 1, width + 1, 4).swapaxes(1, 2)
    return grid.reshape(rows * (height + 1), columns * (width + 1), 4)[:-1, :-1]
