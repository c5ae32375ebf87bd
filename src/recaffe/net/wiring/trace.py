"""Writing a range of layers, forward and backward, into one op graph."""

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
from recaffe.net.blobs.blob import Blob
from recaffe.net.blobs.synced_memory import SyncedMemory
from recaffe.net.wiring.wired_layer import Fault, WiredLayer, errors_at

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
    """The graph of some layers, and which of its values each synced memory gives or receives.

    With a `loss_scale`, `diffs` are that many times too large. Nothing that is stored is.
    """

    def __init__(
        self,
        random_key: SyncedMemory,
        last_writers: Mapping[SyncedMemory, WiredLayer],
        loss_scale: SyncedMemory | None = None,
    ) -> None:
        self.graph = Graph()
        self._loss_scale = loss_scale
        self.random_key = random_key
        self._last_writers = last_writers
        self.layers: dict[WiredLayer, Traced] = {}
        self.reads: dict[SyncedMemory, Tensor] = {}
        self.weights: set[SyncedMemory] = set()
        # Those that change in place, and those that are merely rebound.
        self.updates: dict[SyncedMemory, Tensor] = {}
        self.written: dict[SyncedMemory, Tensor] = {}
        self.carried: dict[SyncedMemory, Tensor] = {}
        # After the run, each of these memories shows the other's contents.
        self.mirrors: dict[SyncedMemory, SyncedMemory] = {}
        # Whether a memory held nothing, wherever the graph depends on that.
        self.assumed_zero: dict[SyncedMemory, bool] = {}
        self.data: dict[Blob, Tensor] = {}
        # The blob through which a layer in place last changed a memory that others may share.
        self._edited_through: dict[SyncedMemory, Blob] = {}
        # None is a gradient of zero.
        self.diffs: dict[Blob, Tensor | None] = {}
        self.weight_gradients: dict[SyncedMemory, Tensor] = {}
        # Values read from a memory that the forward goes on to replace.
        self._perishable: set[Tensor] = set()

    def read(self, memory: SyncedMemory, shape: Shape) -> Tensor:
        """What the memory holds before the run."""
        if memory not in self.reads:
            self.reads[memory] = self.graph.input(shape, memory.dtype)
        return self.reads[memory].reshape(shape)

    def read_unless_zero(self, memory: SyncedMemory, shape: Shape) -> Tensor | None:
        is_zero = self.assumed_zero.setdefault(memory, memory.is_zero)
        return None if is_zero else self.read(memory, shape)

    def current(self, memory: SyncedMemory, shape: Shape) -> Tensor:
        """What the memory will hold, given the updates traced so far."""
        return (
            self.updates[memory].reshape(shape)
            if memory in self.updates
            else self.read(memory, shape)
        )

    def value(self, blob: Blob) -> Tensor:
        edited = self._edited_through.get(blob.data_memory, blob)
        if edited is not blob:
            return self.data[edited].reshape(self.data.get(blob, blob).shape)
        return self.data[blob] if blob in self.data else self.read(blob.data_memory, blob.shape)

    def diff(self, blob: Blob, shape: Shape) -> Tensor | None:
        if blob in self.diffs:
            return self.diffs[blob]
        diff = self.read_unless_zero(blob.diff_memory, shape)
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
        self.updates[fault.memory] = fn.maximum(self.current(fault.memory, ()), worst)

    def forward(self, wired: WiredLayer, hosted: list[Tensor] | None = None) -> None:
        graph = self.graph
        graph.origins = (Origin(wired.name, "forward"),)
        start = len(graph.nodes)
        # Each use gets a value of its own, and so a gradient of its own.
        bottoms = [*map(fn.identity, [self.value(blob) for blob in wired.bottoms])]
        weights = [fn.identity(self.current(w.data_memory, w.shape)) for w in wired.weights]
        self.weights.update(weight.data_memory for weight in wired.weights)
        for blob, bottom in zip(wired.bottoms, bottoms, strict=True):
            writer = self._last_writers.get(blob.data_memory)
            if blob not in self.data and writer and writer.index >= wired.index:
                self._perishable.add(bottom)
        if hosted is None:
            hosted = [self.read(memory, memory.shape) for memory in wired.feeds]

        with errors_at(wired.place):
            result = wired.layer.forward(_LayerCall(self, wired, bottoms, weights, hosted))
        results = [result] if isinstance(result, Tensor) else result
        tops = [None if top is None else fn.identity(top.astype("float32")) for top in results]
        is_source = not (wired.bottoms or wired.updates_weights)
        shown = dict(zip(weights, wired.weights, strict=True)) if is_source else {}
        for blob, top, given in zip(wired.tops, tops, results, strict=True):
            if top is not None:
                self.data[blob] = top
                if given in shown and self._last_writers.get(blob.data_memory) is wired:
                    # As in Caffe, Parameter's top is its weight, and no copy.
                    self.mirrors[blob.data_memory] = shown[given].data_memory
                elif not wired.aliases_bottom:
                    self.written[blob.data_memory] = top
                if blob in wired.bottoms:
                    self._edited_through[blob.data_memory] = blob
        # Views that merely fetch a bottom differ between ranges, and must not shift the others.
        first = bottoms[0] if bottoms else None
        nodes = graph.nodes[start:]
        own = next((i for i, node in enumerate(nodes) if node.outputs[0] is first), 0)
        self.layers[wired] = Traced(nodes[own:], bottoms, weights, tops)

    def backward(self, wired: WiredLayer) -> None:
        """Overwrite the bottoms' diffs, and add to `weight_gradients`."""
        if not wired.needs_backward:
            return
        shared = [t for t in wired.tops if wired.aliases_bottom and t not in self.diffs]
        if shared and shared[0].diff_memory is wired.bottoms[0].diff_memory:
            return  # The bottom's diff is already there.
        self.graph.origins = (Origin(wired.name, "backward"),)
        traced = self.layers[wired]
        seeds = []
        for blob, top in zip(wired.tops, traced.tops, strict=True):
            if top is not None and (seed := self.diff(blob, top.shape)) is not None:
                seeds.append((top, seed))
        found = self._differentiate(wired, seeds)
        for blob, bottom in zip(wired.bottoms, traced.bottoms, strict=True):
            if bottom in found:
                self.diffs[blob] = found[bottom]
        for blob, weight in zip(wired.weights, traced.weights, strict=True):
            if (gradient := found.get(weight)) is not None:
                earlier = self.weight_gradients.get(blob.diff_memory)
                if earlier is not None:
                    gradient = earlier + gradient.reshape(earlier.shape)
                self.weight_gradients[blob.diff_memory] = gradient

    def accumulated_gradient(self, memory: SyncedMemory, shape: Shape) -> Tensor | None:
        """A weight's diff once this trace's share is added, which the caller must then store."""
        share = self.weight_gradients.pop(memory, None)
        if share is not None and self._loss_scale is not None:
            share = share / self.read(self._loss_scale, ())
        earlier = self.read_unless_zero(memory, shape)
        if share is None:
            return earlier
        return share.reshape(shape) if earlier is None else earlier + share.reshape(shape)

    def lasting(self) -> dict[Tensor, SyncedMemory]:
        """The values that a blob still holds when the whole forward is over, under every name."""
        names = (ops.Identity, ops.CustomGradient)
        same = {
            node.outputs[0]: node.inputs[0]
            for traced in self.layers.values()
            for node in traced.nodes
            if isinstance(node.op, names)
        }
        found: dict[Tensor, SyncedMemory] = {}
        inputs = set(self.reads.values())
        for wired, traced in self.layers.items():
            others = zip(wired.bottoms, traced.bottoms, strict=True)
            elsewhere = {*traced.weights, *(v for blob, v in others if blob not in wired.tops)}
            for blob, value in zip(wired.tops, traced.tops, strict=True):
                if self._last_writers.get(blob.data_memory) is wired:
                    while value is not None and value not in elsewhere and value not in inputs:
                        found.setdefault(value, blob.data_memory)
                        value = same.get(value)
        return found

    def needed_by_backward(self) -> tuple[set[SyncedMemory], dict[tuple[WiredLayer, int], Tensor]]:
        """What to keep of this forward for a later backward: blobs' data, and nameless values."""
        places: dict[Tensor, tuple[WiredLayer, int]] = {}
        producers = {value: node for node in self.graph.nodes for value in node.outputs}
        with self.graph.recording(()) as backward_nodes:
            for wired, traced in self.layers.items():
                places.update({value: (wired, i) for i, value in enumerate(traced.values)})
                if wired.needs_backward:
                    tops = [top for top in traced.tops if top is not None]
                    self._differentiate(wired, [(t, self.graph.input(t.shape)) for t in tops])

        memories, nameless, lasting = set(), {}, self.lasting()
        pending = [value for node in backward_nodes for value in node.inputs]
        while pending:
            value = pending.pop()
            node = producers.pop(value, None)
            if node is None:
                continue
            if value in lasting:
                memories.add(lasting[value])
            elif isinstance(node.op, _CHEAP) and value not in self._perishable:
                pending.extend(
                    node.inputs[: 1 if isinstance(node.op, ops.CustomGradient) else None]
                )
            else:
                nameless[places[value]] = value
        return memories, nameless

    def _differentiate(
        self, wired: WiredLayer, seeds: Iterable[tuple[Tensor, Tensor]]
    ) -> dict[Tensor, Tensor | None]:
        traced = self.layers[wired]
        wanted = zip(
            traced.bottoms + traced.weights,
            wired.bottom_gradients + wired.weight_gradients,
            strict=True,
        )
        targets = [value for value, gets_gradient in wanted if gets_gradient]
        with errors_at(wired.place):
            return dict(zip(targets, gradients(traced.nodes, seeds, targets), strict=True))


def new_fault(like: SyncedMemory, error: Callable[[float], RecaffeError]) -> Fault:
    memory = SyncedMemory(like.backend)
    memory.assign(np.array(-np.inf))
    return Fault(memory, error)


class _LayerCall(Call):
    def __init__(
        self,
        trace: Trace,
        wired: WiredLayer,
        bottoms: list[Tensor],
        weights: list[Tensor],
        hosted: list[Tensor],
    ) -> None:
        self.graph, self.hosted = trace.graph, hosted
        self.bottoms, self.weights = list(bottoms), list(weights)
        self._trace, self._wired = trace, wired
        self._draws = self._checks = 0

    def uniform(self, shape: Shape) -> Tensor:
        self._wired.draws_random = True
        self._draws += 1
        op = ops.Random((self._wired.index << 12) + self._draws)
        return self.graph.apply(op, [self._trace.read(self._trace.random_key, (2,))], shape)

    def update_weight(self, index: int, value: Tensor) -> None:
        weight = self._wired.weights[index]
        self._wired.updates_weights = True
        self._trace._perishable.add(self.weights[index])
        self._trace.updates[weight.data_memory] = value.reshape(weight.shape)

    def state(self, name: str, shape: Shape) -> Tensor:
        memory = self._wired.states.setdefault(name, SyncedMemory(self._trace.random_key.backend))
        value = fn.identity(self._trace.read(memory, shape))
        self._trace._perishable.add(value)
        return value

    def carry(self, name: str, value: Tensor) -> None:
        self._trace.carried[self._wired.states[name]] = value

    def require(self, good: Tensor, values: Tensor, describe: Callable[[float], str]) -> None:
        wired, number = self._wired, self._checks
        self._checks += 1

        def error(value: float) -> RecaffeError:
            return DataError(f"{wired.place}: {describe(value)}")

        if number == len(wired.faults):
            wired.faults.append(new_fault(self._trace.random_key, error))
        wired.faults[number] = wired.faults[number]._replace(error=error)
        self._trace.check(wired.faults[number], good, values)
