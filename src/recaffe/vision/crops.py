"""Choosing and cutting a window of an image, or of several that must move together."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recaffe.errors import DataError


class Crop(NamedTuple):
    top: int
    left: int
    height: int
    width: int
    mirrored: bool = False

    def __call__(self, image: NDArray[Any]) -> NDArray[Any]:
        """The window of the last two axes."""
        part = image[..., self.top : self.top + self.height, self.left : self.left + self.width]
        return part[..., ::-1] if self.mirrored else part


def choose_crop(
    shape: tuple[int, ...],
    size: tuple[int, int] | None,
    random: np.random.Generator,
    *,
    anywhere: bool,
    mirror: bool = False,
) -> Crop:
    """A window of `size`, by default the whole. It is centred unless `anywhere`."""
    height, width = size or shape[-2:]
    slack = np.subtract(shape[-2:], (height, width))
    if slack.min() < 0:
        raise DataError(f"a crop of {height}x{width} does not fit in {shape[-2]}x{shape[-1]}")
    top, left = random.integers(slack + 1) if anywhere else slack // 2
    return Crop(int(top), int(left), height, width, mirror and random.random() < 0.5)
