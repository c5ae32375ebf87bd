"""Matching stored weights to a net's layers by name."""

from __future__ import annotations

import logging
from collections import defaultdict, deque
from collections.abc import Sequence

from recaffe.errors import FileError, ShapeError
from recaffe.formats.caffe.weights import StoredBlob, StoredLayer
from recaffe.net.blobs.blob import Blob
from recaffe.net.wiring import oddities
from recaffe.net.wiring.wired_layer import WiredLayer

logger = logging.getLogger(__name__)


def load_layers(layers: Sequence[WiredLayer], stored: Sequence[StoredLayer], origin: str) -> None:
    """Copy stored weights into the layers of the same names: all, or none if one does not fit."""
    # Layers of one name pair up in order.
    waiting: dict[str, deque[WiredLayer]] = defaultdict(deque)
    for wired in layers:
        if wired.weights:
            waiting[wired.name].append(wired)
    weightless = {wired.name for wired in layers}.difference(waiting)

    pairs: list[tuple[Blob, StoredBlob]] = []
    for layer in stored:
        if waiting.get(layer.name) and layer.blobs:
            pairs += matched(waiting[layer.name].popleft(), layer, origin)
        elif layer.blobs or layer.name not in weightless:
            logger.info("Ignoring source layer %s", layer.name)

    loaded = {blob.data_memory for blob, _ in pairs}
    left = [s.name for s in layers if any(weight.data_memory not in loaded for weight in s.weights)]
    if left and not pairs:
        offered = _some([layer.name for layer in stored if layer.blobs]) or "no weights at all"
        raise FileError(
            f"{origin}: no layer in it has the name of one in the net. Weights are matched by "
            f"name: the net has {_some(left)} and the file has {offered}"
        )
    for blob, source in pairs:
        blob.assign(source.data)
    filled = [wired for wired in layers if wired.weights and wired.name not in left]
    for wired in filled:
        for message in oddities.of_weights(wired, origin):
            logger.warning("%s: %s", wired.place, message)
    # A net that trains is looked at when it starts, since more weights may yet be loaded.
    testing = [wired for wired in filled if not wired.layer.context.training]
    if empty := oddities.on_empty_statistics(testing):
        logger.warning("%s: %s", origin, empty)
    if left:
        logger.warning("%s has no weights for %s, which stay as they were", origin, _some(left))


def matched(wired: WiredLayer, layer: StoredLayer, origin: str) -> list[tuple[Blob, StoredBlob]]:
    advice = "To learn this layer's weights afresh instead of copying them, rename the layer"
    positions = range(len(layer.blobs)) if layer.positions is None else layer.positions
    # Caffe's HDF5 files leave out what an earlier layer shares with this one.
    specs = wired.definition.param
    optional = {i for i, spec in enumerate(specs) if spec.name and layer.positions is not None}
    if {*positions, *optional} != set(range(len(wired.weights))):
        raise ShapeError(
            f"{origin}: layer {wired.name!r} has {len(layer.blobs)} weight blob(s) in the file but "
            f"{len(wired.weights)} in the net; check bias_term. {advice}"
        )
    pairs = []
    for index, source in zip(positions, layer.blobs, strict=True):
        blob = wired.weights[index]
        pairs.append((blob, source))
        # The old form, of four axes or C3D's five, lines up with the last axis.
        missing = source.data.ndim - len(blob.shape) if source.legacy else 0
        wanted = (1,) * missing + blob.shape
        if source.data.shape != wanted:
            raise ShapeError(
                f"{origin}: weight {index} of layer {wired.name!r} is {source.data.shape} in the "
                f"file but {blob.shape} in the net. {advice}"
            )
    return pairs


def _some(names: Sequence[str], most: int = 8) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more
