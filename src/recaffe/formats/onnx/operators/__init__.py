"""A rule for each operator. Where several nodes spell one layer, the last one's rule notices."""

from recaffe.formats.onnx.operators import (
    activations,
    arithmetic,
    arranging,
    normalization,
    resizing,
    windows,
)

__all__ = ["activations", "arithmetic", "arranging", "normalization", "resizing", "windows"]
