"""The policies by which the learning rate, the momentum and the weight decay change."""

from __future__ import annotations

import logging
import math
import sys
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from recaffe.errors import DefinitionError
from recaffe.formats.caffe.schema import Message

logger = logging.getLogger(__name__)


class Policy(NamedTuple):
    # What multiplies base_lr, from the settings, the iteration and the number of drops so far.
    factor: Callable[[Message, int, int], float]
    # The fields that it reads.
    fields: tuple[str, ...] = ()


def _poly(settings: Message, iteration: int, drops: int) -> float:
    if iteration > settings.max_iter:
        raise DefinitionError(
            f'lr_policy "poly" has no rate beyond max_iter ({settings.max_iter}); raise max_iter'
        )
    floor = settings.min_lr / settings.base_lr if settings.base_lr else 0
    return (1 - floor) * math.pow(1 - iteration / settings.max_iter, settings.power) + floor


def _sigmoid(settings: Message, iteration: int, drops: int) -> float:
    return 1 / (1 + math.exp(min(-settings.gamma * (iteration - settings.stepsize), 700)))


POLICIES = {
    "fixed": Policy(lambda s, i, drops: 1.0),
    "step": Policy(lambda s, i, drops: math.pow(s.gamma, drops), ("gamma", "stepsize")),
    "exp": Policy(lambda s, i, drops: math.pow(s.gamma, i), ("gamma",)),
    "inv": Policy(lambda s, i, drops: math.pow(1 + s.gamma * i, -s.power), ("gamma", "power")),
    "multistep": Policy(lambda s, i, drops: math.pow(s.gamma, drops), ("gamma", "stepvalue")),
    "poly": Policy(_poly, ("power", "max_iter")),
    "sigmoid": Policy(_sigmoid, ("gamma", "stepsize")),
    "plateau": Policy(lambda s, i, drops: math.pow(s.gamma, drops), ("gamma", "plateau_winsize")),
    # Its rates are the stages' own: see `Schedule.rate`.
    "multifixed": Policy(lambda s, i, drops: 1.0, ("stagelr", "stageiter")),
}
MOMENTUM_POLICIES = ("fixed", "poly", "opt")
DECAY_POLICIES = ("fixed", "poly")


def _warm_rate(settings: Message, iteration: int) -> float:
    """The rate during Intel Caffe's warm-up, which rises in a straight line."""
    rise = (settings.base_lr - settings.warmup_start_lr) / settings.warmup_iter
    return float(settings.warmup_start_lr + rise * iteration)


def momentum_at(settings: Message, iteration: int, rate: float) -> float:
    """SGD's momentum at an iteration.

    While Intel Caffe warms up, the history grows as the rate does.
    """
    momentum: float = settings.momentum
    if settings.momentum_policy == "poly":
        share = math.pow(min(iteration / settings.max_iter, 1), settings.momentum_power)
        momentum += (settings.max_momentum - momentum) * share
    elif settings.momentum_policy == "opt":
        most = settings.max_momentum if settings.HasField("max_momentum") else math.inf
        momentum = min((1 - math.sqrt(rate) / 2) ** 2, most)
    if 0 < iteration < settings.warmup_iter and (before := _warm_rate(settings, iteration - 1)):
        momentum *= rate / before
    return momentum


def decay_at(settings: Message, iteration: int) -> float:
    if settings.weight_decay_policy != "poly":
        return float(settings.weight_decay)
    share = math.pow(min(iteration / settings.max_iter, 1), settings.weight_decay_power)
    return float(
        settings.weight_decay + (settings.max_weight_decay - settings.weight_decay) * share
    )


class Schedule:
    """The rate at each iteration. It reads the settings afresh, since scripts change base_lr."""

    def __init__(self, settings: Message) -> None:
        self._settings = settings
        # Caffe's `current_step`, which snapshots keep.
        self.drops = 0
        # For "plateau": the latest losses, their least mean, and when it or the rate last fell.
        self._losses: deque[float] = deque(maxlen=settings.average_loss)
        self._least, self._since = sys.float_info.max, 0

    @property
    def needs_loss(self) -> bool:
        return bool(self._settings.lr_policy == "plateau")

    def rate(self, iteration: int) -> float:
        rate = self._unbounded_rate(iteration)
        return max(rate, self._settings.min_lr) if self._settings.min_lr else rate

    def _unbounded_rate(self, iteration: int) -> float:
        settings = self._settings
        if iteration < settings.warmup_iter:
            return _warm_rate(settings, iteration)
        if iteration < settings.rampup_interval:  # NVCaffe's warm start.
            share = (iteration / settings.rampup_interval) ** 2
            return float(settings.rampup_lr + (settings.base_lr - settings.rampup_lr) * share)
        if settings.lr_policy == "multifixed":
            stages = zip(settings.stagelr, settings.stageiter, strict=True)
            return float(next((lr for lr, end in stages if iteration <= end), settings.stagelr[-1]))
        try:
            factor = POLICIES[settings.lr_policy].factor(
                settings, iteration, self._drops_at(iteration)
            )
        except OverflowError:
            factor = math.inf
        return float(settings.base_lr * factor)

    def observe(self, iteration: int, loss: float) -> None:
        """Note an iteration's loss. A drop that it brings begins with the next iteration."""
        settings = self._settings
        self._losses.append(loss)
        if iteration < settings.warmup_iter:
            return
        if (mean := math.fsum(self._losses) / len(self._losses)) < self._least:
            self._least, self._since = mean, iteration
        waits = settings.plateau_winsize[self.drops :]
        if waits and iteration >= self._since + waits[0]:
            self.drops, self._since = self.drops + 1, iteration
            logger.info("Plateau Status: Iteration %d, step = %d", iteration, self.drops)

    def plateau(self) -> list[Any]:
        """What `observe` has gathered, as JSON for `resume`."""
        return [self._least, self._since, list(self._losses)]

    def resume(self, least: float, since: int, losses: Iterable[float]) -> None:
        self._least, self._since = float(least), int(since)
        self._losses = deque(map(float, losses), self._losses.maxlen)

    def advance(self, iteration: int) -> None:
        """Note that this iteration has been run."""
        if iteration < self._settings.warmup_iter:
            return
        drops = self._drops_at(iteration)
        if drops != self.drops and self._settings.lr_policy == "multistep":
            logger.info("MultiStep Status: Iteration %d, step = %d", iteration, drops)
        self.drops = drops

    def _drops_at(self, iteration: int) -> int:
        settings, drops = self._settings, self.drops
        if settings.lr_policy == "step":
            return int(iteration // settings.stepsize)
        if settings.lr_policy == "multistep" and drops < len(settings.stepvalue):
            return drops + int(iteration >= settings.stepvalue[drops])
        return drops
