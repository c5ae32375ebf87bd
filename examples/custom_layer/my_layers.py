"""Three layer types. Their gradients are derived, and they run fused on every device."""

import recaffe
from recaffe import ops


@recaffe.layer("Bump")
def bump(x, *, width=1.0):
    """A bell curve."""
    return ops.exp(-((x / width) ** 2))


@recaffe.layer("LearnedSwish")
def learned_swish(x):
    """x * sigmoid(beta * x), where each channel learns its own beta."""
    beta = ops.weight((x.shape[1],) + (1,) * (x.ndim - 2), filler=1.0)
    return x * ops.sigmoid(beta * x)


@recaffe.layer("HuberLoss", loss=True)
def huber_loss(prediction, target, *, delta=1.0):
    """Quadratic for errors below delta, and linear beyond."""
    error = abs(prediction - target)
    each = ops.where(error < delta, error**2 / 2, delta * (error - delta / 2))
    return each.sum() / prediction.shape[0]
