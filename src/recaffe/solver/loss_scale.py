"""Dynamic loss scaling, which keeps small gradients from vanishing in FP16.

Backward multiplies the gradients that enter it by the scale, and divides those that leave it, so
no diff ever shows it. The scale adapts on the device, and no step waits for the host.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence

import numpy as np

from recaffe.errors import DivergenceError
from recaffe.graph import functions as fn
from recaffe.graph.tensor import Tensor
from recaffe.net.blobs.synced_memory import SyncedMemory
from recaffe.net.net import Net
from recaffe.net.wiring.trace import Trace

logger = logging.getLogger(__name__)

_FIRST, _LEAST, _MOST = 2.0**12, 2.0**-10, 2.0**24
_STEPS_BEFORE_DOUBLING = 500


class LossScale:
    def __init__(self, net: Net) -> None:
        self._net = net
        self._scale, self._good_steps = SyncedMemory(net.backend), SyncedMemory(net.backend)
        self.restore([_FIRST, 0])
        net.runner.replan(loss_scale=self._scale)

    def state(self) -> list[float]:
        return [float(memory.peek(())) for memory in (self._scale, self._good_steps)]

    def restore(self, state: Sequence[float]) -> None:
        for memory, value in zip((self._scale, self._good_steps), state, strict=True):
            memory.assign(np.array(float(value), np.float32))
        self._reported = float(state[0])

    def trace(self, trace: Trace, gradients: Sequence[Tensor]) -> Tensor:
        """Adapt the scale, and return whether the gradients are fit to be used."""
        # Zero times a number is zero, unless the number is infinite or NaN.
        probes = ((gradient * 0).sum().reshape(()) for gradient in gradients)
        finite = fn.equal(sum(probes, trace.graph.full((), 0)), 0)
        scale, steps = trace.read(self._scale, ()), trace.read(self._good_steps, ()) + 1
        is_due = steps >= _STEPS_BEFORE_DOUBLING
        factor = fn.where(finite, is_due + 1, 0.5)
        trace.updates[self._scale] = fn.minimum(fn.maximum(scale * factor, _LEAST), _MOST)
        trace.updates[self._good_steps] = fn.where(finite * (1 - is_due), steps, 0)
        return finite

    def report(self) -> None:
        """Log a fall of the scale, and stop a run in which no scale helps. Waits for the device."""
        scale = float(self._scale.peek(()))
        if scale <= _LEAST:
            raise DivergenceError(
                f"{self._net.origin}: the gradients overflow FP16 at every loss scale"
            )
        if scale < self._reported:
            logger.info("Gradients overflowed FP16: updates were skipped; loss scale = %g", scale)
        self._reported = scale
