"""Fitting a trained classifier to new classes, as plain Caffe layers and weights."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from recaffe.errors import UsageError
from recaffe.formats.caffe.schema import Message, pb
from recaffe.formats.model_file import ImageSettings
from recaffe.graph.ops import Shape
from recaffe.net.net import Net
from recaffe.net.wiring.rules import select_layers
from recaffe.runtime.context import Array
from recaffe.vision.preparation import Preparation

# The head starts from nothing, so it learns this much faster than the layers before it.
HEAD_RATE = 10.0


@dataclass(eq=False)
class Step:
    definition: Message
    weights: list[Array] = field(default_factory=list)
    # For each weight, whether it is learned. BatchNorm's statistics are not.
    learned: Sequence[bool] = ()


@dataclass
class Classifier:
    """The layers from an image to its scores. It sees (pixel - mean) * scale, blue first."""

    name: str
    steps: list[Step]
    input: str
    shape: Shape
    mean: list[float]
    scale: float
    head: str

    @property
    def scores(self) -> str:
        return str(self.steps[-1].definition.top[0])

    @property
    def stored_size(self) -> tuple[int, int]:
        """The records' size. Caffe crops only squares, here seven eighths of the side."""
        _, height, width = self.shape
        side = round(height * 8 / 7)
        return (side, side) if height == width else (height, width)

    @property
    def images(self) -> ImageSettings:
        """How to prepare a picture for it, as its test records were."""
        _, height, width = self.shape
        size, crop = (self.stored_size[0], height) if height == width else ([height, width], None)
        return ImageSettings(size, crop, mean=self.mean, scale=self.scale)


def adapted(
    net: Net, preparation: Preparation, classes: int, seed: int, *, is_trained: bool
) -> Classifier:
    """The net without its softmax, and with a new last layer for so many classes."""
    steps = _steps_of(net)
    while steps and steps[-1].definition.type in ("Softmax", "Sigmoid"):
        steps.pop()
    random = np.random.default_rng(seed)
    if not is_trained:
        for step in steps:
            # He's scale, drawn here so that the seed alone decides it.
            step.weights[:1] = [
                _drawn(random, w.shape, math.sqrt(2 / w[0].size)) for w in step.weights[:1]
            ]
    head = _replace_head(net, steps, classes, random)
    scale = float(preparation.scale.mean())
    _fold_preparation(steps, net.inputs[0], preparation, scale)
    for step in steps:
        rate = HEAD_RATE if step is head and is_trained else 1.0
        _set_training(step, rate, freezes_statistics=is_trained)
    mean = preparation.mean.mean((1, 2), np.float64)[:: -1 if preparation.is_rgb else 1]
    return Classifier(
        net.name,
        steps,
        net.inputs[0],
        preparation.shape,
        [round(value, 4) for value in mean.tolist()],
        float(f"{np.float32(scale)}"),
        head.definition.name,
    )


def _steps_of(net: Net) -> list[Step]:
    if len(net.inputs) != 1 or len(net.outputs) != 1:
        raise UsageError(
            f"{net.origin} is not a classifier: it has the inputs {net.inputs} and the outputs "
            f"{net.outputs}. `recaffe optimize --outputs` can keep one output."
        )
    # The net's own definitions have been rewired around the splits that it added.
    wired = iter(net.layers)
    steps = []
    for layer in select_layers(net.definition.layer, net.definition.state):
        own = next(each for each in wired if each.name == layer.name)
        if layer.type != "Input":
            definition = copy.deepcopy(layer)
            for name in ("include", "exclude", "blobs"):
                definition.ClearField(name)
            steps.append(Step(definition, [weight.read() for weight in own.weights], own.learned))
    return steps


def _replace_head(net: Net, steps: list[Step], classes: int, random: np.random.Generator) -> Step:
    weighted = [step for step in steps if step.weights]
    shape = net.blobs[net.outputs[0]].shape
    head = weighted[-1] if weighted else None
    is_product = head and head.definition.type in ("InnerProduct", "Convolution")
    if head is None or not is_product or len(shape) < 2 or math.prod(shape[2:]) != 1:
        raise UsageError(
            f"{net.origin} is not a classifier: its last weights must be those of an InnerProduct "
            "or a Convolution, and it must give a row of scores for each image"
        )
    layer = head.definition
    settings = (
        layer.inner_product_param if layer.type == "InnerProduct" else layer.convolution_param
    )
    kernel = head.weights[0].T if getattr(settings, "transpose", False) else head.weights[0]
    if layer.type == "InnerProduct":
        settings.ClearField("transpose")
    for step in steps[steps.index(head) + 1 :]:
        for axis, size in enumerate(sizes := step.definition.reshape_param.shape.dim):
            sizes[axis] = classes if axis and size == settings.num_output else size
    # Weights are matched by name, so under its old one it would be given the old ones.
    layer.name += "_new"
    del layer.param[:]
    settings.num_output, settings.bias_term = classes, True
    settings.weight_filler.CopyFrom(pb.FillerParameter(type="gaussian", std=0.01))
    fresh = _drawn(random, (classes, *kernel.shape[1:]), 0.01)
    head.weights, head.learned = [fresh, np.zeros(classes, np.float32)], (True, True)
    return head


def _drawn(random: np.random.Generator, shape: Shape, deviation: float) -> Array:
    return random.normal(0, deviation, shape).astype(np.float32)


def _fold_preparation(
    steps: list[Step], image: str, preparation: Preparation, scale: float
) -> None:
    """Caffe's data layers have one scale and put blue first. The first weights take the rest."""
    factors = preparation.scale.ravel() / np.float32(scale)
    if not preparation.is_rgb and np.ptp(factors) == 0:
        return
    readers = [step for step in steps if image in step.definition.bottom]
    if not all(_is_plain_convolution(step.definition) for step in readers):
        readers = [_insert_identity(steps, image, len(factors))]
    for step in readers:
        scaled = step.weights[0] * factors[:, None, None]
        step.weights[0] = np.ascontiguousarray(scaled[:, :: -1 if preparation.is_rgb else 1])


def _is_plain_convolution(layer: Message) -> bool:
    return bool(layer.type == "Convolution" and layer.convolution_param.group == 1)


def _insert_identity(steps: list[Step], image: str, channels: int) -> Step:
    name = f"{image}_prepared"
    for step in steps:
        for blobs in (step.definition.bottom, step.definition.top):
            blobs[:] = [name if blob == image else blob for blob in blobs]
    settings = {"num_output": channels, "kernel_size": [1], "bias_term": False}
    layer = pb.LayerParameter(
        name=name, type="Convolution", bottom=[image], top=[name], convolution_param=settings
    )
    steps.insert(0, Step(layer, [np.eye(channels, dtype=np.float32)[..., None, None]], [False]))
    return steps[0]


def _set_training(step: Step, rate: float, freezes_statistics: bool) -> None:
    layer = step.definition
    layer.param.extend(pb.ParamSpec() for _ in step.learned[len(layer.param) :])
    for spec, is_learned in zip(layer.param, step.learned, strict=True):
        spec.lr_mult = rate if is_learned else 0
    if layer.type == "BatchNorm":
        # A few photos in small batches give far worse statistics than those that were trained.
        layer.batch_norm_param.ClearField("use_global_stats")
        if freezes_statistics:
            layer.batch_norm_param.use_global_stats = True
