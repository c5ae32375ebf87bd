"""Names for the layers and blobs, after the modules of the model that was exported."""

from __future__ import annotations

import re
from collections import Counter, defaultdict

from onnx import NodeProto

from recaffe.formats.draft.model import Draft, Step, unique

# Caffe's models run the first kind in place on the tops of the second, whose gradients allow it.
_IN_PLACE = frozenset({"BatchNorm", "Dropout", "ReLU", "Scale"})
_OVERWRITABLE = frozenset({"BatchNorm", "Convolution", "Deconvolution", "InnerProduct", "Scale"})
_SHORT = {"Convolution": "conv", "Deconvolution": "deconv", "InnerProduct": "fc", "Pooling": "pool"}


def scope_of(node: NodeProto) -> str:
    """The path of the module that a node came from, such as layer1.0.conv1, or nothing."""
    # First, since a convolution that has absorbed a BatchNorm is given the BatchNorm's scope.
    for name in node.input[1:]:
        if name.endswith(".weight"):
            return str(name.removesuffix(".weight"))
    properties = {entry.key: entry.value for entry in node.metadata_props}
    if scopes := re.findall(r"'([^']*)'", properties.get("pkg.torch.onnx.name_scopes", "")):
        return str(scopes[-2]) if len(scopes) > 1 else ""
    if node.name.startswith("/"):
        # The older exporter repeats the parent of a numbered child: /layer1/layer1.0/conv1/Conv.
        path: list[str] = []
        for part in node.name.split("/")[1:-1]:
            path[-1:] = [part] if path and part.startswith(f"{path[-1]}.") else [*path[-1:], part]
        return ".".join(path)
    is_generated = re.fullmatch(rf"(node_.*|n|{re.escape(node.op_type)})?[_\d]*", node.name, re.I)
    return "" if is_generated else str(node.name)


def name_layers(draft: Draft) -> None:
    """Name every step and every value that has no name, and choose what runs in place."""
    scopes: dict[str, list[Step]] = defaultdict(list)
    for step in draft.steps:
        scopes[step.scope].append(step)
    uses = Counter([*draft.outputs, *(value for step in draft.steps for value in step.bottoms)])
    taken = {step.definition.name for step in draft.steps}
    counts: Counter[str] = Counter()
    for step in draft.steps:
        if step.definition.name:
            continue
        kind = _SHORT.get(step.definition.type, step.definition.type.lower())
        siblings = scopes[step.scope]
        if not step.scope:
            counts[kind] += 1
            name = f"{kind}{counts[kind]}"
        elif len(siblings) == 1 or step is next((s for s in siblings if s.weights), None):
            name = step.scope
        else:
            name = f"{step.scope}.{kind}"
        step.definition.name = name = unique(name, taken)
        if _can_overwrite(draft, step) and uses[step.bottoms[0]] == 1 and not step.tops[0].name:
            step.in_place, name = [0], step.bottoms[0].name
        for number, top in enumerate(step.tops):
            top.name = top.name or (f"{name}.{number}" if step.tops[1:] else name)


def _can_overwrite(draft: Draft, step: Step) -> bool:
    if step.definition.type not in _IN_PLACE or len(step.bottoms) != 1:
        return False
    if before := draft.made_by(step.bottoms[0], "Eltwise"):
        return bool(
            before.definition.eltwise_param.operation == before.definition.eltwise_param.SUM
        )
    return bool(draft.made_by(step.bottoms[0], *_OVERWRITABLE))
