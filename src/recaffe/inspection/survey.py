"""A net's layers with their shapes and costs, as far as they can be worked out.

Unlike building a net, this goes on past a layer that fails, and skips only what depends on it.
"""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from recaffe import backends
from recaffe.errors import DefinitionError, FileError, RecaffeError, ShapeError, suggestion
from recaffe.formats.caffe.schema import Message, pb
from recaffe.formats.caffe.weights import StoredLayer
from recaffe.formats.files import PathLike
from recaffe.formats.readers import read_model
from recaffe.inspection.diagnostics import Diagnostics
from recaffe.inspection.entry import Entry
from recaffe.inspection.joins import advice_for_join
from recaffe.layers.base import BlobLayer, Context
from recaffe.layers.providers import class_of
from recaffe.net.blobs.synced_memory import SyncedMemory
from recaffe.net.wiring.build import Builder
from recaffe.net.wiring.loading import load_layers
from recaffe.net.wiring.rules import insert_splits, select_layers
from recaffe.net.wiring.trace import Trace
from recaffe.net.wiring.wired_layer import WiredLayer, errors_at
from recaffe.runtime.inputs import Shapes, as_input, likely_shapes, resize_inputs

__all__ = ["Entry", "Survey", "tell_apart"]

_MOST_NAMES = 8


class Survey:
    """A net that is set up as far as its mistakes allow, to be described.

    By default the phase is TRAIN for a definition that has a loss, and otherwise TEST.
    """

    def __init__(
        self,
        model: PathLike,
        weights: PathLike | None = None,
        *,
        phase: int | None = None,
        level: int | None = None,
        stages: Sequence[str] = (),
        shapes: Shapes | None = None,
    ) -> None:
        self.origin, self.weights, self.problems = str(model), weights, Diagnostics()
        self.file = read_model(model).for_shapes(shapes) if shapes else read_model(model)
        definition = self.file.definition
        self.definition: Message = definition
        state = definition.state
        if phase is not None:
            state.phase = phase
        elif not state.HasField("phase"):
            state.phase = pb.TRAIN if any(map(_is_loss, definition.layer)) else pb.TEST
        state.level = state.level if level is None else level
        state.stage.extend(stages)
        self.name: str = definition.name or Path(model).stem
        self.training: bool = state.phase == pb.TRAIN

        with errors_at(self.origin):
            layers = select_layers(definition.layer, state)
        self.entries = _connect(copy.deepcopy(layers))
        resize_inputs(layers, shapes or {}, self.origin)
        context = Context(self.training, np.random.SeedSequence(0), Path(model).parent)
        self._builder = Builder(self.origin, context, backends.select("reference"))
        self.layers = self._builder.layers
        self._set_up(layers)
        self._measure()
        stored = self.file.read_weights(weights) if weights else self.file.own_weights
        if stored is not None:
            with self.problems.gathering():
                load_layers(self.layers, stored, str(weights or model))
                self._note_trained(stored)
        tell_apart(self.layers)

    @property
    def is_complete(self) -> bool:
        """Whether every layer was set up as written, with no stand-in."""
        return all(e.wired and e.wired.definition.type == e.definition.type for e in self.entries)

    def new_trace(self) -> Trace:
        return Trace(self._builder.random_key, {})

    def _set_up(self, layers: list[Message]) -> None:
        """Set up each layer that can be, and leave any stand-ins in `self.definition`."""
        copies = copy.deepcopy(layers)
        places = {id(layer): index for index, layer in enumerate(copies)}
        for layer in insert_splits(copies):
            if not layer.HasField("phase"):
                layer.phase = self.definition.state.phase
            if (index := places.get(id(layer))) is None:
                if layer.bottom[0] in self._builder.blobs:
                    with self.problems.gathering():
                        self._builder.add_all([layer])
                continue
            entry, count = self.entries[index], len(self.layers)
            place = f"{self.origin}: layer {layer.name!r} ({layer.type})"
            failed = (source[0] for source in entry.sources if source and not source[0].wired)
            if source := next(failed, None):
                entry.blocked_by = source.blocked_by or source
            with self.problems.gathering(index):
                with errors_at(place):
                    self._check_bottoms(entry)
                    if entry.blocked_by:
                        class_of(layer, Path(self.origin).parent)
                if not entry.blocked_by and (stand_in := self._add(layer, index)):
                    layers[index].CopyFrom(stand_in)
            if len(self.layers) > count:
                entry.wired = self.layers[-1]
                entry.shapes = [top.shape for top in entry.wired.tops]
        if unchecked := [repr(entry.name) for entry in self.entries if entry.blocked_by]:
            names = ", ".join(unchecked[:_MOST_NAMES]) + " and more" * (
                len(unchecked) > _MOST_NAMES
            )
            self.problems.warn(
                f"{self.origin}: {len(unchecked)} layer(s) depend on one that could not be set up, "
                f"so their shapes and settings went unchecked: {names}"
            )

    def _check_bottoms(self, entry: Entry) -> None:
        """Refuse a bottom that no earlier layer makes, and suggest the nearest name.

        The builder would suggest only from the layers that it could set up.
        """
        for name, source in zip(entry.definition.bottom, entry.sources, strict=True):
            if source is None:
                tops = [top for each in self.entries[: entry.index] for top in each.definition.top]
                advice = suggestion(name, tops, "check the layers' order")
                raise DefinitionError(f"no earlier layer of this phase has a top {name!r}{advice}")

    def _note_trained(self, stored: Sequence[StoredLayer]) -> None:
        """Mark the layers that the weights file fills.

        Layers of one name take the file's in order.
        """
        left = Counter(layer.name for layer in stored if layer.blobs)
        for entry in self.entries:
            if entry.wired and entry.wired.weights:
                entry.is_trained = left[entry.name] > 0
                left[entry.name] -= 1

    def _add(self, layer: Message, index: int) -> Message | None:
        """Add a layer to the net. If it is a source that fails, return what stands in for it."""
        try:
            self._builder.add_all([layer])
        except RecaffeError as error:
            if isinstance(error, ShapeError) and (advice := advice_for_join(self.entries[index])):
                raise ShapeError(f"{error}{advice}") from None
            if layer.bottom or not layer.top or layer.type == "Input":
                raise
            # The data may well be on another machine.
            report = self.problems.warn if isinstance(error, FileError) else self.problems.fail
            cause = str(error).removesuffix(".")
            if not (shapes := likely_shapes(layer)):
                report(f"{cause}. To go on without it, give --shape N,C,H,W.", index)
                return None
            report(f"{cause}. Going on with {shapes[0]}; --shape gives another.", index)
            for name in layer.top:
                self._builder.blobs.pop(name, None)
            stand_in = as_input(layer, shapes)
            self._builder.add_all([stand_in])
            return stand_in
        return None

    def _measure(self) -> None:
        counted: set[SyncedMemory] = set()
        for entry in self.entries:
            if not (wired := entry.wired):
                continue
            weights = {
                w.data_memory: w.count for w in wired.weights if w.data_memory not in counted
            }
            entry.parameters = sum(weights.values())
            counted.update(weights)
            for top, shape in zip(wired.tops, entry.shapes, strict=True):
                if top not in wired.bottoms and not wired.aliases_bottom:
                    entry.blob_bytes += 4 * math.prod(shape)
            if not isinstance(wired.layer, BlobLayer):
                trace = self.new_trace()
                # A later layer in place may have given the blob another shape.
                for blob, source in zip(wired.bottoms, entry.sources, strict=True):
                    assert source
                    trace.data[blob] = trace.graph.input(source[0].shapes[source[1]])
                trace.forward(wired)
                entry.nodes = trace.graph.nodes


def tell_apart(layers: Sequence[WiredLayer]) -> None:
    """Number the layers that repeat a name, so that each is credited with its own kernels."""
    seen: Counter[str] = Counter()
    for wired in layers:
        seen[wired.name] += 1
        if (count := seen[wired.name]) > 1:
            wired.layer.name = f"{wired.name}\0{count}"


def _is_loss(layer: Message) -> bool:
    return "Loss" in layer.type or any(layer.loss_weight)


def _connect(layers: Sequence[Message]) -> list[Entry]:
    writers: dict[str, tuple[Entry, int]] = {}
    entries = []
    for index, layer in enumerate(layers):
        entries.append(Entry(index, layer, [writers.get(name) for name in layer.bottom]))
        writers.update({name: (entries[-1], top) for top, name in enumerate(layer.top)})
    return entries
