"""Checking an exported ONNX model against the net that it came from."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import ModelProto

from recaffe.convert.check import compare, cut_at, on_reference, random_feeds, reference_net
from recaffe.convert.onnx_runtime import run_onnx
from recaffe.convert.plain import simplify
from recaffe.convert.to_onnx import to_onnx
from recaffe.formats.draft.model import Array, Value
from recaffe.net.net import Net


def check_export(net: Net, exported: ModelProto, tolerance: float) -> float | None:
    """The outputs' largest relative error, or None if there is no arithmetic to compare.

    Rounding can change what a detector selects. Around such layers, the parts of the net are
    exported and compared by themselves.
    """
    plain = simplify(net)
    draft = cut_at(plain.original, plain.given, {})
    if not draft.outputs:
        return None
    feeds = random_feeds(draft)
    is_whole = plain.given == {*plain.original.inputs} == {*draft.inputs}

    def converted(wanted: Sequence[Value]) -> dict[Value, Array]:
        if is_whole and wanted == draft.outputs:
            model, order = exported, net.outputs
            names = {value: value.name for value in (*feeds, *wanted)}
        else:
            part, names = reference_net(draft, wanted, net.origin)
            order = part.outputs = [names[value] for value in wanted]
            model = to_onnx(part, dynamic_batch=False)
        inputs = {names[value]: array for value, array in feeds.items()}
        results = run_onnx(model, inputs, [each.name for each in model.graph.output], net.origin)
        found = dict(zip(order, results.values(), strict=True))
        return {value: found[names[value]] for value in wanted}

    return compare(draft, converted, on_reference(draft, feeds, net.origin), net.origin, tolerance)
