"""Sharing a forward's time among OpenCV's layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from recaffe.backends.base import Timing
from recaffe.dnn.layer import Layer
from recaffe.net.net import Net
from recaffe.net.plans.credit import without_leftovers

_PASSES = 3


def timed_launches(net: Net, one_pass: Callable[[], object], count: int = _PASSES) -> list[Timing]:
    timings: list[Timing] = []
    net.runner.timings = timings
    try:
        for _ in range(count):
            one_pass()
    finally:
        net.runner.timings = None
    return timings


def shares_of(net: Net, layers: Sequence[Layer], timings: Sequence[Timing]) -> NDArray[np.float64]:
    """Each layer's part of the whole. As in OpenCV, a fused kernel counts for its first layer."""
    listed = {layer.definition.name: i for i, layer in enumerate(layers) if not layer.region}
    # An engine layer that OpenCV does not list works for the next one that it does.
    owners, owner = {}, len(layers) - 1
    for wired in reversed(net.layers):
        owners[wired.name] = owner = listed.get(wired.name, owner)
    seconds = np.zeros(len(layers))
    for timing in without_leftovers(timings):
        if timing.origins:
            seconds[owners[timing.origins[0].layer]] += timing.seconds
    return seconds / float(seconds.sum() or 1)
