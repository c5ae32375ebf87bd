"""From pixel values to what a net takes."""

from typing import Any, TypeVar

# A NumPy array, a tensor of the op graph, or a vector in generated code.
Values = TypeVar("Values")


def normalize(pixels: Values, mean: Any, scale: Any) -> Values:
    """(pixels - mean) * scale, in that order, so that every path gives Caffe's bits."""
    centred: Any = pixels if mean is None else pixels - mean
    scaled: Values = centred * scale
    return scaled
