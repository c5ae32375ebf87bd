"""Small random nets that real Caffe can run, and gets right."""

import math
import random
from dataclasses import dataclass, field

import numpy as np

from recaffe.formats.caffe.prototxt import parse_net
from recaffe.net.net import Net
from tests.support.layers import input_text, layer_text

MOST_VALUES = 6000
# Every eighth net is wide enough for the kernels that tile, block channels or use Winograd.
LARGE_EVERY, MOST_LARGE_VALUES = 8, 100_000
PASSES = 2
# Caffe's backward reads the tops of other layers, so working in place on those corrupts it.
_MAY_BE_OVERWRITTEN = {
    *("Input", "Convolution", "Deconvolution", "InnerProduct", "Pooling", "BatchNorm", "Scale"),
    *("Bias", "Crop", "Tile", "Embed", "Im2col", "BatchReindex"),
}


@dataclass
class Sketch:
    """A net being drawn. Recipes add layers to it."""

    seed: int
    shapes: dict = field(default_factory=dict)
    # For each pass, the values of each input.
    inputs: list = field(default_factory=lambda: [{} for _ in range(PASSES)])
    weights: dict = field(default_factory=dict)
    layers: list = field(default_factory=list)
    types: set = field(default_factory=set)
    # Blobs that later layers may take, those that none has yet, and those safe to overwrite.
    open: list = field(default_factory=list)
    unused: list = field(default_factory=list)
    overwritable: set = field(default_factory=set)
    # Blobs worked on in place; tops whose diff is, in Caffe, another blob's; those that are both.
    rewritten: set = field(default_factory=set)
    renamed: set = field(default_factory=set)
    shared_diffs: set = field(default_factory=set)

    def __post_init__(self):
        self.random = random.Random(self.seed)
        self.numbers = np.random.default_rng(self.seed)
        self.training = self.chance(0.5)
        # Forced nets get diffs written into their outputs; the others end in losses.
        self.forced = self.chance(0.5)
        self.large = self.seed % LARGE_EVERY == LARGE_EVERY - 1
        # Among many values, one is within rounding of a kink, and its gradient may go either way.
        # So a large net has either no kinks, or gradients that are not compared.
        self.smooth = self.large and self.chance(0.7)

    @property
    def text(self):
        inputs = input_text({name: self.shapes[name] for name in self.inputs[0]})
        return "force_backward: true\n" * self.forced + inputs + "".join(self.layers)

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, *choices):
        return self.random.choice(choices)

    def between(self, low, high):
        return self.random.randint(low, high)

    def maybe(self, field, *values):
        """A setting, or nothing, so that defaults are drawn too."""
        return f"{field}: {self.pick(*values)} " if self.chance(0.6) else ""

    def spelt(self, axis, rank):
        """An axis, counted from either end."""
        return axis - rank if self.chance(0.3) else axis

    def input(self, shape, draw=None):
        """A new input. `draw(shape)` gives its values, which by default are normal."""
        name = f"in{len(self.inputs[0])}"
        self.shapes[name] = tuple(shape)
        for values in self.inputs:
            values[name] = np.array((draw or self.numbers.standard_normal)(tuple(shape)), "f4")
        return name

    def integers(self, shape, limit):
        return self.input(shape, lambda shape: self.numbers.integers(limit, size=shape))

    def like(self, x):
        """Another blob of this one's shape: an earlier one if possible."""
        others = [name for name in self.open if name != x and self.shapes[name] == self.shapes[x]]
        return self.pick(*others) if others and self.chance(0.8) else self.input(self.shapes[x])

    def add(self, type, bottoms, settings="", tops=1, in_place=False, closed=False):
        """Add a layer, perhaps in place if that is allowed, and return its first top."""
        name = f"{type.lower()}{len(self.layers)}"
        names = [f"{name}_{index}" for index in range(tops)]
        if in_place and bottoms[0] in self.overwritable and self.chance(0.6):
            names = bottoms[:1]
        self.layers.append(layer_text(type, bottoms, names, settings, name))
        self.types.add(type)

        alone = input_text({bottom: self.shapes[bottom] for bottom in bottoms}) + self.layers[-1]
        net = Net(parse_net(alone), device="reference")
        (wired,) = (wired for wired in net.layers if wired.name == name)
        self.shapes.update({top: blob.shape for top, blob in zip(names, wired.tops, strict=True)})
        self.weights[name] = [self._weight(type, i, w.shape) for i, w in enumerate(wired.weights)]

        self.unused = [blob for blob in self.unused if blob not in bottoms] + names
        self.overwritable.difference_update(bottoms)
        self.rewritten.update(set(names) & set(bottoms))
        renames = type in ("Flatten", "Reshape", "Concat", "Slice") and len(bottoms) == tops == 1
        if renames or type == "Parameter":
            self.renamed.update(names)
        if renames and bottoms[0] in self.rewritten | self.shared_diffs:
            self.shared_diffs.update(names)
        if type in _MAY_BE_OVERWRITTEN or (type == "Eltwise" and "PROD" not in settings):
            self.overwritable.update(names)
        if not closed:
            most = MOST_LARGE_VALUES if self.large else MOST_VALUES
            usable = [top for top in names if 0 < math.prod(self.shapes[top]) <= most]
            self.open += [top for top in usable if self.shapes[top]]
        return names[0] if names else None

    def _weight(self, type, index, shape):
        if type == "BatchNorm" and index:
            return np.float32(self.numbers.uniform(0.5, 2, shape))
        sums = type in ("Convolution", "Deconvolution", "InnerProduct", "LSTM", "RNN")
        scale = math.prod(shape[1:]) ** -0.5 if sums else 1
        return np.array(self.numbers.standard_normal(shape) * scale, "f4")


def draw(seed, recipes):
    """The net of this seed. Each recipe is `(sketch, bottom, shape)`, and may decline."""
    net = Sketch(seed)
    rank = net.pick(2, 3, 4, 4, 4, 4, 5)
    channels = net.pick(1, 2, 3, 4, 5, 6, 8, 12, 16, 17, 32, 35)
    space = [net.between(1, 5 if rank == 5 else 11) for _ in range(rank - 2)]
    if net.large:
        channels = net.pick(1, 3, 16, 24, 32, 48, 64, 70, 128)
        space = [net.between(4, 8 if rank == 5 else 20) for _ in range(max(rank - 2, 2))]
    net.open.append(net.input([net.between(1, 3), channels, *space]))
    net.overwritable.add(net.open[0])
    length = net.between(2, 7)
    while len(net.layers) < length:
        x = net.open[-1] if net.chance(0.75) else net.pick(*net.open)
        net.pick(*recipes)(net, x, net.shapes[x])
    if not net.forced:
        for x in [x for x in net.unused if x in net.open]:
            if len(net.shapes[x]) > 4:
                net.add("Reduction", [x], "reduction_param { operation: SUMSQ } loss_weight: 0.1")
            else:
                net.add("EuclideanLoss", [x, net.input(net.shapes[x])], "loss_weight: 0.5")
    return net
