"""Which layers run as one kernel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from recaffe.graph import ops
from recaffe.graph.passes.fold import fold_affine, stable_values
from recaffe.graph.passes.fuse import fuse
from recaffe.graph.passes.prune import prune
from recaffe.graph.tensor import Function, Node
from recaffe.inspection.survey import Survey
from recaffe.net.plans.segment import cut


def fused_groups(survey: Survey) -> Iterator[set[str]]:
    """The layers' keys, as the passes that all tuned devices share group the forward."""
    for segment in cut(survey.layers):
        if segment.blob_layer:
            continue
        trace = survey.new_trace()
        for wired in segment.layers:
            trace.forward(wired)
        inside = {
            blob for wired in segment.layers for blob in wired.bottoms if blob not in wired.tops
        }
        later = {blob for wired in survey.layers[wired.index + 1 :] for blob in wired.bottoms}
        outputs = [v for blob, v in trace.data.items() if blob in later or blob not in inside]
        function = Function([*trace.reads.values()], trace.graph.nodes, outputs)
        if not survey.training:
            function.stable = frozenset(trace.reads[memory] for memory in trace.weights)
        function = fuse(fold_affine(prune(function)), _is_product)
        on_weights = stable_values(function)
        for node in function.nodes:
            if node.outputs[0] not in on_weights:
                yield {origin.layer for origin in node.origins}


def whole_layers(survey: Survey, kernels: Iterable[set[str]]) -> list[set[str]]:
    """Groups of two or more, without the layers of which a kernel does only the first step."""
    distinct = set(map(frozenset, kernels))
    counts = Counter(name for names in distinct for name in names)
    places = {entry.key: entry.index for entry in survey.entries}
    groups = []
    for names in distinct:
        # The splits that the net adds have no place.
        first, *rest = sorted(names & places.keys(), key=places.__getitem__) or [""]
        groups.append({first, *(name for name in rest if counts[name] == 1)})
    return [names for names in groups if len(names) > 1]


def _is_product(node: Node) -> bool:
    return isinstance(node.op, ops.Convolution | ops.ConvolutionDataGradient | ops.MatrixProduct)
