"""Watching what enters a net's convolutions and products."""

from __future__ import annotations

import logging
import math

from recaffe.convert.quantize.histogram import Histogram
from recaffe.errors import DivergenceError, UsageError
from recaffe.formats.calibration import Range
from recaffe.net.calibration import quantizable
from recaffe.net.net import Net

logger = logging.getLogger(__name__)


class Observer:
    def __init__(self, net: Net) -> None:
        self._net, self._layers = net, quantizable(net.layers)
        if not self._layers:
            raise UsageError(f"{net.origin} has no convolution or InnerProduct to run in int8.")
        self._histograms = {wired.name: Histogram() for wired in self._layers}

    def forward(self) -> None:
        """Run one batch, pausing before each layer: an in-place one may replace its input."""
        first = 0
        for wired in self._layers:
            self._net.forward(first, wired.index - 1)
            first = wired.index
            histogram = self._histograms[wired.name]
            for blob in wired.bottoms:
                histogram.add(blob.peek())
            if not math.isfinite(histogram.high - histogram.low):
                raise DivergenceError(
                    f"{wired.place}: its input holds NaN or infinity. Check the samples and "
                    "weights."
                )

    def ranges(self) -> dict[str, Range]:
        ranges = {}
        for name, histogram in self._histograms.items():
            if histogram.low < histogram.high:
                ranges[name] = histogram.best_range()
            else:
                logger.warning("Layer %r saw only zeros, so it gets no range.", name)
        return ranges
