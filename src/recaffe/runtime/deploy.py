"""From a training definition to the one that predicts: Input for data, no labels, no losses."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from pathlib import Path

from recaffe.errors import DefinitionError, FileError, UsageError
from recaffe.formats.caffe.schema import Message, pb
from recaffe.formats.model_file import ModelFile
from recaffe.graph.ops import Shape
from recaffe.layers.base import BlobLayer
from recaffe.layers.data.transform import read_mean
from recaffe.layers.providers import class_of
from recaffe.net.net import Net
from recaffe.net.wiring.rules import select_layers
from recaffe.net.wiring.wired_layer import errors_at
from recaffe.runtime.nets import open_net

# Besides the losses, these only judge or discard what the net has computed.
_JUDGES = ("Accuracy", "DetectionEvaluate", "HDF5Output", "Silence")
# What a loss applies to its scores before it compares them with the labels.
_ACTIVATIONS = {
    "SoftmaxWithLoss": "Softmax",
    "InfogainLoss": "Softmax",
    "SigmoidCrossEntropyLoss": "Sigmoid",
}


def layers_for_testing(definition: Message) -> list[Message]:
    """Copies of the TEST phase's layers, with the TRAIN phase's data and losses if it has none."""
    state = pb.NetState()
    state.CopyFrom(definition.state)
    state.phase = pb.TEST
    layers = select_layers(definition.layer, state)
    state.phase = pb.TRAIN
    training = select_layers(definition.layer, state)
    if not sources(layers):
        layers = [*sources(training), *layers]
    types, made = [layer.type for layer in layers], {top for layer in layers for top in layer.top}
    if not any(kind in ("Input", "DetectionOutput") or "Loss" in kind for kind in types):
        layers += [t for t in training if "Loss" in t.type and made.issuperset(t.bottom[:1])]
    return [copy.deepcopy(layer) for layer in layers]


def sources(layers: Sequence[Message]) -> list[Message]:
    """The layers that bring data in. Beside a real one, DummyData and Python make constants."""
    starts = [layer for layer in layers if not layer.bottom]
    stand_ins = [layer for layer in starts if layer.type in ("DummyData", "Python")]
    real = [s for s in starts if s.type.endswith(("Input", "Data")) and s not in stand_ins]
    return real or stand_ins


def data_layer(definition: Message) -> Message | None:
    """The first layer through which the TEST phase reads its own data."""
    return next((s for s in sources(layers_for_testing(definition)) if s.type != "Input"), None)


def has_loss(definition: Message) -> bool:
    return any("Loss" in layer.type for layer in layers_for_testing(definition))


def is_for_training(definition: Message) -> bool:
    """Whether it reads its own data, or wants labels."""
    layers = layers_for_testing(definition)
    reads_data = any(layer.type != "Input" for layer in sources(layers))
    return reads_data or any("Loss" in layer.type for layer in layers)


def deployed(file: ModelFile, shape: Shape | None = None) -> ModelFile:
    """The model as it predicts: a deploy definition as it is, and a training one converted."""
    if not is_for_training(file.definition):
        return file
    return file.with_definition(deploy_definition(file, shape))


def deploy_definition(file: ModelFile, shape: Shape | None = None, batch: int = 1) -> Message:
    """The definition that predicts what this one was trained to.

    `shape` is that of one item of the first input, which is otherwise read from the data.
    """
    definition, origin = file.definition, file.origin
    layers = layers_for_testing(definition)
    feeds = sources(layers)
    with errors_at(origin):
        judges = [layer for layer in layers if _is_judge(layer, origin)]
        body = [layer for layer in layers if not any(layer is judge for judge in judges)]
        wanted = [name for judge in _main(judges) for name in _predictions(judge, body)]
        kept = _needed(body, [*wanted, *_other_outputs(layers, body, wanted)])
        if all(layer in feeds for layer in kept):
            raise DefinitionError("no layer is left once the data and the losses are removed")

    used = {name for layer in kept for name in layer.bottom}
    # The first axis of a recurrent layer's bottoms is time.
    is_timed = any(layer.type in ("LSTM", "RNN") for layer in kept)
    deploy = pb.NetParameter(name=definition.name or None)
    for layer in kept:
        if layer not in feeds:
            deploy.layer.append(_without_training_settings(layer))
            continue
        tops = [name for name in layer.top if name in used]
        given = {tops[0]: (batch, *shape)} if shape else {}
        shape = None
        shapes = given if len(given) == len(tops) else _shapes(layer, tops, origin) | given
        entry = deploy.layer.add(name=layer.name, type="Input", top=tops)
        for sizes in map(shapes.__getitem__, tops):
            entry.input_param.shape.add(dim=sizes if is_timed else (batch, *sizes[1:]))
    return deploy


def _is_judge(layer: Message, origin: str) -> bool:
    if layer.type in _JUDGES or "Loss" in layer.type:
        return True
    if not layer.bottom:
        return False
    with errors_at(f"layer {layer.name!r}"):
        kind = class_of(layer, Path(origin).parent)
    return bool(kind.loss_weight) or (issubclass(kind, BlobLayer) and any(layer.loss_weight))


def _main(judges: Sequence[Message]) -> list[Message]:
    """Of the losses on the same labels, the heaviest. The others only help the training."""
    losses = [judge for judge in judges if judge.type not in _JUDGES]

    def weight(loss: Message) -> float:
        return float(loss.loss_weight[0]) if loss.loss_weight else 1.0

    def is_outweighed(loss: Message) -> bool:
        rivals = (other for other in losses if other.bottom[1:2] == loss.bottom[1:2])
        return weight(loss) < max(map(weight, rivals))

    main = [loss for loss in losses if not is_outweighed(loss)]
    return main or [judge for judge in judges if judge.type in ("Accuracy", "DetectionEvaluate")]


def _predictions(judge: Message, body: list[Message]) -> list[str]:
    """The blobs that stand for what `judge` scored. Any layer that they need joins `body`."""
    if judge.type == "MultiBoxLoss":
        raise DefinitionError(
            f"layer {judge.name!r} does not say how to decode and select boxes; give the test "
            "definition, which has a DetectionOutput layer"
        )
    if judge.type not in _ACTIVATIONS or not judge.bottom:
        return list(judge.bottom[: 2 if judge.type == "ContrastiveLoss" else 1])
    head = pb.LayerParameter(type=_ACTIVATIONS[judge.type], bottom=judge.bottom[:1])
    settings = judge.infogain_loss_param if judge.type == "InfogainLoss" else judge.softmax_param
    if settings.axis != 1:
        head.softmax_param.axis = settings.axis
    for layer in body:
        is_alike = layer.softmax_param.axis == settings.axis
        if is_alike and (layer.type, layer.bottom) == (head.type, head.bottom):
            return list(layer.top)
    taken = {name for layer in body for name in (layer.name, *layer.top)}
    head.name = "prob" if "prob" not in taken else f"{head.bottom[0]}_prob"
    while head.name in taken:
        head.name += "_"
    head.top.append(head.name)
    body.append(head)
    return [head.name]


def _other_outputs(
    layers: Sequence[Message], body: Sequence[Message], wanted: Sequence[str]
) -> list[str]:
    """The tops that nothing reads, but for those computed from labels."""
    used = {name for layer in _needed(body, wanted) for name in layer.bottom}
    feeds = sources(layers)
    known: set[str] = set()
    for layer in body:
        if layer in feeds:
            known.update(used.intersection(layer.top) if wanted else layer.top)
        elif known.issuperset(layer.bottom):
            known.update(layer.top)
    unread: set[str] = set()
    for layer in layers:
        unread = unread.difference(layer.bottom).union(() if layer in feeds else layer.top)
    return sorted(known & unread)


def _needed(layers: Sequence[Message], outputs: Iterable[str]) -> list[Message]:
    names, kept = set(outputs), []
    for layer in reversed(layers):
        if names.intersection(layer.top):
            names.update(layer.bottom)
            kept.append(layer)
    return kept[::-1]


def _without_training_settings(layer: Message) -> Message:
    # A layer that only some phases have may be missing from the weights, and need its fillers.
    keeps_fillers = layer.include or layer.exclude or layer.type == "DummyData"
    for field, block in () if keeps_fillers else layer.ListFields():
        if field.name.endswith("_param") and field.message_type:
            for inner, filler in block.ListFields():
                if inner.name.endswith("filler") and getattr(filler, "type", "") != "bilinear":
                    block.ClearField(inner.name)
    for name in ("include", "exclude", "phase", "loss_weight", "propagate_down"):
        layer.ClearField(name)
    for spec in layer.param:
        spec.ClearField("lr_mult")
        spec.ClearField("decay_mult")
    while layer.param and not layer.param[-1].name:
        del layer.param[-1]
    statistics = layer.batch_norm_param
    if statistics.HasField("use_global_stats") and not statistics.use_global_stats:
        statistics.ClearField("use_global_stats")
    return layer


def open_source(layer: Message, origin: str) -> Net:
    """A net of this data layer alone, as the TEST phase has it."""
    alone = pb.NetParameter(layer=[layer])
    for name in ("include", "exclude", "phase"):
        alone.layer[0].ClearField(name)
    return open_net(ModelFile(origin, alone), device="reference")


def _shapes(layer: Message, tops: Sequence[str], origin: str) -> dict[str, Shape]:
    try:
        return {name: blob.shape for name, blob in open_source(layer, origin).blobs.items()}
    except (DefinitionError, FileError) as error:
        if list(tops) == layer.top[:1] and (shape := stated_shape(layer, origin)):
            crop = layer.transform_param.crop_size
            shape = (shape[0], crop or shape[1], crop or shape[2])
            if all(shape):
                return {tops[0]: (1, *shape)}
        raise UsageError(
            f"{error}\nThe size of {tops[0]!r} comes from that layer. Mend it, or give the size "
            "as in --shape=3,224,224 to a command, or shape=(3, 224, 224) to a function"
        ) from None


def stated_shape(layer: Message, origin: str) -> Shape | None:
    """An image's shape before the crop, going by the settings alone. Unknown sizes are 0."""
    transform, listed = layer.transform_param, layer.image_data_param
    channels = len(transform.mean_value) if len(transform.mean_value) > 1 else 0
    size = transform.resize_height or listed.new_height, transform.resize_width or listed.new_width
    for resizing in transform.resize_param[:1]:
        size = resizing.height, resizing.width
    if transform.mean_file:
        try:
            mean = read_mean(transform, channels, Path(origin).parent)
        except FileError:
            mean = None
        if mean is not None:
            channels, size = len(mean), size if all(size) else mean.shape[1:]
    if layer.type == "ImageData":
        channels = 3 if listed.is_color else 1
    channels = 3 if transform.force_color else 1 if transform.force_gray else channels
    return (channels, *size) if channels else None
