"""From a definition to sites and blobs, checking everything on the way."""

from __future__ import annotations

import dataclasses
import difflib
import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from recaffe.backends.base import Backend
from recaffe.errors import DefinitionError, ShapeError
from recaffe.formats.blobs import blob_to_array
from recaffe.formats.extensions import unsupported_fields
from recaffe.formats.schema import Message, pb
from recaffe.formats.weights import StoredBlob, StoredLayer
from recaffe.graph.ops import Shape
from recaffe.layers.base import MANY, BlobLayer, Context, HostLayer, Layer, Weight
from recaffe.layers.fillers import check_filler, fill
from recaffe.layers.providers import class_of
from recaffe.net.blob import Blob, checked_shape
from recaffe.net.cell import Cell
from recaffe.net.loading import matched
from recaffe.net.site import Site, errors_at
from recaffe.net.trace import Trace

logger = logging.getLogger(__name__)


class Learnable(NamedTuple):
    """A weight, once however many layers share it, in the order of a solver's history."""

    blob: Blob
    lr_mult: float
    decay_mult: float


class Builder:
    def __init__(self, origin: str, context: Context, backend: Backend) -> None:
        self.sites: list[Site] = []
        self.blobs: dict[str, Blob] = {}
        self.learnables: list[Learnable] = []
        self.unconsumed: set[str] = set()
        self.random_key = Cell(backend)
        self.random_key.dtype = "int32"
        self._origin, self._context, self._backend = origin, context, backend
        self._shared: dict[str, tuple[int, Message]] = {}
        self._split_tops: set[Blob] = set()

    def add_all(self, definitions: Sequence[Message]) -> None:
        self._edited_in_place = {n for d in definitions for n in d.top if n in d.bottom}
        for definition in definitions:
            place = f"{self._origin}: layer {definition.name!r} ({definition.type})"
            logger.info("Creating Layer %s", definition.name)
            with errors_at(place):
                self._add(definition, place)

    def _add(self, definition: Message, place: str) -> None:
        layer_seed, weight_seed = self._context.seed.spawn(2)
        training = definition.phase == pb.TRAIN
        context = dataclasses.replace(self._context, training=training, seed=layer_seed)
        layer = class_of(definition, context.folder)(definition, context)
        if refused := [f for f in unsupported_fields(definition) if f not in layer.fork_fields]:
            raise DefinitionError(
                f"{', '.join(refused)} would change the result and is not supported; remove it "
                "if the model does not depend on it"
            )
        _check_counts(layer)
        site = Site(len(self.sites), layer, place, [*map(self._consume, definition.bottom)], [])
        self._connect_tops(site)

        if isinstance(layer, BlobLayer):
            layer.attach(site.bottoms, site.tops, site.weights, lambda s: self._new_weight(site, s))
            learned = [True] * len(site.weights)
        else:
            declared = layer.setup([blob.shape for blob in site.bottoms])
            for weight, seed in zip(declared, weight_seed.spawn(len(declared)), strict=True):
                site.weights.append(self._new_weight(site, weight.shape))
                _fill_later(site.weights[-1], weight, seed)
            learned = [weight.learned for weight in declared]
        site.learned = learned
        if definition.blobs and site.weights:
            _take_inline_weights(site)
        self._register_weights(site)
        self._size_tops(site)
        self._weigh_losses(site)
        self.sites.append(site)

    def _consume(self, name: str) -> Blob:
        if name not in self.blobs:
            nearest = difflib.get_close_matches(name, self.blobs, 1)
            advice = f"did you mean {nearest[0]!r}?" if nearest else "check the layers' order"
            raise DefinitionError(f"no earlier layer of this phase has a top {name!r}; {advice}")
        self.unconsumed.discard(name)
        return self.blobs[name]

    def _connect_tops(self, site: Site) -> None:
        definition = site.layer.definition
        if site.layer.shares_data:
            # Sharing must not let an in-place layer reach into a sibling branch.
            edited = not self._edited_in_place.isdisjoint(definition.top)
            guarded = site.bottoms[0] in self._split_tops or len(definition.top) > 1
            in_place = definition.bottom[0] in definition.top
            site.aliases_bottom = not in_place and not (edited and guarded)
        for index, name in enumerate(definition.top):
            if definition.bottom[index : index + 1] != [name]:
                if name in self.blobs:
                    raise DefinitionError(
                        f"top {name!r} is already produced by an earlier layer, and this one does "
                        "not work on it in place (as the only layer to use it); rename the top"
                    )
                self.blobs[name] = self._new_blob(name)
                if site.aliases_bottom:
                    self.blobs[name].data_cell = site.bottoms[0].data_cell
                    if definition.type != "Split":
                        self.blobs[name].diff_cell = site.bottoms[0].diff_cell
                    if guarded:
                        self._split_tops.add(self.blobs[name])
            site.tops.append(self.blobs[name])
            self.unconsumed.add(name)
        if not site.tops and site.layer.loss_weight:
            site.tops.append(self._new_blob("(automatic)"))
            self.blobs["(automatic)"] = site.tops[0]

    def _new_blob(self, name: str) -> Blob:
        return Blob(name, Cell(self._backend), Cell(self._backend))

    def _new_weight(self, site: Site, shape: Shape) -> Blob:
        name = f"{site.name}[{len(site.weights)}]"
        blob = Blob(name, Cell(self._backend, is_weight=True), Cell(self._backend))
        blob.reshape(*shape)
        return blob

    def _register_weights(self, site: Site) -> None:
        specs = list(site.layer.definition.param)
        if len(specs) > len(site.weights):
            raise DefinitionError(
                f"there are {len(specs)} param entries but only {len(site.weights)} weight "
                "blob(s); remove the extra ones"
            )
        specs += [pb.ParamSpec() for _ in site.weights[len(specs) :]]
        for blob, spec, is_learned in zip(site.weights, specs, site.learned, strict=True):
            lr_mult = spec.lr_mult if is_learned else 0.0
            if not is_learned and spec.HasField("lr_mult") and spec.lr_mult:
                raise DefinitionError(f"{blob.name} holds statistics, so its lr_mult must be 0")
            site.weight_gradients.append(lr_mult != 0)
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
        blob.data_cell, blob.diff_cell = owner.data_cell, owner.diff_cell
        for field in ("lr_mult", "decay_mult"):
            if spec.HasField(field):
                value = getattr(spec, field)
                if first.HasField(field) and getattr(first, field) != value:
                    raise DefinitionError(
                        f"param {spec.name!r} has another {field} in {owner.name}"
                    )
                self.learnables[index] = self.learnables[index]._replace(**{field: value})

    def _size_tops(self, site: Site) -> None:
        layer = site.layer
        if isinstance(layer, HostLayer):
            for shape, dtype in layer.expected_results([blob.shape for blob in site.bottoms]):
                site.feeds.append(Cell(self._backend))
                site.feeds[-1].shape, site.feeds[-1].dtype = shape, dtype
        for index in size_tops(site, Trace(self.random_key, {})):
            top = site.tops[index]
            shape, value = layer.initial_top(index)
            top.reshape(*shape)
            site.held_tops.append(top)
            if value:
                top.data_cell.assign(np.full(shape, value, np.float32))
        for top in site.tops:
            logger.info("Top shape: %s(%d)", "".join(f"{n} " for n in top.shape), top.count)

    def _weigh_losses(self, site: Site) -> None:
        given = list(site.layer.definition.loss_weight)
        if given and len(given) != len(site.tops):
            raise DefinitionError(f"give one loss_weight for each of the {len(site.tops)} top(s)")
        default = [site.layer.loss_weight] + [0.0] * len(site.tops)
        site.loss_weights = given or default[: len(site.tops)]
        for top, weight in zip(site.tops, site.loss_weights, strict=True):
            if weight:
                top.diff_cell.assign(np.full(top.shape, weight, np.float32))
                logger.info("    with loss weight %g", weight)


def size_tops(site: Site, trace: Trace) -> list[int]:
    """Give the tops the shapes that the bottoms imply. Returns the indices of those left alone."""
    layer = site.layer
    if isinstance(layer, BlobLayer):
        layer.reshape_blobs()
        return []
    hosted = []
    if isinstance(layer, HostLayer):
        expected = layer.expected_results([blob.shape for blob in site.bottoms])
        hosted = [trace.graph.input(shape, dtype) for shape, dtype in expected]
    trace.forward(site, hosted)
    tops = trace.layers[site].tops
    for blob, top in zip(site.tops, tops, strict=True):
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


def _take_inline_weights(site: Site) -> None:
    """A definition may hold a layer's weights, as a caffemodel does."""
    definition = site.layer.definition
    stored = [StoredBlob(blob_to_array(b), not b.HasField("shape")) for b in definition.blobs]
    for blob, source in matched(site, StoredLayer(site.name, "", stored), "its `blobs`"):
        blob.data_cell.assign(source.data.reshape(blob.shape))
    definition.ClearField("blobs")


def _fill_later(blob: Blob, weight: Weight, seed: np.random.SeedSequence) -> None:
    """Weights are usually about to be loaded, so drawing them waits until they are read."""
    filler = weight.filler
    if isinstance(filler, float | int):
        filler = pb.FillerParameter(value=filler)
    check_filler(filler, weight.shape)
    if filler.type != "constant" or filler.value:
        blob.data_cell.defer(
            weight.shape,
            lambda cell: cell.assign(fill(filler, weight.shape, np.random.default_rng(seed))),
        )
