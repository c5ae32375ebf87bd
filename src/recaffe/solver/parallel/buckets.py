"""Grouping the weights' gradients into buffers that can leave while backward is still running."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from recaffe.graph.views import View, dense_strides
from recaffe.net.blobs.blob import Blob
from recaffe.net.net import Net
from recaffe.net.wiring.wired_layer import WiredLayer

# In elements. A smaller exchange costs less than cutting backward in two does.
SMALLEST_BUCKET = 1 << 19
# In elements. Devices want an array to start on a round address.
_ALIGNMENT = 256


class Bucket(NamedTuple):
    """Once backward has run from layer `last` to `first`, these weights' diffs are complete."""

    last: int
    first: int
    view: View
    # Each weight's diff is a window on `view`, so sending them copies nothing.
    windows: dict[Blob, View]


def make_buckets(net: Net, weights: Sequence[Blob], overlap: bool) -> list[Bucket]:
    """Group the weights' gradients for exchange, in backward's order.

    Each bucket takes half of what is left, since nothing hides the last one.
    """
    first_users = {w.diff_memory: wired for wired in net.layers[::-1] for w in wired.weights}
    by_layer: dict[WiredLayer, list[Blob]] = {}
    for weight in weights:
        by_layer.setdefault(first_users[weight.diff_memory], []).append(weight)
    cuts = _clean_cuts(net.layers) if overlap else set()
    buckets, last = [], len(net.layers) - 1
    members: list[Blob] = []
    left, size = sum(weight.count for weight in weights), 0
    for wired in reversed(net.layers):
        for weight in by_layer.get(wired, ()):
            members.append(weight)
            left, size = left - weight.count, size + weight.count
        is_worth_it = size >= max(left, SMALLEST_BUCKET) and left
        if wired.index == 0 or (is_worth_it and wired.index in cuts):
            buckets.append(Bucket(last, wired.index, *_house(net, members)))
            last, members, size = wired.index - 1, [], 0
    return buckets


def _clean_cuts(layers: Sequence[WiredLayer]) -> set[int]:
    """The layers before which no in-place chain is under way."""
    cuts = set(range(len(layers)))
    makers: dict[Blob, int] = {}
    for wired in layers:
        for top in wired.tops:
            cuts.difference_update(range(makers.setdefault(top, wired.index) + 1, wired.index + 1))
    return cuts


def _house(net: Net, weights: Sequence[Blob]) -> tuple[View, dict[Blob, View]]:
    sizes = [-(-weight.count // _ALIGNMENT) * _ALIGNMENT for weight in weights]
    whole = net.backend.empty((sum(sizes),))
    # The gaps are sent too, and must not hold NaNs or subnormal numbers.
    net.backend.upload(whole, np.zeros(whole.shape, np.float32))
    offset, windows = whole.offset, {}
    for weight, size in zip(weights, sizes, strict=True):
        windows[weight] = View(whole.memory, offset, weight.shape, dense_strides(weight.shape))
        weight.diff_memory.live_in(windows[weight])
        offset += size
    return whole, windows
