"""Move arithmetic to where it costs least: into weights, and out of transposes."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from recaffe.graph import ops
from recaffe.graph.passes.prune import prune, rewrite
from recaffe.graph.tensor import Function, Node, Operand, Tensor, with_rank


def stable_values(function: Function) -> set[Tensor]:
    """The values that depend on stable inputs and constants alone."""
    stable = set(function.stable)
    for node in function.nodes:
        if stable.issuperset(node.inputs):
            stable.update(node.outputs)
    return stable


def fold_transposes(function: Function) -> Function:
    """(a b)' becomes b' a', so that what follows the transpose can fuse with the product."""
    products = {n.outputs[0]: n for n in function.nodes if isinstance(n.op, ops.MatrixProduct)}
    if not any(isinstance(n.op, ops.Permute) and n.inputs[0] in products for n in function.nodes):
        return function
    products.clear()

    def rule(node: Node) -> Tensor | None:
        if isinstance(node.op, ops.MatrixProduct):
            products[node.outputs[0]] = node
        elif isinstance(node.op, ops.Permute) and node.inputs[0] in products:
            a, b = products[node.inputs[0]].inputs
            return b.transpose() @ a.transpose()
        return None

    return prune(rewrite(function, rule))


def fold_affine(function: Function) -> Function:
    """Fold per-channel scales and shifts, such as BatchNorm and Scale, into stable weights."""
    if not function.stable:
        return function
    stable = stable_values(function)
    uses = Counter(function.results + [v for node in function.nodes for v in node.inputs])
    # Each value that is a product followed by affine steps, and those nodes.
    chains: dict[Tensor, list[Node]] = {}
    for node in function.nodes:
        if _has_weights(node) and node.inputs[1] in stable:
            chains[node.outputs[0]] = [node]
        elif isinstance(node.op, ops.Map) and node.inputs and node.inputs[0] in chains:
            is_only_use = uses[node.inputs[0]] == 1
            if is_only_use and _affine_step(node, stable):
                chains[node.outputs[0]] = [*chains.pop(node.inputs[0]), node]

    nodes = []
    for node in function.nodes:
        chain = chains.get(node.outputs[0], ())
        if len(chain) < 3:
            nodes.append(node)
            continue
        origins = tuple(dict.fromkeys(origin for link in chain for origin in link.origins))
        with node.outputs[0].graph.recording(origins) as written:
            value = _folded(chain[0], [_affine_step(link, stable) for link in chain[1:]])
        nodes += [*written, Node(ops.Identity(), (value,), node.outputs)]
    return prune(replace(function, nodes=nodes))


def _has_weights(node: Node) -> bool:
    return isinstance(node.op, ops.Convolution | ops.ConvolutionDataGradient | ops.MatrixProduct)


def _affine_step(node: Node, stable: set[Tensor]) -> tuple[str, Operand] | None:
    """The operation and its operand, if the node is `x op c` for a stable c along channels."""
    assert isinstance(node.op, ops.Map)
    *operands, last = node.op.expression.instructions
    x = node.inputs[0]
    if last.name not in ("add", "sub", "mul") or operands[0].name != "load":
        return None
    if operands[1].name == "const":
        return last.name, operands[1].value
    other = node.inputs[1]
    along_channels = other.ndim <= x.ndim and other.size == with_rank(other.shape, x.ndim)[1]
    if other in stable and along_channels and node.outputs[0].shape == x.shape:
        return last.name, other
    return None


def _folded(product: Node, steps: list[tuple[str, Operand] | None]) -> Tensor:
    (x, weights), (y,) = product.inputs, product.outputs
    channels = y.shape[1]
    scale, shift = y.graph.full((channels,), 1), y.graph.full((channels,), 0)
    for name, operand in filter(None, steps):
        if isinstance(operand, Tensor):
            operand = operand.reshape((operand.size,))
        if name == "mul":
            scale, shift = scale * operand, shift * operand
        else:
            shift = shift + operand if name == "add" else shift - operand

    ones = (1,) * (y.ndim - 2)
    if isinstance(product.op, ops.MatrixProduct):
        weights = weights * scale
    elif isinstance(product.op, ops.ConvolutionDataGradient):
        groups, (rows, columns, *kernel) = product.op.groups, weights.shape
        grouped = weights.reshape((groups, rows // groups, columns, *kernel))
        weights = (grouped * scale.reshape((groups, 1, columns, *ones))).reshape(weights.shape)
    else:
        weights = weights * scale.reshape((channels, 1, *ones))
    return y.graph.apply(product.op, (x, weights), y.shape) + shift.reshape((channels, *ones))
