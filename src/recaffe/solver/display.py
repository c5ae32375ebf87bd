"""The smoothed training loss, and the lines that show it."""

from __future__ import annotations

import logging
import math
import time
from collections import deque
from collections.abc import Sequence

from recaffe.formats.caffe.schema import Message
from recaffe.net.net import Net
from recaffe.solver.scores import log_outputs, read_outputs

logger = logging.getLogger(__name__)


class Display:
    """Logs training's progress. It needs the losses of only those iterations that it will show."""

    def __init__(self, settings: Message) -> None:
        self._settings = settings
        self._losses: deque[tuple[int, float]] = deque()
        self._since: tuple[int, float] | None = None

    @property
    def loss(self) -> float:
        """The mean of those of the last `average_loss` losses that were read; NaN before any."""
        return math.fsum(loss for _, loss in self._losses) / (len(self._losses) or math.nan)

    def is_due(self, iteration: int) -> bool:
        return bool(self._settings.display) and iteration % self._settings.display == 0

    def needs_loss(self, iteration: int) -> bool:
        settings = self._settings
        return bool(settings.display and -iteration % settings.display < settings.average_loss)

    def record(self, iteration: int, loss: float) -> None:
        losses, oldest = self._losses, iteration - self._settings.average_loss
        if losses and losses[-1][0] >= iteration:
            losses.pop()
        losses.append((iteration, loss))
        while losses[0][0] <= oldest:
            losses.popleft()

    def start_clock(self, iteration: int) -> None:
        self._since = self._since or (iteration, time.perf_counter())

    def show(self, iteration: int, net: Net) -> None:
        now = time.perf_counter()
        before, then = self._since or (iteration, now)
        self._since = iteration, now
        speed = (iteration - before) / (now - then or 1)
        logger.info(
            "Iteration %d (%g iter/s, %gs/%d iters), loss = %g",
            *(iteration, speed, round(now - then, 3), self._settings.display, self.loss),
        )
        log_outputs("Train", net, read_outputs(net))

    def window(self, iteration: int) -> list[tuple[int, float]]:
        """The losses before `iteration` that a line still to come will average."""
        settings = self._settings
        if not settings.display:
            return []
        oldest = iteration + -iteration % settings.display - settings.average_loss
        return [entry for entry in self._losses if oldest < entry[0] < iteration]

    def resume(self, window: Sequence[tuple[int, float]]) -> None:
        self._losses = deque((int(iteration), float(loss)) for iteration, loss in window)
        self._since = None
