"""Caffe's rules for which layers a net has, and which of them run backward."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Sequence

from recaffe.errors import DefinitionError
from recaffe.formats.caffe.schema import Message, pb
from recaffe.net.blobs.blob import Blob
from recaffe.net.wiring.wired_layer import WiredLayer


def in_state(
    definition: Message, phase: int | None, level: int | None = None, stages: Sequence[str] = ()
) -> Message:
    """A copy in this phase and at this level, where they are given, with these stages added."""
    definition = copy.deepcopy(definition)
    state = definition.state
    state.phase = state.phase if phase is None else phase
    state.level = state.level if level is None else level
    state.stage.extend([stages] if isinstance(stages, str) else stages)
    return definition


def select_layers(layers: Sequence[Message], state: Message) -> list[Message]:
    """The layers whose include and exclude rules admit this phase, level and stages."""
    selected = []
    for layer in layers:
        if layer.include and layer.exclude:
            raise DefinitionError(f"layer {layer.name!r} has include and exclude; keep only one")
        matches = any(_meets(state, rule) for rule in layer.include or layer.exclude)
        if matches == bool(layer.include):
            selected.append(layer)
    return selected


def _meets(state: Message, rule: Message) -> bool:
    return (
        (not rule.HasField("phase") or rule.phase == state.phase)
        and (not rule.HasField("min_level") or state.level >= rule.min_level)
        and (not rule.HasField("max_level") or state.level <= rule.max_level)
        and set(rule.stage) <= set(state.stage)
        and set(rule.not_stage).isdisjoint(state.stage)
    )


def insert_splits(layers: Sequence[Message]) -> list[Message]:
    """Give each use of a blob that is used several times a name of its own. Edits `layers`.

    A loss_weight counts as a use. Bottoms that nothing produces are left for the net to report.
    """
    writers: dict[str, tuple[int, int]] = {}
    uses: Counter[tuple[int, int]] = Counter()
    sources = []
    for index, layer in enumerate(layers):
        sources.append([writers.get(name) for name in layer.bottom])
        uses.update(source for source in sources[-1] if source)
        writers.update({name: (index, top) for top, name in enumerate(layer.top)})
        uses.update((index, top) for top, weight in enumerate(layer.loss_weight) if weight)

    result = []
    branches: dict[tuple[int, int], list[str]] = {}
    for index, layer in enumerate(layers):
        for bottom, source in enumerate(sources[index]):
            if source and source in branches:
                layer.bottom[bottom] = branches[source].pop(0)
        result.append(layer)
        for top, blob in enumerate(layer.top):
            count = uses[index, top]
            if count < 2:
                continue
            name = f"{blob}_{layer.name}_{top}_split"
            tops = branches[index, top] = [f"{name}_{branch}" for branch in range(count)]
            split = pb.LayerParameter(name=name, type="Split", bottom=[blob], top=tops)
            if top < len(layer.loss_weight) and layer.loss_weight[top]:
                split.loss_weight.extend([layer.loss_weight[top]] + [0] * (count - 1))
                layer.loss_weight[top] = 0
                tops.pop(0)
            result.append(split)
    return result


def mark_backward(layers: Sequence[WiredLayer], force: bool) -> None:
    """Find what lies between something learnable and a loss. `weight_gradients` must be set."""
    learnable: set[Blob] = set()
    for wired in layers:
        told = wired.definition.propagate_down
        wired.bottom_gradients = list(told) or [blob in learnable for blob in wired.bottoms]
        wired.needs_backward = any(wired.weight_gradients) or not learnable.isdisjoint(
            wired.bottoms
        )
        if wired.needs_backward:
            learnable.update(wired.tops)

    under_loss: set[Blob] = set()
    skipped: set[Blob] = set()
    for wired in reversed(layers):
        feeds_loss = any(wired.loss_weights) or not under_loss.isdisjoint(wired.tops)
        if not feeds_loss or (wired.needs_backward and skipped.issuperset(wired.tops)):
            wired.needs_backward = False
            wired.bottom_gradients = [False] * len(wired.bottoms)
        if feeds_loss:
            under_loss.update(wired.bottoms)
        wanted = zip(wired.bottoms, wired.bottom_gradients, strict=True)
        skipped.update(blob for blob, gets_gradient in wanted if not gets_gradient)

    for wired in layers:
        if force:
            wired.needs_backward = True
            wired.weight_gradients = list(wired.learned)
        wired.bottom_gradients = [
            (wanted or force) and bottom < wired.layer.differentiable_bottoms
            for bottom, wanted in enumerate(wired.bottom_gradients)
        ]
