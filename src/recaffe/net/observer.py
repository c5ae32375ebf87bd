"""Watching what enters a net's convolutions and products."""

from __future__ import annotations

import logging
import math

from recaffe.errors import DivergenceError, UsageError
from recaffe.formats.calibration import Range
from recaffe.net.calibration import quantizable
from recaffe.net.histogram import Histogram
from recaffe.net.net import Net

logger = logging.getLogger(__name__)


class Observer:
    def __init__(self, net: Net) -> None:
        self._net, self._sites = net, quantizable(net.sites)
        if not self._sites:
            raise UsageError(f"{net.origin} has no convolution or InnerProduct to run in int8.")
        self._histograms = {site.name: Histogram() for site in self._sites}

    def forward(self) -> None:
        """Run one batch, pausing before each layer: an in-place one may replace its input."""
        first = 0
        for site in self._sites:
            self._net.forward(first, site.index - 1)
            first = site.index
            histogram = self._histograms[site.name]
            for blob in site.bottoms:
                histogram.add(blob.data_cell.peek(blob.shape))
            if not math.isfinite(histogram.high - histogram.low):
                raise DivergenceError(
                    f"{site.place}: its input holds NaN or infinity. Check the samples and weights."
                )

    def ranges(self) -> dict[str, Range]:
        ranges = {}
        for name, histogram in self._histograms.items():
            if histogram.low < histogram.high:
                ranges[name] = histogram.best_range()
            else:
                logger.warning("Layer %r saw only zeros, so it gets no range.", name)
        return ranges
