"""A net's whole forward pass as one function, host calls included."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from recaffe.convert.to_onnx.hosts import host_rule
from recaffe.convert.to_onnx.idioms import find_idioms, whole_layer
from recaffe.errors import DefinitionError
from recaffe.graph import ops
from recaffe.graph.passes.fold import fold_affine
from recaffe.graph.passes.prune import prune, share_repeats
from recaffe.graph.scalar import Expression, Instruction
from recaffe.graph.tensor import Function, Node, Origin, Tensor, replaced
from recaffe.layers.base import BlobLayer, HostLayer
from recaffe.net.blobs.synced_memory import SyncedMemory
from recaffe.net.net import Net
from recaffe.net.wiring.trace import Trace
from recaffe.net.wiring.wired_layer import WiredLayer, errors_at

_ZEROS = ops.Map(Expression((Instruction("const"),), (0,)))


class InputAxis(NamedTuple):
    name: str
    axis: int


@dataclass(frozen=True)
class HostCall(ops.Op):
    """A layer's call on the host."""

    wired: WiredLayer


class Traced(NamedTuple):
    function: Function
    inputs: dict[str, Tensor]
    # Weights, and whatever else the net holds.
    memories: dict[Tensor, SyncedMemory]


def check_exportable(net: Net) -> None:
    """Refuse a net that ONNX cannot express, naming every layer at fault."""
    refused = [
        f"\n  {wired.name!r} ({wired.definition.type}) {reason}"
        for wired in net.layers
        if (reason := _obstacle(wired))
    ]
    if refused:
        raise DefinitionError(f"{net.origin}: these layers cannot be exported:{''.join(refused)}")
    if not output_names(net):
        raise DefinitionError(f"{net.origin}: the net computes no output, so it cannot be exported")


def _obstacle(wired: WiredLayer) -> str | None:
    layer = wired.layer
    if isinstance(layer, BlobLayer):
        return "runs Python code; end the net before it, or write it as a layer of ops"
    if wired.draws_random:
        return "draws random numbers; remove it"
    if not _calls_host(wired) or host_rule(layer):
        return None
    if not wired.bottoms:
        return "reads data; export the definition that `recaffe deploy` writes"
    return "works on the host, in a way that has no ONNX form here; end the net before it"


def _calls_host(wired: WiredLayer) -> bool:
    return isinstance(wired.layer, HostLayer) and bool(wired.feeds or not wired.tops)


def output_names(net: Net) -> list[str]:
    """The net's outputs, without inputs that nothing uses."""
    written = {
        top.name for wired in net.layers if wired.bottoms or wired.weights for top in wired.tops
    }
    return [name for name in net.outputs if name in written]


def trace_net(net: Net, axes: Mapping[InputAxis, int], rows: Mapping[WiredLayer, int]) -> Traced:
    """Trace the forward with these sizes for the inputs' axes, and these rows from host calls."""
    trace = net.new_trace()
    shapes = {name: net.blobs[name].shape for name in net.inputs}
    for (name, axis), size in axes.items():
        shapes[name] = replaced(shapes[name], axis, size)
    inputs = {name: trace.graph.input(shape) for name, shape in shapes.items()}
    trace.data.update({net.blobs[name]: value for name, value in inputs.items()})

    states = {memory for wired in net.layers for memory in wired.states.values()}
    for wired in net.layers:
        trace.forward(wired, _host_results(trace, wired, rows.get(wired)) if wired.feeds else [])
        _, bottoms, weights, tops = trace.layers[wired]
        if (top := whole_layer(wired.layer, bottoms, weights, tops)) is not None:
            trace.data[wired.tops[0]] = top

    outputs = [trace.value(net.blobs[name]) for name in output_names(net)]
    memories = {value: memory for memory, value in trace.reads.items() if memory not in states}
    zeros = [
        Node(_ZEROS, (), (value,)) for memory, value in trace.reads.items() if memory in states
    ]
    function = Function([*inputs.values(), *memories], zeros + trace.graph.nodes, outputs)
    function.stable = frozenset(memories)
    return Traced(find_idioms(fold_affine(share_repeats(prune(function)))), inputs, memories)


def _host_results(trace: Trace, wired: WiredLayer, rows: int | None) -> list[Tensor]:
    assert isinstance(wired.layer, HostLayer)
    bottoms = [trace.value(blob) for blob in wired.bottoms]
    with errors_at(wired.place):
        shapes = [shape for shape, _ in wired.layer.expected_results([x.shape for x in bottoms])]
    if rows and (rule := host_rule(wired.layer)) and rule.rows_axis is not None:
        shapes = [replaced(shape, rule.rows_axis, rows) for shape in shapes]
    results = [trace.graph.input(shape) for shape in shapes]
    origins = (Origin(wired.name, "forward"),)
    trace.graph.nodes.append(Node(HostCall(wired), tuple(bottoms), tuple(results), origins))
    return results
