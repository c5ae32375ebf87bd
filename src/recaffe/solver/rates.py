"""Caffe's learning-rate policies."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from typing import NamedTuple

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
    return math.pow(1 - iteration / settings.max_iter, settings.power)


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
}


class Schedule:
    """The rate at each iteration. It reads the settings afresh, since scripts change base_lr."""

    def __init__(self, settings: Message) -> None:
        self._settings = settings
        # Caffe's `current_step`, which snapshots keep.
        self.drops = 0

    def rate(self, iteration: int) -> float:
        settings = self._settings
        if iteration < settings.rampup_interval:  # NVCaffe's warm start.
            share = (iteration / settings.rampup_interval) ** 2
            return float(settings.rampup_lr + (settings.base_lr - settings.rampup_lr) * share)
        try:
            factor = POLICIES[settings.lr_policy].factor(
                settings, iteration, self._drops_at(iteration)
            )
        except OverflowError:
            factor = math.inf
        return float(settings.base_lr * factor)

    def advance(self, iteration: int) -> None:
        """Note that this iteration has been run."""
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
