"""A smaller Caffe model with the same outputs: affine layers folded, idle ones gone."""

from __future__ import annotations

import copy
import difflib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe.convert.affine import Affine, affine_of
from recaffe.convert.portable import make_portable, needs_a_fork
from recaffe.errors import UsageError
from recaffe.formats.caffe.extensions import unsupported_fields
from recaffe.formats.caffe.schema import Message, pb
from recaffe.net.net import Net
from recaffe.net.wiring.rules import select_layers

_ONLY_FOR_TRAINING = ("include", "exclude", "propagate_down", "blobs")


@dataclass(eq=False)
class _Value:
    """A blob between two writes. Layers that work in place make several of one name."""

    name: str


@dataclass(eq=False)
class Step:
    definition: Message
    weights: list[NDArray[Any]]
    bottoms: list[_Value]
    tops: list[_Value]
    top_shape: tuple[int, ...] = ()
    affine: Affine | None = None
    shares_weights: bool = False


@dataclass
class Plain:
    """The model, and by name what became of the layers that it lacks."""

    name: str
    steps: list[Step] = field(default_factory=list)
    folded: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)

    @property
    def definition(self) -> Message:
        layers = [step.definition for step in self.steps]
        return pb.NetParameter(name=self.name or None, layer=layers)


def simplify(net: Net, outputs: Sequence[str] = ()) -> Plain:
    """Keeps the blobs named in `outputs`, which are by default the net's own."""
    plain = Plain(net.name)
    latest = _read(net, plain.steps)
    for name in outputs:
        if name not in latest:
            nearest = difflib.get_close_matches(name, latest, 1)
            advice = f"did you mean {nearest[0]!r}?" if nearest else "`recaffe summary` lists them"
            raise UsageError(f"{net.origin}: there is no blob {name!r}; {advice}")
    kept = {latest[name] for name in outputs or net.outputs if name in latest}
    _drop_dead(plain, kept, keep_writers=not outputs)
    _fold(plain, kept)
    _write_wiring(plain, kept)
    return plain


def _read(net: Net, steps: list[Step]) -> dict[str, _Value]:
    """Fills `steps`, and returns the last value of each name."""
    layers = (wired for wired in net.layers if wired.definition.type != "Split")
    owners = Counter(weight.data_memory for wired in net.layers for weight in wired.weights)
    latest: dict[str, _Value] = {}
    for layer in select_layers(net.definition.layer, net.definition.state):
        step = Step(copy.deepcopy(layer), [], [latest[name] for name in layer.bottom], [])
        step.tops = [_Value(name) for name in layer.top]
        latest.update({top.name: top for top in step.tops})
        steps.append(step)
        if layer.type != "Split":
            wired = next(layers)
            step.weights = [weight.peek() for weight in wired.weights]
            step.top_shape = wired.tops[0].shape if wired.tops else ()
            step.shares_weights = any(owners[weight.data_memory] > 1 for weight in wired.weights)
            step.affine = None if any(layer.loss_weight) else affine_of(net, wired)
            make_portable(step.definition, wired)
    return latest


def _drop_dead(plain: Plain, kept: set[_Value], keep_writers: bool) -> None:
    needed, alive = set(kept), []
    for step in reversed(plain.steps):
        writes_file = not step.tops and step.definition.type != "Silence"
        if (writes_file and keep_writers) or not needed.isdisjoint(step.tops):
            needed.update(step.bottoms)
            alive.append(step)
        else:
            plain.removed.append(step.definition.name)
    plain.steps = alive[::-1]


def _fold(plain: Plain, kept: set[_Value]) -> None:
    uses = Counter([*kept, *(value for step in plain.steps for value in step.bottoms)])
    producers: dict[_Value, Step] = {}
    same: dict[_Value, _Value] = {}
    steps, plain.steps = plain.steps, []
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
            plain.steps.append(step)


def _can_bypass(step: Step, bottom_uses: int, kept: set[_Value]) -> bool:
    if any(top in kept and top.name != step.bottoms[0].name for top in step.tops):
        return False
    # In Caffe, a copy may be all that shields a sibling from a Reshape and an in-place layer.
    return step.definition.type == "Split" or bottom_uses == 1


def _absorb(step: Step, affine: Affine) -> bool:
    """Make the step's top what `affine` would make of it, if its weights can do that."""
    definition = step.definition
    if step.shares_weights or any(definition.loss_weight) or len(step.top_shape) < 2:
        return False
    channels = step.top_shape[1]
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
    if len(step.top_shape) != (2 if is_dense else weights.ndim):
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


def _write_wiring(plain: Plain, kept: set[_Value]) -> None:
    used = {value for step in plain.steps for value in step.bottoms} | kept
    if spare := [top for step in plain.steps for top in step.tops if top not in used]:
        # The other parts of a Slice, say, must not become outputs.
        name = "silence"
        while any(step.definition.name == name for step in plain.steps):
            name += "_"
        plain.steps.append(Step(pb.LayerParameter(name=name, type="Silence"), [], spare, []))
    for step in plain.steps:
        definition = step.definition
        definition.bottom[:] = [value.name for value in step.bottoms]
        definition.top[:] = [value.name for value in step.tops]
        for name in _ONLY_FOR_TRAINING + (() if step.shares_weights else ("param",)):
            definition.ClearField(name)
