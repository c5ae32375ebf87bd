"""What a detector finds in one image."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from recaffe.errors import UsageError


@dataclass(slots=True, eq=False)
class Detections:
    """The objects in one picture, best first.

    A box is (left, top, right, bottom) in the image's pixels, and lies inside it.
    """

    boxes: NDArray[np.float32]
    scores: NDArray[np.float32]
    labels: NDArray[np.int32]

    def __len__(self) -> int:
        return len(self.scores)


def check_fractions(**values: float) -> None:
    for name, value in values.items():
        if not 0 <= value <= 1:
            raise UsageError(f"{name} must be from 0 to 1, not {value:g}")
