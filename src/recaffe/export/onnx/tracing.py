"""A net's whole forward pass as one function, host calls included."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from recaffe.errors import DefinitionError
from recaffe.export.onnx.hosts import host_rule
from recaffe.export.onnx.idioms import find_idioms, whole_layer
from recaffe.graph import ops
from recaffe.graph.passes.fold import fold_affine
from recaffe.graph.passes.prune import prune, share_repeats
from recaffe.graph.scalar import Expression, Instruction
from recaffe.graph.tensor import Function, Node, Origin, Tensor, replaced
from recaffe.layers.base import BlobLayer, HostLayer
from recaffe.net.cell import Cell
from recaffe.net.net import Net
from recaffe.net.site import Site, errors_at
from recaffe.net.trace import Trace

_ZEROS = ops.Map(Expression((Instruction("const"),), (0,)))


class InputAxis(NamedTuple):
    name: str
    axis: int


@dataclass(frozen=True)
class HostCall(ops.Op):
    """A layer's call on the host."""

    site: Site


class Traced(NamedTuple):
    function: Function
    inputs: dict[str, Tensor]
    # Weights, and whatever else the net holds.
    cells: dict[Tensor, Cell]


def check_exportable(net: Net) -> None:
    """Names every layer that ONNX cannot express, and not only the first."""
    refused = [
        f"\n  {site.name!r} ({site.layer.definition.type}) {reason}"
        for site in net.sites
        if (reason := _obstacle(site))
    ]
    if refused:
        raise DefinitionError(f"{net.origin}: these layers cannot be exported:{''.join(refused)}")
    if not output_names(net):
        raise DefinitionError(f"{net.origin}: the net computes no output, so it cannot be exported")


def _obstacle(site: Site) -> str | None:
    layer = site.layer
    if isinstance(layer, BlobLayer):
        return "runs Python code; end the net before it, or write it as a layer of ops"
    if site.draws_random or (layer.definition.type == "DummyData" and site.feeds):
        return "draws random numbers; remove it"
    if not _calls_host(site) or host_rule(layer):
        return None
    if not site.bottoms:
        return "reads data; export the definition that `recaffe deploy` writes"
    return "works on the host, in a way that has no ONNX form here; end the net before it"


def _calls_host(site: Site) -> bool:
    return isinstance(site.layer, HostLayer) and bool(site.feeds or not site.tops)


def output_names(net: Net) -> list[str]:
    """The net's outputs, without inputs that nothing uses."""
    written = {top.name for site in net.sites if site.bottoms or site.weights for top in site.tops}
    return [name for name in net.outputs if name in written]


def trace_net(net: Net, axes: Mapping[InputAxis, int], rows: Mapping[Site, int]) -> Traced:
    """With these sizes for the inputs' axes, and these numbers of rows from the host calls."""
    trace = net.planner.new_trace()
    shapes = {name: net.blobs[name].shape for name in net.inputs}
    for (name, axis), size in axes.items():
        shapes[name] = replaced(shapes[name], axis, size)
    inputs = {name: trace.graph.input(shape) for name, shape in shapes.items()}
    trace.data.update({net.blobs[name]: value for name, value in inputs.items()})

    states = {cell for site in net.sites for cell in site.states.values()}
    for site in net.sites:
        trace.forward(site, _host_results(trace, site, rows.get(site)) if site.feeds else [])
        _, bottoms, weights, tops = trace.layers[site]
        if (top := whole_layer(site.layer, bottoms, weights, tops)) is not None:
            trace.data[site.tops[0]] = top

    outputs = [trace.value(net.blobs[name]) for name in output_names(net)]
    cells = {value: cell for cell, value in trace.reads.items() if cell not in states}
    zeros = [Node(_ZEROS, (), (value,)) for cell, value in trace.reads.items() if cell in states]
    function = Function([*inputs.values(), *cells], zeros + trace.graph.nodes, outputs)
    function.stable = frozenset(cells)
    return Traced(find_idioms(fold_affine(share_repeats(prune(function)))), inputs, cells)


def _host_results(trace: Trace, site: Site, rows: int | None) -> list[Tensor]:
    assert isinstance(site.layer, HostLayer)
    bottoms = [trace.value(blob) for blob in site.bottoms]
    with errors_at(site.place):
        shapes = [shape for shape, _ in site.layer.expected_results([x.shape for x in bottoms])]
    if rows and (rule := host_rule(site.layer)) and rule.rows_axis is not None:
        shapes = [replaced(shape, rule.rows_axis, rows) for shape in shapes]
    results = [trace.graph.input(shape) for shape in shapes]
    origins = (Origin(site.name, "forward"),)
    trace.graph.nodes.append(Node(HostCall(site), tuple(bottoms), tuple(results), origins))
    return results
