"""Layers that OpenCV lets broadcast, or normalises by another formula."""

from __future__ import annotations

import math
from collections.abc import Sequence

from recaffe.dnn.layers.base import OpenCvLayer
from recaffe.errors import DefinitionError, ShapeError
from recaffe.graph.ops import Shape
from recaffe.layers.base import Call, Tops, Weight, canonical_axis
from recaffe.layers.eltwise import Eltwise
from recaffe.layers.scale import Scale


class BroadcastingEltwise(OpenCvLayer, Eltwise):
    """OpenCV's Eltwise, where a bottom may have one value for each channel of each image."""

    def forward(self, call: Call) -> Tops:
        full = max((x.shape for x in call.bottoms), key=math.prod)
        call.bottoms = [
            x.broadcast_to(full) if x.shape == full[:2] + (1,) * (len(full) - 2) else x
            for x in call.bottoms
        ]
        return super().forward(call)


class BroadcastingScale(OpenCvLayer, Scale):
    """OpenCV's Scale, whose second bottom covers as many axes from `axis` as it has values for."""

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        return super().setup([shapes[0], *(self._covered(shapes[0], s) for s in shapes[1:])])

    def forward(self, call: Call) -> Tops:
        x, *factors = call.bottoms
        call.bottoms = [x, *(f.reshape(self._covered(x.shape, f.shape)) for f in factors)]
        return super().forward(call)

    def _covered(self, shape: Shape, factors: Shape) -> Shape:
        rest = shape[canonical_axis(self.definition.scale_param.axis, shape) :]
        fitting = (rest[:end] for end in range(len(rest) + 1))
        return next((axes for axes in fitting if math.prod(axes) == math.prod(factors)), factors)


class MVN(OpenCvLayer):
    """OpenCV's MVN, which unlike Caffe's adds `eps` under the root."""

    def forward(self, call: Call) -> Tops:
        settings, (x,) = self.definition.mvn_param, call.bottoms
        axes = range(1 if settings.across_channels else 2, x.ndim)
        x = x - x.mean(axes)
        return x * ((x * x).mean(axes) + settings.eps) ** -0.5 if settings.normalize_variance else x


class NormalizeBBox(OpenCvLayer):
    """y = x / (sum(|x|^p) + eps)^(1 / p), times the weight if the file has one."""

    reads = "p eps across_spatial channel_shared start_axis end_axis"

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        if not self.number("p", 2) > 0:
            raise DefinitionError("p must be above 0")
        return [Weight((blob.size,)) for blob in self.blobs[:1]]

    def forward(self, call: Call) -> Tops:
        (x,), power, start = call.bottoms, self.number("p", 2), self.number("start_axis", 1)
        end = self.number("end_axis", -1 if self.number("across_spatial", 1) else start)
        first, last = (canonical_axis(int(axis), x.shape) for axis in (start, end))
        total = (abs(x) ** power).sum(range(first, last + 1)) + self.number("eps", 1e-10)
        y = x * total ** (-1 / power)
        for scale in call.weights:
            ends = range(first, last + 2)
            sizes = [
                x.shape[first:end] for end in ends if math.prod(x.shape[first:end]) == scale.size
            ]
            if not sizes:
                raise ShapeError(f"its {scale.size} weights do not fit the bottom {x.shape}")
            y = y * scale.reshape(sizes[0] + (1,) * (x.ndim - first - len(sizes[0])))
        return y
