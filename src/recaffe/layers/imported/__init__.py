"""Layers that no common fork has. ONNX's and Darknet's readers use them."""

from recaffe.layers.imported import activations, arrange, darknet, features, interpolate

__all__ = ["activations", "arrange", "darknet", "features", "interpolate"]
