"""What OpenCV's forms of layers have in common."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from recaffe.errors import DefinitionError
from recaffe.layers.base import Layer

# A layer's settings as OpenCV sees them: by name, whatever block they are in. Those that the
# schema does not know are text.
Params = Mapping[str, Any]


class OpenCvLayer(Layer):
    """The base of OpenCV's forms of layers.

    Its net gives it `params` and `blobs` before `setup`.
    """

    # The settings that it takes from `params`.
    reads: ClassVar[str] = ""
    params: Params
    blobs: Sequence[NDArray[np.float32]]

    def numbers(self, key: str) -> list[float]:
        given = self.params.get(key, ())
        values = given if isinstance(given, tuple) else (given,)
        try:
            return [float(x == "true" if x in ("true", "false") else x) for x in values]
        except ValueError:
            raise DefinitionError(f"{key} must be a number, not {given!r}") from None

    def number(self, key: str, default: float | None = None) -> float:
        if values := self.numbers(key):
            return values[0]
        if default is None:
            raise DefinitionError(f"{key} is missing")
        return default
