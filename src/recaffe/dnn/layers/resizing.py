"""OpenCV's layers that enlarge a map."""

from __future__ import annotations

import numpy as np

from recaffe.dnn.layers.base import OpenCvLayer
from recaffe.errors import DefinitionError
from recaffe.formats.caffe.schema import pb
from recaffe.graph import functions as fn
from recaffe.graph.ops import Shape
from recaffe.graph.tensor import Tensor
from recaffe.layers.base import Call, Tops
from recaffe.layers.imported.interpolate import Interpolate
from recaffe.layers.resample import check_images, enlarge, unpool


class Resize(OpenCvLayer):
    """To the size of a second bottom, or by `zoom_factor`, or to `height` by `width`."""

    bottom_count = (1, 2)
    reads = """interpolation zoom_factor zoom_factor_x zoom_factor_y width height align_corners
        half_pixel_centers"""

    def method(self) -> str:
        return str(self.params.get("interpolation", ""))

    def zoom(self, axis: str) -> float:
        return self.number(f"zoom_factor_{axis}", self.number("zoom_factor", 0))

    def forward(self, call: Call) -> Tops:
        for bottom in call.bottoms:
            check_images(bottom)
        x, method, size = call.bottoms[0], self.method(), self._size(call.bottoms)
        if method not in ("nearest", "bilinear", "opencv_linear"):
            raise DefinitionError(f"it resizes by nearest or bilinear, not by {method!r}")
        is_aligned = self.number("align_corners", 0)
        is_centred = self.number("half_pixel_centers", 0) or method == "opencv_linear"
        if method == "nearest" and not (is_aligned or is_centred):
            return enlarge(x, size)
        settings = {
            "size": size,
            "mode": "NEAREST" if method == "nearest" else "LINEAR",
            "coordinates": "HALF_PIXEL"
            if is_centred
            else "ALIGN_CORNERS"
            if is_aligned
            else "ASYMMETRIC",
            "rounding": "HALF_UP",
        }
        call.bottoms = [x]
        return Interpolate(pb.LayerParameter(interpolate_param=settings), self.context).forward(
            call
        )

    def _size(self, bottoms: list[Tensor]) -> Shape:
        if len(bottoms) == 2:
            return bottoms[1].shape[2:]
        axes = zip(bottoms[0].shape[2:], ("y", "x"), ("height", "width"), strict=True)
        size = tuple(int(n * np.float32(self.zoom(a)) or self.number(key, 0)) for n, a, key in axes)
        if min(size) < 1:
            raise DefinitionError("give a factor, a height and width, or a second bottom")
        return size


class Resample(Resize):
    """FlowNet's name for it, whose `type` is NEAREST or LINEAR."""

    reads = "type factor width height antialias"

    def method(self) -> str:
        kind = str(self.params.get("type", "LINEAR")).lower()
        factor = self.number("factor", 1)
        if factor < 1 or (kind == "linear" and factor != 1):
            raise DefinitionError(f"as in OpenCV, {kind.upper()} takes no factor of {factor:g}")
        return "bilinear" if kind == "linear" else kind

    def zoom(self, axis: str) -> float:
        return self.number("factor", 0)


class MaxUnpool(OpenCvLayer):
    """Each value returns to where a pooling's mask says. A third bottom may give the size."""

    bottom_count = (2, 3)
    reads = "pool_k_h pool_k_w pool_pad_h pool_pad_w pool_stride_h pool_stride_w"

    def forward(self, call: Call) -> Tops:
        for bottom in call.bottoms:
            check_images(bottom)
        x, mask, *like = call.bottoms
        size = like[0].shape[2:] if like else tuple(map(self._length, x.shape[2:], "hw"))
        return unpool(call, x, fn.stop_gradient(mask), size)

    def _length(self, pooled: int, axis: str) -> int:
        kernel, stride, pad = (self.number(f"pool_{key}_{axis}") for key in ("k", "stride", "pad"))
        return int((pooled - 1) * stride + kernel - 2 * pad)
