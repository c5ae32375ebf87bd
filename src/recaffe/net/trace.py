"""Writing a range of layers, forward and backward, into one graph over cells."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from recaffe.errors import DataError, RecaffeError
from recaffe.graph import functions as fn
from recaffe.graph import ops
from recaffe.graph.autodiff import gradients
from recaffe.graph.ops import Shape
from recaffe.graph.tensor import Graph, Node, Origin, Tensor
from recaffe.layers.base import Call
from recaffe.net.blob import Blob
from recaffe.net.cell import Cell
from recaffe.net.site import Fault, Site, errors_at

# Backward computes these again rather than store them.
_CHEAP = (ops.Identity, ops.CustomGradient, ops.Map, ops.Constant, *ops.VIEWS)


class Traced(NamedTuple):
    """One layer's part of a trace."""

    nodes: list[Node]
    bottoms: list[Tensor]
    weights: list[Tensor]
    tops: list[Tensor | None]

    @property
    def values(self) -> list[Tensor]:
        return [value for node in self.nodes for value in node.outputs]


class Trace:
    """With a `loss_scale`, `diffs` are that many times too large. Nothing in a cell is."""

    def __init__(
        self, random_key: Cell, last_writers: Mapping[Cell, Site], loss_scale: Cell | None = None
    ) -> None:
        self.graph = Graph()
        self._loss_scale = loss_scale
        self.random_key = random_key
        self._last_writers = last_writers
        self.layers: dict[Site, Traced] = {}
        self.reads: dict[Cell, Tensor] = {}
        self.weights: set[Cell] = set()
        # Cells whose memory changes in place, and cells that are merely rebound.
        self.updates: dict[Cell, Tensor] = {}
        self.written: dict[Cell, Tensor] = {}
        self.carried: dict[Cell, Tensor] = {}
        # After the run, each of these cells shows the other's contents.
        self.mirrors: dict[Cell, Cell] = {}
        # Whether a cell held nothing, wherever the graph depends on that.
        self.assumed_zero: dict[Cell, bool] = {}
        self.data: dict[Blob, Tensor] = {}
        # None is a gradient of zero.
        self.diffs: dict[Blob, Tensor | None] = {}
        self.weight_gradients: dict[Cell, Tensor] = {}
        # Values read from a cell that the forward goes on to replace.
        self._perishable: set[Tensor] = set()

    def read(self, cell: Cell, shape: Shape) -> Tensor:
        """What the cell holds before the run."""
        if cell not in self.reads:
            self.reads[cell] = self.graph.input(shape, cell.dtype)
        return self.reads[cell].reshape(shape)

    def read_unless_zero(self, cell: Cell, shape: Shape) -> Tensor | None:
        is_zero = self.assumed_zero.setdefault(cell, cell.is_zero)
        return None if is_zero else self.read(cell, shape)

    def current(self, cell: Cell, shape: Shape) -> Tensor:
        """What the cell will hold, given the updates traced so far."""
        return self.updates[cell].reshape(shape) if cell in self.updates else self.read(cell, shape)

    def value(self, blob: Blob) -> Tensor:
        return self.data[blob] if blob in self.data else self.read(blob.data_cell, blob.shape)

    def diff(self, blob: Blob, shape: Shape) -> Tensor | None:
        if blob in self.diffs:
            return self.diffs[blob]
        diff = self.read_unless_zero(blob.diff_cell, shape)
        if diff is None or self._loss_scale is None:
            return diff
        return diff * self.read(self._loss_scale, ())

    def unscaled(self, gradient: Tensor) -> Tensor:
        if self._loss_scale is None:
            return gradient
        # The extra axis keeps the result in float32: only maps of one shape are narrowed.
        scale = self.read(self._loss_scale, ()).reshape((1,) * (gradient.ndim + 1))
        return (gradient / scale).reshape(gradient.shape)

    def check(self, fault: Fault, good: Tensor, values: Tensor) -> None:
        """Record one of `values` where `good` is 0. It stays recorded until it is reported."""
        comparable = fn.where(values > -math.inf, values, math.inf)
        worst = fn.where(good, -math.inf, comparable).max().reshape(())
        self.updates[fault.cell] = fn.maximum(self.current(fault.cell, ()), worst)

    def forward(self, site: Site, hosted: list[Tensor] | None = None) -> None:
        graph = self.graph
        graph.origins = (Origin(site.name, "forward"),)
        start = len(graph.nodes)
        # Each use gets a value of its own, and so a gradient of its own.
        bottoms = [fn.identity(self.value(blob)) for blob in site.bottoms]
        weights = [fn.identity(self.current(w.data_cell, w.shape)) for w in site.weights]
        self.weights.update(weight.data_cell for weight in site.weights)
        for blob, bottom in zip(site.bottoms, bottoms, strict=True):
            writer = self._last_writers.get(blob.data_cell)
            if blob not in self.data and writer and writer.index >= site.index:
                self._perishable.add(bottom)
        if hosted is None:
            hosted = [self.read(cell, cell.shape) for cell in site.feeds]

        with errors_at(site.place):
            result = site.layer.forward(_LayerCall(self, site, bottoms, weights, hosted))
        results = [result] if isinstance(result, Tensor) else result
        tops = [None if top is None else fn.identity(top.astype("float32")) for top in results]
        for blob, top in zip(site.tops, tops, strict=True):
            if top is not None:
                self.data[blob] = top
                if not site.aliases_bottom:
                    self.written[blob.data_cell] = top
        # Views that merely fetch a bottom differ between ranges, and must not shift the others.
        first = bottoms[0] if bottoms else None
        nodes = graph.nodes[start:]
        own = next((i for i, node in enumerate(nodes) if node.outputs[0] is first), 0)
        self.layers[site] = Traced(nodes[own:], bottoms, weights, tops)

    def backward(self, site: Site) -> None:
        """Overwrite the bottoms' diffs, and add to `weight_gradients`."""
        if not site.needs_backward:
            return
        self.graph.origins = (Origin(site.name, "backward"),)
        traced = self.layers[site]
        seeds = []
        for blob, top in zip(site.tops, traced.tops, strict=True):
            if top is not None and (seed := self.diff(blob, top.shape)) is not None:
                seeds.append((top, seed))
        found = self._differentiate(site, seeds)
        for blob, bottom in zip(site.bottoms, traced.bottoms, strict=True):
            if bottom in found:
                self.diffs[blob] = found[bottom]
        for blob, weight in zip(site.weights, traced.weights, strict=True):
            if (gradient := found.get(weight)) is not None:
                earlier = self.weight_gradients.get(blob.diff_cell)
                if earlier is not None:
                    gradient = earlier + gradient.reshape(earlier.shape)
                self.weight_gradients[blob.diff_cell] = gradient

    def accumulated_gradient(self, cell: Cell, shape: Shape) -> Tensor | None:
        """A weight's diff once this trace's share is added, which the caller must then store."""
        share = self.weight_gradients.pop(cell, None)
        if share is not None and self._loss_scale is not None:
            share = share / self.read(self._loss_scale, ())
        earlier = self.read_unless_zero(cell, shape)
        if share is None:
            return earlier
        return share.reshape(shape) if earlier is None else earlier + share.reshape(shape)

    def lasting(self) -> dict[Tensor, Cell]:
        """The values that a cell still holds when the whole forward is over, under every name."""
        names = (ops.Identity, ops.CustomGradient)
        same = {
            node.outputs[0]: node.inputs[0]
            for traced in self.layers.values()
            for node in traced.nodes
            if isinstance(node.op, names)
        }
        found: dict[Tensor, Cell] = {}
        inputs = set(self.reads.values())
        for site, traced in self.layers.items():
            others = zip(site.bottoms, traced.bottoms, strict=True)
            elsewhere = {*traced.weights, *(v for blob, v in others if blob not in site.tops)}
            for blob, value in zip(site.tops, traced.tops, strict=True):
                if self._last_writers.get(blob.data_cell) is site:
                    while value is not None and value not in elsewhere and value not in inputs:
                        found.setdefault(value, blob.data_cell)
                        value = same.get(value)
        return found

    def needed_by_backward(self) -> tuple[set[Cell], dict[tuple[Site, int], Tensor]]:
        """What to keep of this forward for a later backward: cells, and values with no cell."""
        places: dict[Tensor, tuple[Site, int]] = {}
        producers: dict[Tensor, Node] = {}
        with self.graph.recording(()) as backward_nodes:
            for site, traced in self.layers.items():
                places.update({value: (site, i) for i, value in enumerate(traced.values)})
                producers.update({v: node for node in traced.nodes for v in node.outputs})
                if site.needs_backward:
                    tops = [top for top in traced.tops if top is not None]
                    self._differentiate(site, [(t, self.graph.input(t.shape)) for t in tops])

        cells, nameless, lasting = set(), {}, self.lasting()
        pending = [value for node in backward_nodes for value in node.inputs]
        while pending:
            value = pending.pop()
            node = producers.pop(value, None)
            if node is None:
                continue
            if value in lasting:
                cells.add(lasting[value])
            elif isinstance(node.op, _CHEAP) and value not in self._perishable:
                pending.extend(
                    node.inputs[: 1 if isinstance(node.op, ops.CustomGradient) else None]
                )
            else:
                nameless[places[value]] = value
        return cells, nameless

    def _differentiate(
        self, site: Site, seeds: Iterable[tuple[Tensor, Tensor]]
    ) -> dict[Tensor, Tensor | None]:
        traced = self.layers[site]
        wanted = zip(
            traced.bottoms + traced.weights,
            site.bottom_gradients + site.weight_gradients,
            strict=True,
        )
        targets = [value for value, gets_gradient in wanted if gets_gradient]
        with errors_at(site.place):
            return dict(zip(targets, gradients(traced.nodes, seeds, targets), strict=True))


def new_fault(like: Cell, error: Callable[[float], RecaffeError]) -> Fault:
    cell = Cell(like.backend)
    cell.assign(np.array(-np.inf))
    return Fault(cell, error)


class _LayerCall(Call):
    def __init__(
        self,
        trace: Trace,
        site: Site,
        bottoms: list[Tensor],
        weights: list[Tensor],
        hosted: list[Tensor],
    ) -> None:
        self.graph, self.hosted = trace.graph, hosted
        self.bottoms, self.weights = list(bottoms), list(weights)
        self._trace, self._site = trace, site
        self._draws = self._checks = 0

    def uniform(self, shape: Shape) -> Tensor:
        self._site.draws_random = True
        self._draws += 1
        op = ops.Random((self._site.index << 12) + self._draws)
        return self.graph.apply(op, [self._trace.read(self._trace.random_key, (2,))], shape)

    def update_weight(self, index: int, value: Tensor) -> None:
        weight = self._site.weights[index]
        self._trace.updates[weight.data_cell] = value.reshape(weight.shape)

    def state(self, name: str, shape: Shape) -> Tensor:
        cell = self._site.states.setdefault(name, Cell(self._trace.random_key.backend))
        value = fn.identity(self._trace.read(cell, shape))
        self._trace._perishable.add(value)
        return value

    def carry(self, name: str, value: Tensor) -> None:
        self._trace.carried[self._site.states[name]] = value

    def require(self, good: Tensor, values: Tensor, describe: Callable[[float], str]) -> None:
        site, number = self._site, self._checks
        self._checks += 1

        def error(value: float) -> RecaffeError:
            return DataError(f"{site.place}: {describe(value)}")

        if number == len(site.faults):
            site.faults.append(new_fault(self._trace.random_key, error))
        site.faults[number] = site.faults[number]._replace(error=error)
        self._trace.check(site.faults[number], good, values)
