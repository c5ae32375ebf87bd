"""Cutting a range of layers at its host calls."""

from __future__ import annotations

from collections.abc import Sequence

from recaffe.layers.base import BlobLayer, HostLayer
from recaffe.net.blobs.blob import Blob
from recaffe.net.wiring.wired_layer import WiredLayer


class Segment:
    """Layers that run as one program, once the host calls among them have been made.

    A layer that works on blobs is a segment by itself, and has no program.
    """

    def __init__(self, layers: Sequence[WiredLayer]) -> None:
        self.layers = layers
        self.hosts = [
            (wired, wired.layer) for wired in layers if isinstance(wired.layer, HostLayer)
        ]
        self.blob_layer = layers[0].layer if isinstance(layers[0].layer, BlobLayer) else None
        made: set[Blob] = set()
        # The blobs whose shapes decide all the others.
        self.inputs: list[Blob] = []
        for wired in layers:
            self.inputs += [blob for blob in wired.bottoms if blob not in made]
            made.update(top for top in wired.tops if top not in wired.held_tops)

    def shapes(self) -> tuple[object, ...]:
        feeds = [(feed.shape, feed.dtype) for wired, _ in self.hosts for feed in wired.feeds]
        return (*[blob.shape for blob in self.inputs], *feeds)


def cut(layers: Sequence[WiredLayer]) -> list[Segment]:
    runs: list[list[WiredLayer]] = []
    for wired in layers:
        layer = wired.layer
        needs_values = isinstance(layer, HostLayer) and layer.host_bottoms
        if not runs or needs_values or _on_blobs(wired) or _ends_segment(runs[-1][-1]):
            runs.append([])
        runs[-1].append(wired)
    return [Segment(run) for run in runs]


def _ends_segment(wired: WiredLayer) -> bool:
    return _on_blobs(wired) or (isinstance(wired.layer, HostLayer) and wired.layer.shapes_vary)


def _on_blobs(wired: WiredLayer) -> bool:
    return isinstance(wired.layer, BlobLayer)
