"""Pooling over regions of interest: rows (image, first corner, last corner), with x first.

The host finds each region's bins, with the forks' float32 rounding, and the device pools them.
"""

from __future__ import annotations

import functools
import itertools
import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe.errors import DefinitionError, ShapeError
from recaffe.graph import functions as fn
from recaffe.graph.ops import Shape
from recaffe.graph.tensor import Tensor, replaced
from recaffe.layers.base import Call, HostLayer, Tops, Weight, register
from recaffe.vision.boxes import Floats

# Beyond any map, and small enough for float32 to count in.
_FAR = 1 << 22


def _rounded(values: Floats) -> Floats:
    """Round as C does, with halves away from zero."""
    return np.trunc(values + np.copysign(0.5, values, dtype=np.float64)).astype(np.float32)


class _RegionPooling(HostLayer):
    """Pooling of regions into bins, whose starts and ends the host gives.

    They are (2, regions, bins) for each spatial axis.
    """

    bottom_count = (2, 2)
    host_bottoms = (1,)
    differentiable_bottoms = 1
    bins: Shape

    @abstractmethod
    def edges(self, first: Floats, last: Floats, bins: int) -> Floats:
        """The starts and ends of the bins, given the regions' ends (R, 1) on one axis."""

    def _count(self, regions: Shape) -> int:
        width = 1 + 2 * len(self.bins)
        if not regions or math.prod(regions[1:]) != width:
            raise ShapeError(f"the second bottom must be regions (R, {width}), not {regions}")
        return regions[0]

    def expected_results(self, shapes: Sequence[Shape]) -> Sequence[tuple[Shape, str]]:
        return [((2, self._count(shapes[1]), bins), "float32") for bins in self.bins]

    def call_host(self, bottoms: Sequence[NDArray[np.float32]]) -> Sequence[NDArray[Any]]:
        rank = len(self.bins)
        regions = bottoms[0].reshape(self._count(bottoms[0].shape), 1 + 2 * rank)
        corners = np.nan_to_num(regions[:, 1:, None]).clip(-_FAR, _FAR)
        # Intel Caffe's volumes give depth, x and y.
        columns = (1, 0) if rank == 2 else (0, 2, 1)
        return [
            self.edges(corners[:, column], corners[:, rank + column], bins)
            for column, bins in zip(columns, self.bins, strict=True)
        ]

    def images_and_spans(self, call: Call) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """Each region's image (R, 1), and for each axis its bins' starts and ends in the map."""
        x, regions = call.bottoms
        if x.ndim != 2 + len(self.bins) or 0 in x.shape:
            raise ShapeError(f"the bottom {x.shape} must be maps with {len(self.bins)} axes each")
        count = regions.shape[0]
        images = regions.reshape((count, 1 + 2 * len(self.bins))).slice(1, 0, 1)
        call.require(
            (images >= 0) * (images < x.shape[0]),
            images,
            lambda image: f"a region is in image {image:g}, but the batch has {x.shape[0]}",
        )
        spans = []
        for edges, size in zip(call.hosted, x.shape[2:], strict=False):
            inside = fn.minimum(fn.maximum(edges, 0), size)
            start, end = (inside.slice(0, k, k + 1).reshape(edges.shape[1:]) for k in (0, 1))
            spans.append((start, end))
        return fn.stop_gradient(fn.floor(images)), spans


@register("ROIPooling")
class ROIPooling(_RegionPooling):
    """(N, C, H, W) and regions (R, 5) to (R, C, pooled_h, pooled_w): each bin's maximum, or 0.

    Maxima over windows of 1, 2, 4 ... a side are tabulated. Two windows an axis cover any bin,
    so its cost does not depend on its size.
    """

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        settings, rank = self.definition.roi_pooling_param, len(shapes[0]) - 2
        bins = tuple(settings.pooled_size) or (settings.pooled_h, settings.pooled_w)
        self.bins = bins * rank if len(bins) == 1 else bins
        if rank not in (2, 3) or len(self.bins) != rank or 0 in self.bins:
            raise DefinitionError(
                f"the bottom {shapes[0]} must be images, with a pooled_h and pooled_w of 1 or "
                "more, or volumes, with a pooled_size"
            )
        return ()

    def edges(self, first: Floats, last: Floats, bins: int) -> Floats:
        scale = np.float32(self.definition.roi_pooling_param.spatial_scale)
        first, last = _rounded(first * scale), _rounded(last * scale)
        width = np.maximum(last - first + 1, 1) / np.float32(bins)
        cuts = np.arange(bins + 1, dtype=np.float32) * width
        return np.stack([np.floor(cuts[:, :-1]) + first, np.ceil(cuts[:, 1:]) + first])

    def expected_results(self, shapes: Sequence[Shape]) -> Sequence[tuple[Shape, str]]:
        return [*super().expected_results(shapes), *[((1,), "float32")] * len(self.bins)]

    def call_host(self, bottoms: Sequence[NDArray[np.float32]]) -> Sequence[NDArray[Any]]:
        """The bins' edges and then, for each axis, the window sizes that its bins need."""
        edges = super().call_host(bottoms)
        levels = [int((end - start).max(initial=1)).bit_length() for start, end in edges]
        return [*edges, *(2 ** np.arange(count, dtype=np.float32) for count in levels)]

    def forward(self, call: Call) -> Tops:
        x, rank = call.bottoms[0], len(self.bins)
        images, spans = self.images_and_spans(call)
        count = images.shape[0]
        # (level, N, *spatial, C), read into (R, 1, *bins, C).
        table = x.permute((0, *range(2, x.ndim), 1)).reshape(
            (1, x.shape[0], *x.shape[2:], x.shape[1])
        )
        flat = (count,) + (1,) * (rank + 2)
        level, filled, corners = call.graph.full(flat, 0), call.graph.full(flat, 1), []
        for axis, span in enumerate(spans, 2):
            start, end = (edge.reshape(replaced(flat, axis, edge.shape[1])) for edge in span)
            levels = min(call.hosted[rank + axis - 2].size, x.shape[axis].bit_length())
            tables, reach, length = [table], call.graph.full(start.shape, 1), end - start
            for size in (2**k for k in range(1, levels)):
                tables.append(_doubled(tables[-1], axis, size // 2))
                fits = length >= size
                level, reach = level + fits * table.shape[0], fn.where(fits, size, reach)
            table, filled = fn.concatenate(tables, 0), filled * (length > 0)
            corners.append((start, end - reach))
        seen = (
            fn.gather(table, dict(enumerate([level, images.reshape(flat), *corner])))
            for corner in itertools.product(*corners)
        )
        y = fn.where(filled, functools.reduce(fn.maximum, seen), 0)
        return y.reshape((count, *y.shape[2:])).permute((0, rank + 1, *range(1, rank + 1)))


def _doubled(maxima: Tensor, axis: int, size: int) -> Tensor:
    """From maxima over `size` to those over twice that. Windows that overhang are never read."""
    later = maxima.slice(axis, size, maxima.shape[axis])
    return fn.maximum(maxima, fn.pad(later, (0,) * maxima.ndim, maxima.shape))


@register("PSROIPooling")
class PSROIPooling(_RegionPooling):
    """(N, output_dim * G * G, H, W) and regions to (R, output_dim, G, G), for G of `group_size`.

    Each bin is the mean of a channel of its own, or 0 if it is empty.
    """

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        settings = self.definition.psroi_pooling_param
        if min(settings.output_dim, settings.group_size, settings.spatial_scale) <= 0:
            raise DefinitionError("output_dim, group_size and spatial_scale must be above 0")
        self.bins = (settings.group_size,) * 2
        return ()

    def edges(self, first: Floats, last: Floats, bins: int) -> Floats:
        scale = np.float32(self.definition.psroi_pooling_param.spatial_scale)
        first, last = _rounded(first) * scale, (_rounded(last) + 1) * scale
        width = np.maximum(last - first, np.float32(0.1)) / np.float32(bins)
        cuts = np.arange(bins + 1, dtype=np.float32) * width + first
        return np.stack([np.floor(cuts[:, :-1]), np.ceil(cuts[:, 1:])])

    def forward(self, call: Call) -> Tops:
        outputs, side = self.definition.psroi_pooling_param.output_dim, self.bins[0]
        images, spans = self.images_and_spans(call)
        count, (batch, channels, height, width) = images.shape[0], call.bottoms[0].shape
        if channels != outputs * side * side:
            raise ShapeError(
                f"output_dim {outputs} and group_size {side} need {outputs * side * side} "
                f"channels, but the bottom is {call.bottoms[0].shape}"
            )
        # With the images stacked, a bin's rows also choose its image.
        top, bottom = (edge + images * height for edge in spans[0])
        rows = _averaging(top, bottom, batch * height)
        columns = _averaging(*spans[1], width).reshape((count, 1, side, width))
        x = call.bottoms[0].reshape((batch, outputs, side, side, height, width))
        x = x.permute((2, 0, 4, 1, 3, 5)).reshape((side, batch * height, outputs * side * width))
        bands = []
        for band in range(side):
            own = rows.slice(1, band, band + 1).reshape((count, batch * height))
            means = own @ x.slice(0, band, band + 1).reshape(x.shape[1:])
            means = (means.reshape((count, outputs, side, width)) * columns).sum([3])
            bands.append(means.reshape((count, outputs, 1, side)))
        return fn.concatenate(bands, 2)


def _averaging(start: Tensor, end: Tensor, size: int) -> Tensor:
    """Bins (R, G) to (R, G, size): the weights that take each one's mean."""
    start, end = (edge.reshape((*edge.shape, 1)) for edge in (start, end))
    places = start.graph.constant(np.arange(size))
    return fn.where((places >= start) * (places < end), 1 / (end - start), 0)
