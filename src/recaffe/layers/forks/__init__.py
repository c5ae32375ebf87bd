"""Layers from Caffe's forks, other than those for detection."""

from recaffe.layers.forks import arrange, convolution, elementwise, interp, normalization

__all__ = ["arrange", "convolution", "elementwise", "interp", "normalization"]
