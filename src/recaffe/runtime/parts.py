"""Dividing a large batch, so that a GPU computes one part while the next is on its way."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from recaffe.errors import RecaffeError
from recaffe.graph.ops import Shape
from recaffe.graph.passes.prune import prune
from recaffe.graph.samples import work_on_a_sample
from recaffe.graph.tensor import Function
from recaffe.layers.base import BlobLayer, HostLayer
from recaffe.net.net import Net

# Smaller parts lose more in their kernels than they gain by the overlap.
LEAST_BYTES = 16 << 20
# Each part costs some Python, whose caches the copying has just emptied.
_MOST_PARTS = 4


def count_parts(
    net: Net, inputs: Sequence[tuple[str, Shape]], size: int, outputs: Sequence[str]
) -> int:
    """How many equal parts suit inputs of `size` bytes. It is 1 if samples affect each other."""
    shapes = dict(inputs)
    counts = {shape[:1] for shape in shapes.values()}
    if len(counts) != 1 or () in counts or shapes.keys() != set(net.inputs):
        return 1
    ((count,),) = counts
    most = min(size // LEAST_BYTES, _MOST_PARTS, count // 2)
    parts = max([n for n in range(1, most + 1) if count % n == 0], default=1)
    if parts == 1 or any(isinstance(wired.layer, HostLayer | BlobLayer) for wired in net.layers):
        return 1
    whole, part = (_work(net, shapes, rows, outputs) for rows in (count, count // parts))
    return parts if whole is not None and whole == part else 1


def _work(
    net: Net, shapes: Mapping[str, Shape], rows: int, outputs: Sequence[str]
) -> list[Hashable] | None:
    trace = net.new_trace()
    for name, shape in shapes.items():
        net.blobs[name].reshape(rows, *shape[1:])
    try:
        for wired in net.layers:
            trace.forward(wired)
    except RecaffeError:
        # A Reshape may spell out the batch size.
        return None
    if trace.updates or trace.carried:
        return None
    batches, results = ([trace.value(net.blobs[n]) for n in names] for names in (shapes, outputs))
    function = Function(list(trace.reads.values()), trace.graph.nodes, results)
    return work_on_a_sample(prune(function), batches)
