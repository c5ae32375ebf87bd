"""The weight update, as ops: clipping, decay and a rule, over history kept on the device."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import numpy as np

from recaffe.formats.caffe.schema import Message
from recaffe.graph import functions as fn
from recaffe.graph.tensor import Operand, Tensor
from recaffe.net.blobs.blob import Blob
from recaffe.net.blobs.synced_memory import SyncedMemory
from recaffe.net.net import Net
from recaffe.net.wiring.trace import Trace
from recaffe.solver.loss_scale import LossScale
from recaffe.solver.rates import decay_at, momentum_at
from recaffe.solver.rules import RULES, layerwise_rate, momentum_step

logger = logging.getLogger(__name__)


class Optimizer:
    """A net's weight update, and its history.

    Give it to `Runner.apply` or, if `fusable`, to `Runner.forward_backward`.
    """

    def __init__(self, net: Net, settings: Message) -> None:
        self._net, self._settings, self._rule = net, settings, RULES[settings.type]
        self._learnables = {learnable.blob: learnable for learnable in net.learnables}
        self.weights: Sequence[Blob] = [each.blob for each in net.learnables if each.lr_mult]
        self._history = {
            blob: [SyncedMemory(net.backend) for _ in range(self._rule.history_count)]
            for blob in self._learnables
        }
        self._rate, self._norm = SyncedMemory(net.backend), SyncedMemory(net.backend)
        self._sent_rate: float | None = None
        # These two are numbers in the graph, unless a fork's policy changes them.
        moves = settings.momentum_policy != "fixed" or settings.warmup_iter
        self._momentum = SyncedMemory(net.backend) if moves and settings.type == "SGD" else None
        self._decay = SyncedMemory(net.backend) if settings.weight_decay_policy != "fixed" else None
        self.loss_scale = LossScale(net) if net.options.precision == "fp16" else None
        self._clips: bool = settings.clip_gradients >= 0
        # Both need every gradient before any weight can move.
        self.fusable = not (self._clips or self.loss_scale)

    @property
    def history(self) -> list[tuple[Blob, SyncedMemory]]:
        """The history's buffers in Caffe's order: every weight's first, then every second."""
        buffers = range(self._rule.history_count)
        return [(blob, memories[i]) for i in buffers for blob, memories in self._history.items()]

    def set_rate(self, rate: float, iteration: int) -> None:
        if self._momentum is not None:
            self._momentum.send(np.array(momentum_at(self._settings, iteration, rate), np.float32))
        if self._decay is not None:
            self._decay.send(np.array(decay_at(self._settings, iteration), np.float32))
        rate *= self._rule.correction(self._settings, iteration)
        if rate != self._sent_rate:
            self._sent_rate = rate
            self._rate.send(np.array(rate, np.float32))

    def log_clipping(self) -> None:
        """Say whether the last update clipped. Waits, if it could have."""
        limit = self._settings.clip_gradients
        if self._clips and (norm := float(self._norm.peek(()))) > limit:
            logger.info(
                "Gradient clipping: scaling down gradients (L2 norm %g > %g) by scale factor %g",
                *(norm, limit, limit / norm),
            )

    def trace(
        self, trace: Trace, gradients: Sequence[tuple[Blob, Tensor | None]], healthy: Tensor
    ) -> None:
        settings = self._settings
        present = [gradient for _, gradient in gradients if gradient is not None]
        if self.loss_scale:
            healthy = healthy * self.loss_scale.trace(trace, present)
        factor = self._clipping(trace, present) / settings.iter_size
        momentum = settings.momentum if self._momentum is None else trace.read(self._momentum, ())
        decay = settings.weight_decay if self._decay is None else trace.read(self._decay, ())
        for blob, gradient in gradients:
            _, lr_mult, decay_mult = self._learnables[blob]
            rate = trace.read(self._rate, ()) * lr_mult
            # A layer may have replaced the weight in its forward.
            weight = trace.current(blob.data_memory, blob.shape)
            g = trace.graph.full(blob.shape, 0) if gradient is None else gradient * factor
            if settings.larc or settings.local_lr_auto:
                rate = layerwise_rate(settings, trace.read(self._rate, ()), momentum, weight, g)
            if decay_mult and (settings.weight_decay or self._decay is not None):
                pull = fn.sign(weight) if settings.regularization_type == "L1" else weight
                g = g + pull * (decay * decay_mult)
            memories = self._history[blob]
            before = [trace.read(memory, blob.shape) for memory in memories]
            if self._momentum is None:
                step, after = self._rule.step(settings, rate, g, *before)
            else:
                step, after = momentum_step(momentum, rate, g, *before)

            for memory, old, new in zip(memories, before, after, strict=True):
                trace.updates[memory] = fn.where(healthy, new, old)
            trace.updates[blob.data_memory] = fn.where(healthy, weight - step, weight)
            # In Caffe a weight's diff ends as the step taken. For SGD the history is just that.
            if step is after[0]:
                trace.mirrors[blob.diff_memory] = memories[0]
            elif self._net.exposes_blobs or settings.snapshot_diff:
                trace.updates[blob.diff_memory] = step

    def _clipping(self, trace: Trace, gradients: Sequence[Tensor]) -> Operand:
        if not (self._clips and gradients):
            return 1.0
        first, *others = ((g * g).sum().reshape(()) for g in gradients)
        norm, limit = fn.sqrt(sum(others, first)), self._settings.clip_gradients
        trace.updates[self._norm] = norm
        return fn.where(norm > limit, limit / norm, 1)
