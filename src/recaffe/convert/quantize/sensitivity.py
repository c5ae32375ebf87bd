"""Finding the few layers whose rounding does most of the harm, so that they can stay in float."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from recaffe.convert.quantize.operands import Array, rounded
from recaffe.formats.calibration import Range
from recaffe.graph import ops
from recaffe.graph.passes.rounding import refinement_of
from recaffe.layers.convolution import Convolution, Deconvolution
from recaffe.net.blobs.blob import Blob
from recaffe.net.calibration import quantizable
from recaffe.net.net import Net
from recaffe.net.wiring.wired_layer import WiredLayer

# Each trial is a pass over one batch, so their number is bounded.
_MOST_TRIALS = 16
# The part of all the squared error below which a layer is left in int8.
_LEAST_HARM = 0.05
# Fetching a weight from memory takes about as long as this many multiply-adds.
_WEIGHT_COST = 20


def most_sensitive(net: Net, ranges: Mapping[str, Range], share: float) -> frozenset[str]:
    """Layers that together do at most this `share` of the work, the most harmful first.

    Harm is what rounding a layer's weights does to the net's last products, on the batch that
    the net now holds. Layers that read one blob go together, since they share its bytes.
    """
    layers = [wired for wired in quantizable(net.layers) if wired.name in ranges]
    groups: dict[object, list[WiredLayer]] = {}
    for wired in layers:
        groups.setdefault(wired.bottoms[0].data_memory, []).append(wired)
    budget = share * _cost(layers)
    # The first and last layers are the usual culprits, and small ones the cheapest to spare.
    first, *middle = groups.values()
    ordered = [first, *middle[-1:], *sorted(middle[:-1], key=_cost)]
    candidates = [group for group in ordered if _cost(group) <= budget][:_MOST_TRIALS]
    if not candidates:
        return frozenset()
    trials = _Trials(net, layers, ranges)
    least = _LEAST_HARM * trials.harm(layers)
    harms = [(trials.harm(group), group) for group in candidates]
    chosen = []
    for harm, group in sorted(harms, key=lambda pair: -pair[0] / _cost(pair[1])):
        if harm > least and _cost(group) <= budget:
            budget -= _cost(group)
            chosen += group
    return frozenset(wired.name for wired in chosen)


def _cost(layers: Sequence[WiredLayer]) -> float:
    """The layers' work on one item, in multiply-adds."""
    total = 0.0
    for wired in layers:
        places = 1
        if isinstance(wired.layer, Convolution):
            blob = (wired.bottoms if isinstance(wired.layer, Deconvolution) else wired.tops)[0]
            places = math.prod(blob.shape[wired.layer.axis + 1 :])
        total += wired.weights[0].count * (places + _WEIGHT_COST)
    return total


class _Trials:
    def __init__(self, net: Net, layers: Sequence[WiredLayer], ranges: Mapping[str, Range]) -> None:
        self._net, self._span = net, (layers[0].index, layers[-1].index)
        self._errors = {wired: _weight_errors(wired, ranges[wired.name]) for wired in layers}
        leads_on: set[Blob] = set()
        ends = []
        for wired in reversed(net.layers):
            if wired in layers and leads_on.isdisjoint(wired.tops):
                ends.append(wired.tops[0].name)
            if wired in layers or not leads_on.isdisjoint(wired.tops):
                leads_on.update(wired.bottoms)
        self._ends = net.keep(ends)
        self._exact = self._results()

    def harm(self, layers: Sequence[WiredLayer]) -> float:
        weights = [(wired.weights[0], wired.weights[0].read()) for wired in layers]
        for (blob, exact), wired in zip(weights, layers, strict=True):
            blob.assign(exact + self._errors[wired])
        results = self._results()
        for blob, exact in weights:
            blob.assign(exact)
        return sum(
            float(np.square(result - exact).sum() / max(np.square(exact).sum(), 1e-30))
            for result, exact in zip(results, self._exact, strict=True)
        )

    def _results(self) -> list[Array]:
        self._net.forward(*self._span)
        return [blob.read() for blob in self._ends]


def _weight_errors(wired: WiredLayer, ends: Range) -> Array:
    """What rounding adds to the weights, less the part that the bias correction undoes."""
    layer, weights = wired.layer, wired.weights[0].read()
    is_transposed = wired.definition.inner_product_param.transpose
    groups = layer.groups if isinstance(layer, Convolution) else 1
    # To round them, an InnerProduct's rows or a deconvolution's will do as a convolution's.
    rows = weights.T if is_transposed else weights
    refinement = refinement_of(ends)
    op = ops.Convolution(ops.Window((), (), (), ()), groups)
    levels, steps, offsets = rounded(op, rows, refinement)
    shape = groups, len(rows) // groups, rows.shape[1], -1
    shares = np.reshape(refinement.shares or [1] * groups, (groups, 1, -1, 1))
    errors = levels.reshape(shape) * steps.reshape(*shape[:2], 1, 1) / shares - rows.reshape(shape)
    if refinement.means:
        means = np.reshape(refinement.means, (groups, 1, -1, 1))
        norms = np.square(means).sum(2, keepdims=True) * errors.shape[3]
        errors += offsets.reshape(*shape[:2], 1, 1) * means / np.maximum(norms, 1e-30)
    by_row: Array = errors.reshape(rows.shape).astype(np.float32)
    return by_row.T if is_transposed else by_row
