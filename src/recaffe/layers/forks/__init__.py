"""Layers from Caffe's forks, other than those for detection."""

from recaffe.layers.forks import (
    arrange,
    convolution,
    ctc,
    elementwise,
    faces,
    interp,
    normalization,
    segmentation,
)

__all__ = [
    "arrange",
    "convolution",
    "ctc",
    "elementwise",
    "faces",
    "interp",
    "normalization",
    "segmentation",
]
