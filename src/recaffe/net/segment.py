"""Cutting a range of layers at its host calls."""

from __future__ import annotations

from collections.abc import Sequence

from recaffe.layers.base import BlobLayer, HostLayer
from recaffe.net.blob import Blob
from recaffe.net.site import Site


class Segment:
    """Layers that run as one program, once the host calls among them have been made.

    A layer that works on blobs is a segment by itself, and has no program.
    """

    def __init__(self, sites: Sequence[Site]) -> None:
        self.sites = sites
        self.hosts = [(site, site.layer) for site in sites if isinstance(site.layer, HostLayer)]
        self.blob_layer = sites[0].layer if isinstance(sites[0].layer, BlobLayer) else None
        made: set[Blob] = set()
        # The blobs whose shapes decide all the others.
        self.inputs: list[Blob] = []
        for site in sites:
            self.inputs += [blob for blob in site.bottoms if blob not in made]
            made.update(top for top in site.tops if top not in site.held_tops)

    def shapes(self) -> tuple[object, ...]:
        feeds = [(feed.shape, feed.dtype) for site, _ in self.hosts for feed in site.feeds]
        return (*[blob.shape for blob in self.inputs], *feeds)


def cut(sites: Sequence[Site]) -> list[Segment]:
    runs: list[list[Site]] = []
    for site in sites:
        layer = site.layer
        needs_values = isinstance(layer, HostLayer) and layer.host_bottoms
        if not runs or needs_values or _on_blobs(site) or _ends_segment(runs[-1][-1]):
            runs.append([])
        runs[-1].append(site)
    return [Segment(run) for run in runs]


def _ends_segment(site: Site) -> bool:
    return _on_blobs(site) or (isinstance(site.layer, HostLayer) and site.layer.shapes_vary)


def _on_blobs(site: Site) -> bool:
    return isinstance(site.layer, BlobLayer)
