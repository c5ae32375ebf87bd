"""Layers that work on the last axes, where nets of the transformer's kind keep their features."""

from __future__ import annotations

from recaffe.errors import ShapeError
from recaffe.layers.base import Call, Layer, Tops, canonical_axis, register
from recaffe.layers.normalization import standardize


@register("LayerNorm", replaceable=True)
class LayerNorm(Layer):
    """y = (x - mean) / sqrt(variance + eps), over the axes from `axis` on, with no affine part."""

    def forward(self, call: Call) -> Tops:
        settings, (x,) = self.definition.layer_norm_param, call.bottoms
        axes = range(canonical_axis(settings.axis, x.shape), x.ndim)
        return standardize(x, axes, settings.eps)[0]


@register("MatMul", replaceable=True)
class MatMul(Layer):
    """The products of two stacks of matrices: (..., M, K) and (..., K, N) to (..., M, N)."""

    bottom_count = (2, 2)

    def forward(self, call: Call) -> Tops:
        a, b = call.bottoms
        if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-2]:
            raise ShapeError(f"cannot multiply the matrices of {a.shape} by those of {b.shape}")
        terms = a.reshape((*a.shape, 1)) * b.reshape((*b.shape[:-2], 1, *b.shape[-2:]))
        return terms.sum([terms.ndim - 2]).reshape((*terms.shape[:-2], b.shape[-1]))
