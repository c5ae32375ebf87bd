"""Watching what enters a net's convolutions and products."""

from __future__ import annotations

import logging
import math
from collections import Counter

from recaffe.convert.quantize.histogram import Histogram
from recaffe.convert.quantize.operands import as_the_op_sees
from recaffe.convert.quantize.statistics import ChannelStatistics
from recaffe.errors import DivergenceError, UsageError
from recaffe.formats.calibration import Range
from recaffe.graph.passes.quantize import Code
from recaffe.graph.passes.rounding import refined
from recaffe.layers.convolution import Convolution, Deconvolution
from recaffe.net.calibration import quantizable
from recaffe.net.net import Net

logger = logging.getLogger(__name__)


class Observer:
    def __init__(self, net: Net) -> None:
        self._net, self._layers = net, quantizable(net.layers)
        if not self._layers:
            raise UsageError(f"{net.origin} has no convolution or InnerProduct to run in int8.")
        self._histograms = {wired.name: Histogram() for wired in self._layers}
        self._names = Counter(wired.name for wired in self._layers)
        self._statistics: dict[str, ChannelStatistics] = {}

    def forward(self) -> None:
        """Run one batch, pausing before each layer: an in-place one may replace its input."""
        first = 0
        for wired in self._layers:
            self._net.forward(first, wired.index - 1)
            first = wired.index
            histogram = self._histograms[wired.name]
            inputs = [blob.peek() for blob in wired.bottoms]
            for x in inputs:
                histogram.add(x)
            if not math.isfinite(histogram.high - histogram.low):
                raise DivergenceError(
                    f"{wired.place}: its input holds NaN or infinity. Check the samples and "
                    "weights."
                )
            x = as_the_op_sees(wired, inputs[0])
            is_alone = self._names[wired.name] == 1
            if x.size and is_alone and not isinstance(wired.layer, Deconvolution):
                statistics = self._statistics.setdefault(wired.name, ChannelStatistics(x.shape[1]))
                dilations = (
                    wired.layer.window.dilation if isinstance(wired.layer, Convolution) else ()
                )
                statistics.add(x, dilations[-1] if dilations else 1)

    def ranges(self) -> dict[str, Range]:
        """Each layer's range, with its refinement. A layer that saw only zeros has none."""
        ranges = {}
        for name, histogram in self._histograms.items():
            if histogram.low < histogram.high:
                ranges[name] = self._refined(name, *histogram.best_range())
            else:
                logger.warning("Layer %r saw only zeros, so it gets no range.", name)
        return ranges

    def _refined(self, name: str, low: float, high: float) -> Range:
        statistics = self._statistics.get(name)
        if statistics is None:
            return low, high
        wired = next(wired for wired in self._layers if wired.name == name)
        refinement, layer = statistics.refinement(), wired.layer
        if isinstance(layer, Convolution):
            weights, step = wired.weights[0].read(), Code.of(low, high, True).step
            shares = statistics.shares(weights, layer.groups, max(-low, high), step)
            refinement = refinement._replace(shares=shares)
        return refined(low, high, refinement)
