"""Layers that today's models need and no common fork has. Importing ONNX writes them."""

from recaffe.layers.imported import activations, arrange, features, interpolate

__all__ = ["activations", "arrange", "features", "interpolate"]
