"""Move arithmetic to where it costs least: into weights, and out of transposes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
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

    def begins(node: Node, stable: set[Tensor]) -> bool:
        return _has_weights(node) and node.inputs[1] in stable

    def written(chain: list[Node], stable: set[Tensor]) -> Tensor:
        return _folded(chain[0], *_composed(chain[1:], stable))

    return _replace_chains(function, begins, written)


def merge_affine(function: Function) -> Function:
    """Join per-channel scales and shifts in a row into one of each, as int8's epilogues need."""

    def begins(node: Node, stable: set[Tensor]) -> bool:
        return node.outputs[0] not in stable and _affine_step(node, stable) is not None

    def written(chain: list[Node], stable: set[Tensor]) -> Tensor:
        x = chain[0].inputs[0]
        scale, shift = (v.reshape((-1,) + (1,) * (x.ndim - 2)) for v in _composed(chain, stable))
        return (x * scale + shift).astype(chain[-1].outputs[0].dtype)

    return _replace_chains(function, begins, written)


def _replace_chains(
    function: Function,
    begins: Callable[[Node, set[Tensor]], bool],
    written: Callable[[list[Node], set[Tensor]], Tensor],
) -> Function:
    """Rewrite each node that `begins` a chain, together with two or more affine steps after it."""
    if not function.stable:
        return function
    stable = stable_values(function)
    uses = Counter(function.results + [v for node in function.nodes for v in node.inputs])
    # By the value that each gives.
    chains: dict[Tensor, list[Node]] = {}
    for node in function.nodes:
        is_only_use = node.inputs and node.inputs[0] in chains and uses[node.inputs[0]] == 1
        if is_only_use and _affine_step(node, stable):
            chains[node.outputs[0]] = [*chains.pop(node.inputs[0]), node]
        elif begins(node, stable):
            chains[node.outputs[0]] = [node]

    nodes = []
    for node in function.nodes:
        chain = chains.get(node.outputs[0], [])
        if len(chain) < 3:
            nodes.append(node)
            continue
        origins = tuple(dict.fromkeys(origin for link in chain for origin in link.origins))
        with node.outputs[0].graph.recording(origins) as new_nodes:
            value = written(chain, stable)
        nodes += [*new_nodes, Node(ops.Identity(), (value,), node.outputs)]
    return prune(replace(function, nodes=nodes))


def _has_weights(node: Node) -> bool:
    return isinstance(node.op, ops.Convolution | ops.ConvolutionDataGradient | ops.MatrixProduct)


def _affine_step(node: Node, stable: set[Tensor]) -> tuple[str, Operand] | None:
    """The operation and its operand, if the node is `x op c` for a stable c along channels."""
    if not isinstance(node.op, ops.Map) or not node.inputs or node.inputs[0].ndim < 2:
        return None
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


def _composed(nodes: list[Node], stable: set[Tensor]) -> tuple[Tensor, Tensor]:
    """Each channel's scale, and then its shift, that do what these affine steps do."""
    y = nodes[-1].outputs[0]
    scale, shift = y.graph.full(y.shape[1:2], 1), y.graph.full(y.shape[1:2], 0)
    for name, operand in filter(None, (_affine_step(node, stable) for node in nodes)):
        if isinstance(operand, Tensor):
            operand = operand.reshape((operand.size,))
        if name == "mul":
            scale, shift = scale * operand, shift * operand
        else:
            shift = shift + operand if name == "add" else shift - operand
    return scale, shift


def _folded(product: Node, scale: Tensor, shift: Tensor) -> Tensor:
    (x, weights), (y,) = product.inputs, product.outputs
    channels, ones = y.shape[1], (1,) * (y.ndim - 2)
    if isinstance(product.op, ops.MatrixProduct):
        weights = weights * scale
    elif isinstance(product.op, ops.ConvolutionDataGradient):
        groups, (rows, columns, *kernel) = product.op.groups, weights.shape
        grouped = weights.reshape((groups, rows // groups, columns, *kernel))
        weights = (grouped * scale.reshape((groups, 1, columns, *ones))).reshape(weights.shape)
    else:
        weights = weights * scale.reshape((channels, 1, *ones))
    return y.graph.apply(product.op, (x, weights), y.shape) + shift.reshape((channels, *ones))
