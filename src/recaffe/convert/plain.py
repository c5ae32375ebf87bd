"""A smaller Caffe model with the same outputs: affine layers folded, idle ones gone."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from recaffe.convert.affine import Affine, affine_of
from recaffe.convert.portable import make_portable, needs_a_fork
from recaffe.errors import UsageError, suggestion
from recaffe.formats.caffe.extensions import unsupported_fields
from recaffe.formats.caffe.schema import pb
from recaffe.formats.draft.model import Draft, Step, Value
from recaffe.layers.base import BlobLayer, HostLayer
from recaffe.net.net import Net
from recaffe.net.wiring.rules import select_layers
from recaffe.net.wiring.wired_layer import WiredLayer

_ONLY_FOR_TRAINING = ("include", "exclude", "propagate_down", "blobs")
# Their tops jump with the last bit of a bottom, or their bottoms must be whole numbers.
_DISCRETE = frozenset({"Accuracy", "ArgMax", "BatchReindex", "Embed", "Threshold"})


@dataclass(eq=False)
class _Step(Step):
    affine: Affine | None = None
    shares_weights: bool = False


@dataclass
class Plain:
    """The model before and after, which share their values, and what became of its layers."""

    original: Draft = field(default_factory=Draft)
    result: Draft = field(default_factory=Draft)
    folded: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    # The tops of the layers that a check should not run: it gives them random numbers instead.
    given: set[Value] = field(default_factory=set)


def simplify(net: Net, outputs: Sequence[str] = ()) -> Plain:
    """Fold a trained net's layers and drop those that it does not need.

    It keeps the blobs named in `outputs`, which are by default the net's own.
    """
    plain = Plain()
    steps, latest = _read(net, plain)
    for name in outputs:
        if name not in latest:
            advice = suggestion(name, latest, "`recaffe summary` lists them")
            raise UsageError(f"{net.origin}: there is no blob {name!r}{advice}")
    kept = {latest[name] for name in outputs or net.outputs if name in latest}
    plain.original.outputs = [top for step in steps for top in step.tops if top in kept]
    steps = _fold(plain, _drop_dead(plain, steps, kept, keep_writers=not outputs), kept)
    for step in steps:
        step.in_place = _in_place(step)
        if not step.shares_weights:
            step.definition.ClearField("param")
    ends = [top for step in steps for top in step.tops if top in kept]
    plain.result = Draft(net.name, [*steps], ends)
    return plain


def _read(net: Net, plain: Plain) -> tuple[list[_Step], dict[str, Value]]:
    """The net's steps, and the last value of each name. Fills `original` and `given`."""
    layers = (wired for wired in net.layers if wired.definition.type != "Split")
    owners = Counter(weight.data_memory for wired in net.layers for weight in wired.weights)
    steps: list[_Step] = []
    latest: dict[str, Value] = {}
    # For each blob whose memory was since changed in place under another name, that name.
    stale: dict[str, str] = {}

    def refresh(name: str, keeps_name: bool) -> None:
        edited, shape = latest[stale.pop(name)], latest[name].shape
        if edited.shape == shape and not keeps_name:
            latest[name] = edited
            return
        view = pb.LayerParameter(name=f"{name}_as_edited_{len(steps)}", type="Reshape")
        view.reshape_param.shape.dim.extend([-1, *shape[1:]] if shape else [])
        latest[name] = Value(name, shape)
        steps.append(_Step(view, [], [edited], [latest[name]]))
        plain.original.steps.append(Step(copy.deepcopy(view), [], [edited], [latest[name]]))

    for layer in map(copy.deepcopy, select_layers(net.definition.layer, net.definition.state)):
        for name in _ONLY_FOR_TRAINING:
            layer.ClearField(name)
        for name in layer.bottom:
            if name in stale:
                refresh(name, keeps_name=False)
        step = _Step(copy.deepcopy(layer), [], [latest[name] for name in layer.bottom], [])
        if layer.type == "Split":
            step.tops = [Value(name, step.bottoms[0].shape) for name in layer.top]
        else:
            wired = next(layers)
            step.tops = [Value(n, top.shape) for n, top in zip(layer.top, wired.tops, strict=False)]
            step.weights = [weight.peek() for weight in wired.weights]
            step.shares_weights = any(owners[weight.data_memory] > 1 for weight in wired.weights)
            step.affine = None if any(layer.loss_weight) else affine_of(net, wired)
            make_portable(step.definition, wired)
            plain.given.update(() if is_smooth(wired) else step.tops)
        latest.update({top.name: top for top in step.tops})
        for name in set(layer.top).intersection(layer.bottom):
            memory = net.blobs[name].data_memory
            stale.update(
                {n: name for n in latest if net.blobs[n].data_memory is memory and n != name}
            )
        steps.append(step)
        plain.original.steps.append(
            Step(layer, step.weights, step.bottoms, step.tops, _in_place(step))
        )
    for name in sorted(stale.keys() & net.outputs):
        refresh(name, keeps_name=True)
    # An output that is now read on behalf of a sibling needs a view that nothing reads.
    read = {value for step in steps for value in step.bottoms}
    for name in net.outputs:
        if latest.get(name) in read:
            stale[name] = name
            refresh(name, keeps_name=True)
            steps[-1].bottoms[0].name = f"{name}_edited"
    return steps, latest


def is_smooth(wired: WiredLayer) -> bool:
    """Whether the layer is plain arithmetic, which any numbers suit and rounding barely moves."""
    kind = wired.definition.type
    has_mask = (kind, len(wired.bottoms + wired.tops)) in (("Pooling", 3), ("Upsample", 3))
    is_special = isinstance(wired.layer, HostLayer | BlobLayer) or wired.draws_random
    return not (is_special or has_mask or kind in _DISCRETE or kind == "Input" or "Loss" in kind)


def _in_place(step: Step) -> list[int]:
    pairs = zip(step.bottoms, step.tops, strict=False)
    return [index for index, (bottom, top) in enumerate(pairs) if bottom.name == top.name]


def _drop_dead(
    plain: Plain, steps: list[_Step], kept: set[Value], keep_writers: bool
) -> list[_Step]:
    needed, alive = set(kept), []
    for step in reversed(steps):
        writes_file = not step.tops and step.definition.type != "Silence"
        if (writes_file and keep_writers) or not needed.isdisjoint(step.tops):
            needed.update(step.bottoms)
            alive.append(step)
        else:
            plain.removed.append(step.definition.name)
    return alive[::-1]


def _fold(plain: Plain, steps: list[_Step], kept: set[Value]) -> list[_Step]:
    uses = Counter([*kept, *(value for step in steps for value in step.bottoms)])
    producers: dict[Value, _Step] = {}
    same: dict[Value, Value] = {}
    left = []
    for step in steps:
        step.bottoms = [same.get(value, value) for value in step.bottoms]
        name, affine = step.definition.name, step.affine
        # The step whose only top nothing else uses.
        before = producers.get(step.bottoms[0]) if step.bottoms else None
        if before and (uses[step.bottoms[0]] > 1 or len(before.tops) > 1):
            before = None
        is_idle = affine.changes_nothing if affine else step.definition.type == "Split"

        if is_idle and _can_bypass(step, uses[step.bottoms[0]], kept):
            (bottom,) = step.bottoms
            uses[bottom] += sum(uses[top] for top in step.tops) - 1
            same.update(dict.fromkeys(step.tops, bottom))
            kept.update(bottom for top in step.tops if top in kept)
            plain.removed.append(name)
        elif before and affine and _absorb(before, affine):
            before.tops = step.tops
            producers[step.tops[0]] = before
            plain.folded.append(name)
        else:
            if affine and needs_a_fork(step.definition):
                _absorb(step, Affine(np.ones(1), np.zeros(1)))
            producers.update(dict.fromkeys(step.tops, step))
            left.append(step)
    return left


def _can_bypass(step: Step, bottom_uses: int, kept: set[Value]) -> bool:
    if any(top in kept and top.name != step.bottoms[0].name for top in step.tops):
        return False
    # In Caffe, a copy may be all that shields a sibling from a Reshape and an in-place layer.
    return step.definition.type == "Split" or bottom_uses == 1


def _absorb(step: _Step, affine: Affine) -> bool:
    """Make the step's top what `affine` would make of it, if its weights can do that."""
    definition = step.definition
    if step.shares_weights or any(definition.loss_weight) or len(step.tops[0].shape) < 2:
        return False
    channels = step.tops[0].shape[1]
    if step.affine:
        step.affine = step.affine.then(affine)
        step.weights = [np.broadcast_to(part, channels).astype(np.float32) for part in step.affine]
        step.definition = pb.LayerParameter(name=definition.name, type="Scale")
        step.definition.scale_param.bias_term = True
        return True

    if definition.type not in ("Convolution", "Deconvolution", "InnerProduct"):
        return False
    # A fork's settings may put an activation or a rounding after the product.
    if unsupported_fields(definition):
        return False
    is_dense = definition.type == "InnerProduct"
    settings = definition.inner_product_param if is_dense else definition.convolution_param
    weights, *bias = step.weights
    # Otherwise the outputs are not along axis 1, where the affine step works.
    if len(step.tops[0].shape) != (2 if is_dense else weights.ndim):
        return False
    scale = np.broadcast_to(affine.scale, channels)
    if definition.type == "Deconvolution":
        grouped = weights.reshape(settings.group, -1, weights.shape[1], weights[0, 0].size)
        scaled = grouped * scale.reshape(settings.group, 1, -1, 1)
    elif is_dense and settings.transpose:
        scaled = weights * scale
    else:
        scaled = weights.reshape(channels, -1) * scale[:, None]
    shift = (bias[0] if bias else 0) * scale + affine.shift
    step.weights = [scaled.astype(np.float32).reshape(weights.shape), shift.astype(np.float32)]
    settings.ClearField("bias_term")
    return True
