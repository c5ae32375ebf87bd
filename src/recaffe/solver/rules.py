"""The update rules: from a gradient and history to a step and new history."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from recaffe.formats.caffe.schema import Message
from recaffe.graph import functions as fn
from recaffe.graph.tensor import Operand, Tensor

# (settings, rate, gradient, *history) to (step, new history). The weight then loses the step.
Step = tuple[Tensor, Sequence[Tensor]]


def momentum_step(momentum: Operand, rate: Tensor, g: Tensor, velocity: Tensor) -> Step:
    velocity = velocity * momentum + rate * g
    return velocity, [velocity]


def _sgd(settings: Message, rate: Tensor, g: Tensor, velocity: Tensor) -> Step:
    return momentum_step(settings.momentum, rate, g, velocity)


def layerwise_rate(
    settings: Message, rate: Tensor, momentum: Operand, weight: Tensor, g: Tensor
) -> Tensor:
    """A blob's own rate, from the lengths of it and its gradient: NVCaffe's LARC, or Intel's LARS.

    As in both forks, it takes the place of lr_mult.
    """
    size, slope = (fn.sqrt((x * x).sum().reshape(())) for x in (weight, g))
    if settings.larc:
        trust = size / slope * settings.larc_eta * (1 - momentum)
    else:
        trust = size * settings.local_gw_ratio / (slope + size * settings.weight_decay)
    trust = fn.where((size > 0) * (slope > 0), trust, 1)
    clips = settings.larc and settings.larc_policy == "clip"
    return fn.minimum(rate, trust) if clips else rate * trust


def _nesterov(settings: Message, rate: Tensor, g: Tensor, before: Tensor) -> Step:
    after = before * settings.momentum + rate * g
    return after * (1 + settings.momentum) - before * settings.momentum, [after]


def _adagrad(settings: Message, rate: Tensor, g: Tensor, squares: Tensor) -> Step:
    squares = squares + g * g
    return rate * g / (fn.sqrt(squares) + settings.delta), [squares]


def _rmsprop(settings: Message, rate: Tensor, g: Tensor, squares: Tensor) -> Step:
    squares = _blend(squares, g * g, settings.rms_decay)
    return rate * g / (fn.sqrt(squares) + settings.delta), [squares]


def _adadelta(settings: Message, rate: Tensor, g: Tensor, squares: Tensor, steps: Tensor) -> Step:
    squares = _blend(squares, g * g, settings.momentum)
    step = g * fn.sqrt((steps + settings.delta) / (squares + settings.delta))
    return rate * step, [squares, _blend(steps, step * step, settings.momentum)]


def _adam(settings: Message, rate: Tensor, g: Tensor, mean: Tensor, squares: Tensor) -> Step:
    mean = _blend(mean, g, settings.momentum)
    squares = _blend(squares, g * g, settings.momentum2)
    return rate * mean / (fn.sqrt(squares) + settings.delta), [mean, squares]


def _adam_correction(settings: Message, iteration: int) -> float:
    t = iteration + 1
    return float((1 - settings.momentum2**t) ** 0.5 / (1 - settings.momentum**t))


def _blend(old: Tensor, new: Tensor, kept: float) -> Tensor:
    return old * kept + new * (1 - kept)


class Rule(NamedTuple):
    step: Callable[..., Step]
    history_count: int = 1
    # A factor on the rate, from the settings and the iteration.
    correction: Callable[[Message, int], float] = lambda settings, iteration: 1.0


RULES = {
    "SGD": Rule(_sgd),
    "Nesterov": Rule(_nesterov),
    "AdaGrad": Rule(_adagrad),
    "RMSProp": Rule(_rmsprop),
    "AdaDelta": Rule(_adadelta, 2),
    "Adam": Rule(_adam, 2, _adam_correction),
}
