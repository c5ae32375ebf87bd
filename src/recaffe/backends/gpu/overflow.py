"""Telling which layer's numbers did not fit in FP16."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from recaffe.backends.base import Backend
from recaffe.backends.gpu.kernel import Alarm
from recaffe.errors import DivergenceError
from recaffe.graph.tensor import Origin

_QUIET = np.array(2**31 - 1, np.int32)


class Overflow:
    """Finds the first layer of a net to overflow FP16.

    Layers are numbered as they are compiled, so the lowest number in the alarm is the cause.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._word = backend.empty((), "int32")
        self._numbers: dict[str, int] = {}
        backend.upload(self._word, _QUIET)

    def alarm(self, origins: Sequence[Origin]) -> Alarm | None:
        """The alarm for a step's kernels to raise.

        None for backward, whose overflows tell the solver to lower its loss scale.
        """
        if not origins or any(origin.stage != "forward" for origin in origins):
            return None
        return Alarm(self._word, self._numbers.setdefault(origins[0].layer, len(self._numbers)))

    def check(self) -> None:
        """Raise an error if the alarm has gone off since the last call. Waits for the device."""
        self.start_check()()

    def start_check(self) -> Callable[[], None]:
        """Start `check`, and return the function that ends it, which waits for no later work."""
        number = np.empty_like(_QUIET)
        arrive = self._backend.start_download(self._word, number)
        # Now, or a check that nobody ends would leave its alarm to the next.
        self._backend.upload(self._word, _QUIET)
        return functools.partial(self._judge, arrive, number)

    def _judge(self, arrive: Callable[[], None], number: NDArray[np.int32]) -> None:
        arrive()
        if number != _QUIET:
            raise DivergenceError(
                f"layer {[*self._numbers][int(number)]!r} overflows FP16, whose numbers end at "
                "65504; scale the input down, or use the precision float32"
            )
