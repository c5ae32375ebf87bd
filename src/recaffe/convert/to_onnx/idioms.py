"""ONNX's own operators for what our graph spells out, since runtimes fuse and tune only those."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from recaffe.graph import ops
from recaffe.graph.passes.fold import stable_values
from recaffe.graph.passes.prune import prune, rewrite
from recaffe.graph.tensor import Function, Node, Tensor, with_rank
from recaffe.layers.base import Layer


@dataclass(frozen=True)
class Operator(ops.Op):
    """An ONNX operator. `constants` follow its inputs."""

    name: str
    attributes: tuple[tuple[str, Any], ...]
    constants: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Biased(ops.Op):
    """A convolution or product, plus a third input with a value for each channel."""

    core: ops.Op


@dataclass(frozen=True)
class MeanPool(ops.Op):
    """SumPool over the size of the kernel."""

    window: ops.Window


@dataclass(frozen=True)
class Mean(ops.Op):
    """The mean along the axes where the output has size 1."""


def whole_layer(
    layer: Layer, bottoms: list[Tensor], weights: list[Tensor], tops: list[Tensor | None]
) -> Tensor | None:
    """The layer's top, if one operator gives it."""

    if len(tops) != 1 or (y := tops[0]) is None:
        return None

    def operator(name: str, *others: Tensor, constants: Any = (), **attributes: Any) -> Tensor:
        op = Operator(name, tuple(attributes.items()), constants)
        return y.graph.apply(op, (bottoms[0], *others), y.shape)

    definition = layer.definition
    match definition.type:
        case "Softmax":
            return operator("Softmax", axis=definition.softmax_param.axis % bottoms[0].ndim)
        case "ReLU" if definition.relu_param.negative_slope:
            return operator("LeakyRelu", alpha=definition.relu_param.negative_slope)
        case "PReLU":
            shape = (weights[0].size,) + (1,) * (bottoms[0].ndim - 2)
            return operator("PRelu", weights[0].reshape(shape))
        case "ROIPooling":
            regions, scale = (
                bottoms[1].reshape((y.shape[0], 5)),
                definition.roi_pooling_param.spatial_scale,
            )
            return operator("MaxRoiPool", regions, pooled_shape=y.shape[2:], spatial_scale=scale)
        case "Upsample" if len(bottoms) == 1:
            scales = tuple(
                after / before
                for before, after in zip(bottoms[0].shape[2:], y.shape[2:], strict=True)
            )
            settings = definition.upsample_param
            if not (settings.pad_out_h or settings.pad_out_w or any(s % 1 for s in scales)):
                return operator(
                    "Resize",
                    constants=(None, (1.0, 1.0, *scales)),
                    mode="nearest",
                    nearest_mode="floor",
                    coordinate_transformation_mode="asymmetric",
                )
        case "LRN" if definition.lrn_param.fuse_type == definition.lrn_param.UNFUSED:
            lrn = definition.lrn_param
            # ONNX Runtime takes no other rank or sign.
            if lrn.norm_region == lrn.ACROSS_CHANNELS and bottoms[0].ndim == 4:
                settings = {"alpha": lrn.alpha, "beta": lrn.beta, "bias": lrn.k}
                if min(settings.values()) > 0:
                    return operator("LRN", size=lrn.local_size, **settings)
    return None


def find_idioms(function: Function) -> Function:
    """Join a bias to its convolution or product, and a divisor to its sum."""
    stable = stable_values(function)
    uses = Counter(function.results + [value for node in function.nodes for value in node.inputs])
    producers: dict[Tensor, Node] = {}

    def rule(node: Node) -> Tensor | None:
        if uses[node.outputs[0]] == 1:
            producers[node.outputs[0]] = node
        before = producers.get(node.inputs[0]) if node.inputs else None
        if not before or not isinstance(node.op, ops.Map):
            return None
        match [instruction.name for instruction in node.op.expression.instructions]:
            case ["load", "load", "add"] if node.inputs[1] in stable:
                return _biased(before, node.inputs[1])
            case ["load", "const", "mul"]:
                return _mean(before, node.op.expression.instructions[1].value)
        return None

    return prune(rewrite(function, rule))


def _biased(product: Node, bias: Tensor) -> Tensor | None:
    y = product.outputs[0]
    if not isinstance(
        product.op, ops.Convolution | ops.ConvolutionDataGradient | ops.MatrixProduct
    ):
        return None
    if with_rank(bias.shape, y.ndim) != (1, y.shape[1]) + (1,) * (y.ndim - 2):
        return None
    return y.graph.apply(Biased(product.op), (*product.inputs, bias.reshape(y.shape[1:2])), y.shape)


def _mean(total: Node, factor: float) -> Tensor | None:
    y = total.outputs[0]
    mean: ops.Op
    match total.op:
        case ops.SumPool(window):
            mean, count = MeanPool(window), math.prod(window.kernel)
        case ops.Reduce("sum", shape) if y.size:
            mean, count = Mean(), math.prod(shape) // y.size
        case _:
            return None
    return y.graph.apply(mean, total.inputs, y.shape) if math.isclose(factor * count, 1) else None
