"""From an ONNX graph, at fixed input shapes, to a draft of a Caffe model.

Every shape is known, so shape arithmetic is constant. ONNX's own evaluator computes each node
whose inputs are all constant, and a rule writes the layers of each of the others.
"""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, numpy_helper

from recaffe.errors import DefinitionError, UsageError, suggestion
from recaffe.formats.caffe.schema import pb
from recaffe.formats.draft.arranging import as_value
from recaffe.formats.draft.model import Draft, NoExactForm, Value
from recaffe.formats.onnx import operators  # noqa: F401 (fills OPERATORS)
from recaffe.formats.onnx.naming import name_layers, scope_of
from recaffe.formats.onnx.node import OPERATORS, Node
from recaffe.graph.ops import Shape

_RANDOM = ("Bernoulli", "Dropout", "Multinomial", "Random")
# What may read a blob that stands for whole numbers: these would not round.
_FOR_INTEGERS = frozenset(
    {"Cast", "Flatten", "Identity", "Reshape", "Shape", "Squeeze", "Transpose", "Unsqueeze"}
)
_INTEGERS = (TensorProto.UINT8, TensorProto.INT8)
# A node whose shapes or attributes make no sense raises one of these in its rule.
_MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class Lost(enum.Enum):
    """What stands for a result that depends on a node that was refused."""

    BLOB = enum.auto()
    CONSTANT = enum.auto()


class Converted(NamedTuple):
    draft: Draft
    # The blob that holds each of the graph's tensors, where there is one.
    values: dict[str, Value]


def convert(
    model: ModelProto, origin: str, shapes: Mapping[str, Shape], outputs: Sequence[str] = ()
) -> Converted:
    """Write an ONNX graph as layers.

    `outputs` name tensors of the graph, or nodes; by default they are the graph's own.
    """
    graph, walk = model.graph, _Walk(model)
    wanted = [_tensor_named(graph, name, origin) for name in dict.fromkeys(outputs)]
    wanted = wanted or [value.name for value in graph.output]
    nodes = needed_nodes(graph, wanted, walk.used)
    for value in graph.input:
        if value.name in shapes and value.name in walk.used:
            walk.add_input(value.name, value.type.tensor_type.elem_type, shapes[value.name])
    walk.run(graph, nodes)
    walk.add_outputs(wanted)
    if walk.refusals:
        lines = "".join(f"\n  {line}" for line in walk.refusals)
        advice = "`recaffe import --outputs` can end the net before a node."
        raise DefinitionError(f"{origin} cannot be converted:{lines}\n{advice}")
    name_layers(walk.draft)
    alive = {top for step in walk.draft.steps for top in step.tops}
    values = {n: v for n, v in walk.known.items() if isinstance(v, Value) and v in alive}
    return Converted(walk.draft, values)


def _tensor_named(graph: GraphProto, name: str, origin: str) -> str:
    tensors = {scope_of(node): node.output[0] for node in graph.node if node.output}
    tensors |= {node.name: node.output[0] for node in graph.node if node.output}
    tensors |= {tensor: tensor for node in graph.node for tensor in node.output}
    if name and name in tensors:
        return str(tensors[name])
    advice = suggestion(name, tensors)
    raise UsageError(f"{origin}: no tensor, node or module is called {name!r}{advice}")


def needed_nodes(graph: GraphProto, outputs: Sequence[str], used: set[str]) -> list[NodeProto]:
    """The nodes that `outputs` depend on. The names of the tensors on the way join `used`."""
    used.update(outputs)
    nodes = []
    for node in reversed(graph.node):
        if used.intersection(node.output):
            used.update(_reads(node))
            nodes.append(node)
    return nodes[::-1]


def _reads(node: NodeProto) -> Iterator[str]:
    """The names of a node's inputs, and of all that its subgraphs read."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        yield from (value.name for value in attribute.g.output)
        for inner in attribute.g.node:
            yield from _reads(inner)


class _Walk:
    def __init__(self, model: ModelProto) -> None:
        self.draft = Draft()
        self.known: dict[str, Any] = {}
        self.used: set[str] = set()
        self.refusals: list[str] = []
        self._opsets = {
            "" if o.domain == "ai.onnx" else o.domain: o.version for o in model.opset_import
        }
        self._weights: set[str] = set()
        self._integers: set[str] = set()

    def add_input(self, name: str, kind: int, shape: Shape) -> None:
        self.known[name] = self.draft.add_input(name, shape)
        if kind in _INTEGERS:
            self._integers.add(name)
        elif kind not in (TensorProto.FLOAT, TensorProto.DOUBLE):
            found = TensorProto.DataType.Name(kind) if kind else "not a tensor"
            self.refusals.append(f"input {name!r} is {found}, and blobs hold float32")
            self.known[name] = Lost.BLOB
        if 0 in shape:
            self.refusals.append(f"input {name!r} is empty")
            self.known[name] = Lost.BLOB

    def add_outputs(self, names: Sequence[str]) -> None:
        draft = self.draft
        draft.scope, draft.outputs = "", [self._output(name) for name in names]
        draft.prune()
        uses = Counter([*draft.outputs, *(value for step in draft.steps for value in step.bottoms)])
        for index, (name, value) in enumerate(zip(names, draft.outputs, strict=True)):
            # Caffe takes for outputs the blobs that no layer reads, and a blob has only one name.
            if value.name or uses[value] > 1:
                copy = pb.LayerParameter(name=f"{name}/copy", type="Split")
                (value,) = draft.append(copy, [value], [value.shape])
            value.name, draft.outputs[index] = name, value
            # Its tensor comes last, and so is the one that the value is checked against.
            self.known.pop(name, None)
            self.known[name] = value

    def _output(self, name: str) -> Value:
        found = self.known.get(name)
        try:
            if isinstance(found, Value | np.ndarray) and not _is_text(found):
                return as_value(self.draft, found)
            if not isinstance(found, Lost):
                raise NoExactForm("it is not a tensor of numbers")
        except NoExactForm as error:
            self.refusals.append(f"output {name!r}: {error}")
        return Value()

    def run(self, graph: GraphProto, nodes: Sequence[NodeProto]) -> None:
        for tensor in graph.initializer:
            if tensor.name in self.used:
                self.known[tensor.name] = numpy_helper.to_array(tensor)
                self._weights.add(tensor.name)
        for node in nodes:
            try:
                results = self._results(node)
            except (NoExactForm, *_MALFORMED) as error:
                cause = error if isinstance(error, NoExactForm) else f"it is malformed: {error}"
                kind = f"{node.domain}.{node.op_type}".lstrip(".")
                self.refusals.append(f"{kind!r} in node {node.name or node.output[0]!r}: {cause}")
                results = [Lost.BLOB] * len(node.output)
            self.known.update(zip(node.output, results, strict=False))

    def _results(self, proto: NodeProto) -> Sequence[Any]:
        if unknown := [name for name in proto.input if name and name not in self.known]:
            raise ValueError(f"no earlier node makes its input {unknown[0]!r}")
        kind, inputs = proto.op_type, [self.known[name] if name else None for name in proto.input]
        is_standard = proto.domain in ("", "ai.onnx")
        parts = [part for each in inputs for part in (each if isinstance(each, list) else [each])]
        is_constant = not any(isinstance(part, Value) or part is Lost.BLOB for part in parts)
        is_lost = any(isinstance(part, Lost) for part in parts)
        if not is_standard or not (is_constant or kind in OPERATORS):
            raise NoExactForm("no layer computes it")
        if is_lost:
            lost = Lost.CONSTANT if is_constant or kind in ("Shape", "Size") else Lost.BLOB
            return [lost] * len(proto.output)

        is_learned = not self._weights.isdisjoint(proto.input)
        node = Node(proto, inputs, self._opsets.get("", 1), is_learned)
        if is_constant:
            if is_learned and kind == "Identity":
                self._weights.update(proto.output)
            return self._branch(node) if kind == "If" else self._fold(proto, node)
        if not self._integers.isdisjoint(proto.input) and kind not in _FOR_INTEGERS:
            raise NoExactForm("it works on whole numbers, and blobs hold float32")
        self.draft.scope = scope_of(proto)
        result = OPERATORS[kind](self.draft, node)
        results = result if isinstance(result, Sequence) else [result]
        if node.unread:
            raise NoExactForm(f"its attribute {min(node.unread)} is not supported")
        if extra := self.used.intersection(proto.output[len(results) :]):
            raise NoExactForm(f"no layer computes its output {min(extra)!r}")
        if kind in ("ArgMax", "ArgMin") or (kind != "Cast" and proto.input[0] in self._integers):
            self._integers.update(() if kind == "Shape" else proto.output)
        return results

    def _branch(self, node: Node) -> list[Any]:
        graph = node.attribute("then_branch" if node.inputs[0].item() else "else_branch")
        names = [value.name for value in graph.output]
        self.run(graph, needed_nodes(graph, names, self.used))
        return [self.known[name] for name in names]

    def _fold(self, proto: NodeProto, node: Node) -> Sequence[Any]:
        if node.kind == "Constant" and "value" in node.unread:
            return [node.attribute("value")]
        if node.kind == "Identity":
            return node.inputs
        if node.kind.startswith(_RANDOM):
            raise NoExactForm("it draws random numbers")
        if any(attribute.HasField("g") for attribute in proto.attribute):
            raise NoExactForm("no layer computes it")
        from onnx.reference import ReferenceEvaluator  # Slow, and many models have no need.

        feeds = {name: x for name, x in zip(proto.input, node.inputs, strict=True) if name}
        # Given a node by itself, the evaluator would take it for one of the newest opset.
        ends = [[ValueInfoProto(name=name) for name in names] for names in (feeds, proto.output)]
        graph = GraphProto(node=[proto], input=ends[0], output=ends[1])
        try:
            results = ReferenceEvaluator(graph, opsets=self._opsets).run(None, feeds)
        except (AssertionError, ImportError, RuntimeError) as error:
            raise NoExactForm(f"ONNX cannot evaluate it: {error}") from None
        return [each if isinstance(each, list) else np.asarray(each) for each in results]


def _is_text(found: Value | np.ndarray[Any, Any]) -> bool:
    return isinstance(found, np.ndarray) and found.dtype.kind in "OSUc"
