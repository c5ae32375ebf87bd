"""Nets of one layer, on the default device, and the finite-difference check of their gradients.

    case = Case("Scale", "scale_param { bias_term: true }", [(2, 3, 4)])
    (top,) = case.build().forward()
    check_gradients(case)

Every module in tests/layers/gradient_cases has a list of CASES, all of which are checked.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from recaffe.formats.caffe.prototxt import parse_net
from recaffe.formats.caffe.schema import pb
from recaffe.net.net import Net
from tests.support.numbers import assert_close


def spread(*shape, seed=0):
    """Values in (-2, 2), evenly spaced and shuffled, so that none is near another or near 0."""
    count = math.prod(shape)
    steps = np.random.default_rng([seed, count]).permutation(count) - count // 2 + 0.5
    return (steps * 3.8 / max(count, 2)).reshape(shape).astype(np.float32)


def layer_text(type, bottoms, tops, settings="", name="layer"):
    blobs = [f'bottom: "{blob}"' for blob in bottoms] + [f'top: "{blob}"' for blob in tops]
    return f'layer {{ name: "{name}" type: "{type}" {" ".join(blobs)} {settings} }}\n'


def input_text(shapes):
    """An Input layer for each name and shape."""
    return "".join(
        layer_text("Input", [], [name], f"input_param {{ shape {{ dim: {list(shape)} }} }}", name)
        for name, shape in shapes.items()
    )


@dataclass
class Case:
    """One layer. Each bottom and weight is its values, or a tuple: the shape of a `spread`."""

    type: str
    settings: str = ""
    bottoms: Sequence = ((2, 3, 2, 3),)
    tops: int = 1
    # By default `spread`, halved. An empty list leaves what the fillers give.
    weights: Sequence | None = None
    phase: int = pb.TRAIN
    # For `check_gradients`: bottoms and weights to leave out, and how many tops to weigh.
    fixed_bottoms: Sequence[int] = ()
    fixed_weights: Sequence[int] = ()
    differentiable_tops: int | None = None
    # For a loss whose gradient is by design not its top's: what it is the gradient of, given the
    # bottoms as they are and as they began.
    objective: Callable | None = None
    step: float = 1e-2
    tolerance: float = 2e-3

    def __str__(self):
        return f"{self.type} {self.settings}".strip()

    def build(self):
        return OneLayer(self)


def _values(given, seed):
    return spread(*given, seed=seed) if isinstance(given, tuple) else np.float32(given)


class OneLayer:
    """A case's net. `bottoms`, `tops` and `weights` are blobs."""

    def __init__(self, case):
        inputs = {f"x{i}": _values(given, i) for i, given in enumerate(case.bottoms)}
        text = input_text({name: x.shape for name, x in inputs.items()})
        text += layer_text(case.type, inputs, [f"y{i}" for i in range(case.tops)], case.settings)
        seed = np.random.SeedSequence(0)
        self.net = Net(parse_net("force_backward: true\n" + text), case.phase, seed=seed)
        self.wired = wired = self.net.layers[-1]
        self.bottoms, self.tops, self.weights = wired.bottoms, wired.tops, wired.weights
        for blob, x in zip(self.bottoms, inputs.values(), strict=True):
            blob.data[...] = x
        if case.weights is None:
            for index, blob in enumerate(self.weights):
                blob.data[...] = spread(*blob.shape, seed=10 + index) / 2
        elif len(case.weights):
            for index, (blob, given) in enumerate(zip(self.weights, case.weights, strict=True)):
                blob.data[...] = _values(given, 10 + index)

    def forward(self):
        """Copies of the tops."""
        self.net.forward()
        self.net.raise_faults()
        return [top.data.copy() for top in self.tops]

    def backward(self, *diffs):
        """From the diffs of the first tops to copies of those of the bottoms, then the weights."""
        self.net.clear_weight_diffs()
        for top, diff in zip(self.tops, diffs, strict=False):
            top.diff[...] = diff
        self.net.backward()
        return [blob.diff.copy() for blob in self.bottoms + self.weights]


def run_layer(*arguments, **keywords):
    """The tops of `Case(...)`: an array, or a list of several."""
    tops = Case(*arguments, **keywords).build().forward()
    return tops[0] if len(tops) == 1 else tops


def check_gradients(case):
    """Compare backward with central differences, for every element of every bottom and weight."""
    one = case.build()
    start = one.net.position()
    tops = one.forward()[: case.differentiable_tops]
    random = np.random.default_rng(1)
    seeds = [np.float32(random.uniform(0.5, 1.5, y.shape)) * _signs(random, y.shape) for y in tops]
    found = one.backward(*seeds)
    first = [np.float64(bottom.data) for bottom in one.bottoms]

    def objective(blob, index, value):
        blob.data[index] = value
        if case.objective:
            return seeds[0] * case.objective([np.float64(b.data) for b in one.bottoms], first)
        one.net.seek(start)  # So that a random layer repeats its draws.
        return sum(np.vdot(np.float64(y), s) for y, s in zip(one.forward(), seeds, strict=False))

    wanted = [
        gets and i not in case.fixed_bottoms for i, gets in enumerate(one.wired.bottom_gradients)
    ]
    wanted += [i not in case.fixed_weights for i in range(len(one.weights))]
    assert any(wanted), f"{case} has nothing to differentiate"
    for blob, gradient, check in zip(one.bottoms + one.weights, found, wanted, strict=True):
        if not check:
            continue
        values, estimate = blob.data.copy(), np.zeros(blob.shape)
        for index in np.ndindex(blob.shape):
            high, low = (objective(blob, index, values[index] + s * case.step) for s in (1, -1))
            estimate[index] = (high - low) / (2 * case.step)
            blob.data[index] = values[index]
        assert estimate.any(), f"{case}: {blob.name} has no effect, so the case shows nothing"
        assert_close(gradient, estimate, case.tolerance, f"{case}: the gradient of {blob.name}")


def _signs(random, shape):
    return np.float32(random.choice([-1, 1], shape))
