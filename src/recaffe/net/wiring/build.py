"""From a definition to wired layers and blobs, checking everything on the way."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from recaffe.backends.base import Backend
from recaffe.errors import DefinitionError, ShapeError, suggestion
from recaffe.formats.caffe.blobs import blob_to_array
from recaffe.formats.caffe.extensions import unsupported_fields
from recaffe.formats.caffe.schema import Message, pb
from recaffe.formats.caffe.weights import StoredBlob, StoredLayer
from recaffe.graph.ops import Shape
from recaffe.layers.base import MANY, BlobLayer, Context, HostLayer, Layer, Weight
from recaffe.layers.fillers import check_filler, fill
from recaffe.layers.providers import class_of
from recaffe.net.blobs.blob import Blob, checked_shape
from recaffe.net.blobs.mirror import host_room
from recaffe.net.blobs.synced_memory import SyncedMemory, WeightStamp
from recaffe.net.wiring import oddities
from recaffe.net.wiring.loading import matched
from recaffe.net.wiring.trace import Trace
from recaffe.net.wiring.wired_layer import WiredLayer, errors_at

logger = logging.getLogger(__name__)

LayerFactory = Callable[[Message, Context], Layer]


class Learnable(NamedTuple):
    """A weight, once however many layers share it, in the order of a solver's history."""

    blob: Blob
    lr_mult: float
    decay_mult: float


class Builder:
    """Adds layers one by one. `own_types` are layers that only this net has."""

    def __init__(
        self,
        origin: str,
        context: Context,
        backend: Backend,
        own_types: Mapping[str, LayerFactory] | None = None,
        *,
        is_quiet: bool = False,
    ) -> None:
        self._log_level = logging.DEBUG if is_quiet else logging.INFO
        self._warning_level = logging.DEBUG if is_quiet else logging.WARNING
        self._own_types = own_types or {}
        self.layers: list[WiredLayer] = []
        self.blobs: dict[str, Blob] = {}
        self.learnables: list[Learnable] = []
        self.unconsumed: set[str] = set()
        self.stamp = WeightStamp()
        self.random_key = SyncedMemory(backend)
        self.random_key.dtype = "int32"
        self._origin, self.context, self._backend = origin, context, backend
        self._shared: dict[str, tuple[int, Message]] = {}
        # The type of the last layer that wrote each memory.
        self._sources: dict[SyncedMemory, str] = {}

    def add_all(self, definitions: Sequence[Message]) -> None:
        for definition in definitions:
            place = f"{self._origin}: layer {definition.name!r} ({definition.type})"
            logger.log(self._log_level, "Creating Layer %s", definition.name)
            with errors_at(place):
                self._add(definition, place)
        for name in self.unconsumed:
            self.blobs[name].diff_memory.is_fed = True

    def _add(self, definition: Message, place: str) -> None:
        layer_seed, weight_seed = self.context.seed.spawn(2)
        training = definition.phase == pb.TRAIN
        context = dataclasses.replace(self.context, training=training, seed=layer_seed)
        new_layer = self._own_types.get(definition.type) or class_of(definition, context.folder)
        layer = new_layer(definition, context)
        if refused := [f for f in unsupported_fields(definition) if f not in layer.fork_fields]:
            raise DefinitionError(
                f"{', '.join(refused)} would change the result and is not supported; remove it "
                "if the model does not depend on it"
            )
        _check_counts(layer)
        wired = WiredLayer(
            len(self.layers), layer, place, [*map(self._consume, definition.bottom)], []
        )
        self._connect_tops(wired)

        if isinstance(layer, BlobLayer):
            layer.attach(
                wired.bottoms, wired.tops, wired.weights, lambda s: self._new_weight(wired, s)
            )
            learned = [True] * len(wired.weights)
        else:
            declared = layer.setup([blob.shape for blob in wired.bottoms])
            for weight, seed in zip(declared, weight_seed.spawn(len(declared)), strict=True):
                wired.weights.append(self._new_weight(wired, weight.shape))
                _fill_later(wired.weights[-1], weight, seed)
            learned = [weight.learned for weight in declared]
        wired.learned = learned
        if definition.blobs and wired.weights:
            _take_inline_weights(wired)
        self._register_weights(wired)
        self._size_tops(wired)
        self._weigh_losses(wired)
        self.layers.append(wired)

    def _consume(self, name: str) -> Blob:
        if name not in self.blobs:
            advice = suggestion(name, self.blobs, "check the layers' order")
            raise DefinitionError(f"no earlier layer of this phase has a top {name!r}{advice}")
        self.unconsumed.discard(name)
        return self.blobs[name]

    def _connect_tops(self, wired: WiredLayer) -> None:
        definition = wired.definition
        is_trivial = len(definition.bottom) == len(definition.top) == 1
        if wired.layer.shares_data or (is_trivial and definition.type in ("Concat", "Slice")):
            wired.aliases_bottom = definition.bottom[0] not in definition.top
        for index, name in enumerate(definition.top):
            if definition.bottom[index : index + 1] != [name]:
                if name in self.blobs:
                    raise DefinitionError(
                        f"top {name!r} is already produced by an earlier layer, and this one does "
                        "not work on it in place (as the only layer to use it); rename the top"
                    )
                self.blobs[name] = self._new_blob(name)
                if wired.aliases_bottom:
                    self.blobs[name].data_memory = wired.bottoms[0].data_memory
                    if definition.type != "Split":
                        self.blobs[name].diff_memory = wired.bottoms[0].diff_memory
            wired.tops.append(self.blobs[name])
            self.unconsumed.add(name)
        if not wired.tops and wired.layer.loss_weight:
            wired.tops.append(self._new_blob("(automatic)"))
            self.blobs["(automatic)"] = wired.tops[0]

    def _new_blob(self, name: str) -> Blob:
        return Blob(name, SyncedMemory(self._backend), SyncedMemory(self._backend))

    def _new_weight(self, wired: WiredLayer, shape: Shape) -> Blob:
        name = f"{wired.name}[{len(wired.weights)}]"
        blob = Blob(name, SyncedMemory(self._backend, self.stamp), SyncedMemory(self._backend))
        blob.reshape(*shape)
        return blob

    def _register_weights(self, wired: WiredLayer) -> None:
        specs = list(wired.definition.param)
        if len(specs) > len(wired.weights):
            raise DefinitionError(
                f"there are {len(specs)} param entries but only {len(wired.weights)} weight "
                "blob(s); remove the extra ones"
            )
        specs += [pb.ParamSpec() for _ in wired.weights[len(specs) :]]
        for blob, spec, is_learned in zip(wired.weights, specs, wired.learned, strict=True):
            lr_mult = spec.lr_mult if is_learned else 0.0
            if not is_learned and spec.HasField("lr_mult") and spec.lr_mult:
                raise DefinitionError(f"{blob.name} holds statistics, so its lr_mult must be 0")
            wired.weight_gradients.append(lr_mult != 0)
            if spec.name in self._shared:
                self._share(blob, spec)
                continue
            if spec.name:
                self._shared[spec.name] = len(self.learnables), spec
            self.learnables.append(Learnable(blob, lr_mult, spec.decay_mult))

    def _share(self, blob: Blob, spec: Message) -> None:
        index, first = self._shared[spec.name]
        owner = self.learnables[index].blob
        permissive = spec.share_mode == spec.PERMISSIVE
        if owner.count != blob.count or (owner.shape != blob.shape and not permissive):
            raise ShapeError(
                f"param {spec.name!r} is {blob.shape} here but {owner.shape} in {owner.name}"
            )
        blob.data_memory, blob.diff_memory = owner.data_memory, owner.diff_memory
        for field in ("lr_mult", "decay_mult"):
            if spec.HasField(field):
                value = getattr(spec, field)
                if first.HasField(field) and getattr(first, field) != value:
                    raise DefinitionError(
                        f"param {spec.name!r} has another {field} in {owner.name}"
                    )
                self.learnables[index] = self.learnables[index]._replace(**{field: value})

    def _size_tops(self, wired: WiredLayer) -> None:
        layer = wired.layer
        if isinstance(layer, HostLayer):
            for shape, dtype in layer.expected_results([blob.shape for blob in wired.bottoms]):
                wired.feeds.append(SyncedMemory(self._backend))
                wired.feeds[-1].shape, wired.feeds[-1].dtype = shape, dtype
        trace = Trace(self.random_key, {})
        for index in size_tops(wired, trace):
            top = wired.tops[index]
            shape, value = layer.initial_top(index)
            top.reshape(*shape)
            wired.held_tops.append(top)
            top.data_memory.is_fed = True
            if value:
                top.data_memory.assign(np.full(shape, value, np.float32))
        for top in wired.tops:
            logger.log(
                self._log_level, "Top shape: %s(%d)", "".join(f"{n} " for n in top.shape), top.count
            )
        source = self._sources.get(wired.bottoms[0].data_memory) if wired.bottoms else None
        for message in oddities.of_definition(wired, trace.graph.nodes, source):
            logger.log(self._warning_level, "%s: %s", wired.place, message)
        self._sources.update({top.data_memory: wired.definition.type for top in wired.written_tops})

    def _weigh_losses(self, wired: WiredLayer) -> None:
        given = list(wired.definition.loss_weight)
        if given and len(given) != len(wired.tops):
            raise DefinitionError(f"give one loss_weight for each of the {len(wired.tops)} top(s)")
        default = [wired.layer.loss_weight] + [0.0] * len(wired.tops)
        wired.loss_weights = given or default[: len(wired.tops)]
        for top, weight in zip(wired.tops, wired.loss_weights, strict=True):
            if weight:
                top.diff_memory.assign(np.full(top.shape, weight, np.float32))
                logger.log(self._log_level, "    with loss weight %g", weight)


def size_tops(wired: WiredLayer, trace: Trace) -> list[int]:
    """Give the tops the shapes that the bottoms imply. Returns the indices of those left alone."""
    layer = wired.layer
    if isinstance(layer, BlobLayer):
        layer.reshape_blobs()
        return []
    hosted = []
    if isinstance(layer, HostLayer):
        expected = layer.expected_results([blob.shape for blob in wired.bottoms])
        hosted = [trace.graph.input(shape, dtype) for shape, dtype in expected]
    trace.forward(wired, hosted)
    tops = trace.layers[wired].tops
    for blob, top in zip(wired.tops, tops, strict=True):
        if top is not None:
            blob.shape = checked_shape(blob.name, top.shape)
    return [index for index, top in enumerate(tops) if top is None]


def _check_counts(layer: Layer) -> None:
    definition = layer.definition
    tops = len(definition.top) or int(bool(layer.loss_weight))
    for what, count, (least, most) in (
        ("bottom", len(definition.bottom), layer.bottom_count),
        ("top", tops, layer.top_count),
    ):
        if not least <= count <= most:
            limit = f"{least} or more" if most == MANY else f"{least} to {most}"
            wanted = least if least == most else limit
            raise DefinitionError(f"it has {count} {what}(s), but takes {wanted}")
    if len(definition.propagate_down) not in (0, len(definition.bottom)):
        raise DefinitionError("give one propagate_down for each bottom, or none")


def _take_inline_weights(wired: WiredLayer) -> None:
    """Load the weights that a definition holds itself, as a caffemodel does."""
    definition = wired.definition
    stored = [StoredBlob(blob_to_array(b), not b.HasField("shape")) for b in definition.blobs]
    for blob, source in matched(wired, StoredLayer(wired.name, "", stored), "its `blobs`"):
        blob.assign(source.data)
    definition.ClearField("blobs")


def _fill_later(blob: Blob, weight: Weight, seed: np.random.SeedSequence) -> None:
    """Fill a weight when it is first read, since it is usually loaded before that."""
    filler = weight.filler
    if isinstance(filler, float | int):
        filler = pb.FillerParameter(value=filler)
    check_filler(filler, weight.shape)

    def draw(memory: SyncedMemory) -> None:
        with host_room(blob.count):
            memory.assign(fill(filler, weight.shape, np.random.default_rng(seed)))

    if filler.type != "constant" or filler.value:
        blob.data_memory.defer(weight.shape, draw)
