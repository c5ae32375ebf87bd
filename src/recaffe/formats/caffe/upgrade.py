"""Brings old definitions up to date, in place, with the results of Caffe's own upgrades.

V0 nets say `layers { layer { type: "conv" } }`, V1 nets `layers { type: CONVOLUTION }`, and
current ones `layer { type: "Convolution" }`.
"""

import logging
from typing import Any

from google.protobuf.message import Message as AnyMessage

from recaffe.errors import DefinitionError
from recaffe.formats.caffe.schema import Message, pb

log = logging.getLogger(__name__)

# The V1 types whose current name is not simply their words, capitalised and joined.
_IRREGULAR_TYPES = {
    "NONE": "",
    "ABSVAL": "AbsVal",
    "ARGMAX": "ArgMax",
    "BNLL": "BNLL",
    "HDF5_DATA": "HDF5Data",
    "HDF5_OUTPUT": "HDF5Output",
    "IM2COL": "Im2col",
    "LRN": "LRN",
    "MVN": "MVN",
    "RELU": "ReLU",
    "RELU6": "ReLU6",
    "SOFTMAX_LOSS": "SoftmaxWithLoss",
    "TANH": "TanH",
}
_V0_ABBREVIATIONS = {
    "conv": "convolution",
    "images": "image_data",
    "innerproduct": "inner_product",
    "pool": "pooling",
}
_V0_RENAMED_FIELDS = {
    "batchsize": "batch_size",
    "biasterm": "bias_term",
    "cropsize": "crop_size",
    "kernelsize": "kernel_size",
    "meanfile": "mean_file",
    "shuffle_images": "shuffle",
}
_TRANSFORM_FIELDS = ("scale", "mean_file", "crop_size", "mirror")
_DATA_SETTINGS = {
    "Data": "data_param",
    "ImageData": "image_data_param",
    "WindowData": "window_data_param",
}
_PARAM_SPEC_FIELDS = {
    "param": "name",
    "blob_share_mode": "share_mode",
    "blobs_lr": "lr_mult",
    "weight_decay": "decay_mult",
}
_SOLVER_TYPES = {n.upper(): n for n in ("Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam")}


def upgrade_net(net: Message, origin: str) -> None:
    """Upgrades a `pb.NetParameter`. `origin` names it in messages."""
    if net.layers and net.layer:
        raise DefinitionError(
            f"{origin}: the net mixes `layer` with the older `layers`. Write them all as `layer`,"
            ' with the type in quotes, as in type: "Convolution".'
        )
    for layer in net.layer:
        _warn_of_idle_transform(layer, origin)
    if any(old.HasField("layer") for old in net.layers):
        _fold_v0_padding(net, origin)
    for old in net.layers:
        if old.HasField("layer"):
            _upgrade_v0_layer(old, origin)
        _upgrade_v1_layer(old, net.layer.add())
    net.ClearField("layers")
    if net.input:
        _upgrade_inputs(net, origin)
    for index, layer in enumerate(net.layer):
        if layer.batch_norm_param.HasField("filler"):
            _move_fillers_to_scale(layer, net.layer[index + 1 :])
        if layer.type == "BatchNorm" and net.HasField("bn_stats_batch_size"):
            layer.batch_norm_param.stats_batch_size = net.bn_stats_batch_size
        # Old definitions had to freeze BatchNorm's statistics themselves.
        if layer.type == "BatchNorm" and len(layer.param) == 3:
            for spec in layer.param:
                spec.lr_mult = spec.decay_mult = 0


def upgrade_solver(solver: Message, origin: str) -> None:
    """Upgrades a `pb.SolverParameter` and the nets written inside it."""
    if solver.HasField("solver_type"):
        if solver.HasField("type"):
            raise DefinitionError(
                f"{origin}: both `type` and the older `solver_type` are set. Keep only `type`."
            )
        name = solver.SolverType.Name(solver.solver_type)
        solver.type = _SOLVER_TYPES.get(name, name)
        solver.ClearField("solver_type")
    for field in ("net_param", "train_net_param"):
        if solver.HasField(field):
            upgrade_net(getattr(solver, field), origin)
    for net in solver.test_net_param:
        upgrade_net(net, origin)


def v1_type_name(number: int) -> str:
    """The current name of a V1 layer type; empty if the number is unknown."""
    types = pb.V1LayerParameter.LayerType
    name: str = types.Name(number) if number in types.values() else "NONE"
    return _IRREGULAR_TYPES.get(name, name.title().replace("_", ""))


def v0_type_number(name: str) -> int:
    """The V1 number of a V0 layer type; 0 if the name is unknown."""
    numbers: dict[str, int] = dict(pb.V1LayerParameter.LayerType.items())
    return numbers.get(_V0_ABBREVIATIONS.get(name, name).upper(), 0)


def _fold_v0_padding(net: Message, origin: str) -> None:
    """V0 padded in a layer of its own; its consumer does so now."""
    producers: dict[str, Message] = {}
    for old in net.layers:
        for index, bottom in enumerate(old.bottom):
            padding = producers.get(bottom)
            if padding is None or padding.layer.type != "padding":
                continue
            if old.layer.type not in ("conv", "pool") or len(padding.bottom) != 1:
                raise DefinitionError(
                    f"{origin}: padding layer '{padding.layer.name}' must have one bottom and feed"
                    f" only conv or pool layers, but it feeds '{old.layer.name}'."
                )
            old.layer.pad = padding.layer.pad
            old.bottom[index] = padding.bottom[0]
        producers.update(dict.fromkeys(old.top, old))
    for index in reversed(range(len(net.layers))):
        if net.layers[index].layer.type == "padding":
            del net.layers[index]


def _upgrade_v0_layer(layer: Message, origin: str) -> None:
    """Spreads the flat settings in `layer.layer` over the V1 layer around them."""
    old = layer.layer
    layer.type = v0_type_number(old.type)
    if not layer.type:
        raise DefinitionError(f"{origin}: layer '{old.name}' has the unknown type '{old.type}'.")
    settings = getattr(layer, _V0_ABBREVIATIONS.get(old.type, old.type) + "_param", None)
    for field, value in old.ListFields():
        name = _V0_RENAMED_FIELDS.get(field.name, field.name).removeprefix("det_")
        if name in ("name", "blobs", "blobs_lr", "weight_decay", "hdf5_output_param"):
            _assign(layer, name, value)
        elif name in _TRANSFORM_FIELDS:
            _assign(layer.transform_param, name, value)
        elif hasattr(settings, name):
            _assign(settings, name, value)
        elif name != "type":
            log.warning("%s: layer '%s' has no use for %s", origin, old.name, field.name)
    layer.ClearField("layer")


def _upgrade_v1_layer(old: Message, layer: Message) -> None:
    for field, value in old.ListFields():
        if field.name == "type":
            layer.type = v1_type_name(value)
        elif field.name in _PARAM_SPEC_FIELDS:
            while len(layer.param) < len(value):
                layer.param.add()
            for spec, setting in zip(layer.param, value, strict=False):
                setattr(spec, _PARAM_SPEC_FIELDS[field.name], setting)
        else:
            _assign(layer, field.name, value)
    for name in _old_transform_fields(layer):
        settings = getattr(layer, _DATA_SETTINGS[layer.type])
        setattr(layer.transform_param, name, getattr(settings, name))
        settings.ClearField(name)
    # C3D's first release kept its 3-D settings in the 2-D messages.
    if layer.type in ("Convolution3D", "Deconvolution3D"):
        _move_shared_fields(layer.convolution_param, layer.convolution3d_param)
    elif layer.type == "Pooling3D":
        _move_shared_fields(layer.pooling_param, layer.pooling3d_param)
    elif layer.type == "VideoData":
        clips = layer.image_data_param
        for name in filter(clips.HasField, (*_TRANSFORM_FIELDS, "mean_value")):
            # That release reads mean_value only if there is no mean_file.
            if name != "mean_value" or not layer.transform_param.mean_file:
                _assign(layer.transform_param, name, getattr(clips, name))
            clips.ClearField(name)
        clips.ClearField("show_data")
        _move_shared_fields(clips, layer.video_data_param)


def _old_transform_fields(layer: Message) -> list[str]:
    if layer.type not in _DATA_SETTINGS:
        return []
    settings = getattr(layer, _DATA_SETTINGS[layer.type])
    return [name for name in _TRANSFORM_FIELDS if settings.HasField(name)]


def _move_fillers_to_scale(layer: Message, later: list[Message]) -> None:
    """Move a BatchNorm's fillers to the Scale after it.

    Intel Caffe merges the two, and fills the Scale by the BatchNorm's settings.
    """
    user = next((other for other in later if set(other.bottom) & set(layer.top)), None)
    if user is not None and user.type == "Scale" and len(user.bottom) == 1:
        for name in filter(layer.batch_norm_param.HasField, ("filler", "bias_filler")):
            getattr(user.scale_param, name).CopyFrom(getattr(layer.batch_norm_param, name))
            layer.batch_norm_param.ClearField(name)


def _warn_of_idle_transform(layer: Message, origin: str) -> None:
    """Warn of transform settings that are in a data layer's own block.

    Caffe moves these fields only in old nets. In current ones, only WindowData reads them.
    """
    if layer.type != "WindowData" and (names := _old_transform_fields(layer)):
        log.warning(
            "%s: in layer '%s', %s has no effect inside %s. Move it to transform_param.",
            *(origin, layer.name, ", ".join(names), _DATA_SETTINGS[layer.type]),
        )


def _upgrade_inputs(net: Message, origin: str) -> None:
    count, dims = len(net.input), list(net.input_dim)
    shapes = list(net.input_shape)
    if not shapes:
        axes = 5 if len(dims) == 5 * count else 4  # five in the 3-D forks
        starts = range(0, len(dims) - axes + 1, axes)
        shapes = [pb.BlobShape(dim=dims[start : start + axes]) for start in starts]
    if len(shapes) >= count:
        layer = pb.LayerParameter(name="input", type="Input", top=net.input)
        layer.input_param.shape.extend(shapes[:count])
        net.layer.insert(0, layer)
    elif shapes or dims:
        raise DefinitionError(
            f"{origin}: input '{net.input[len(shapes)]}' has no complete shape. Each `input` needs"
            " four `input_dim` lines, or one `input_shape { dim: ... }` of any length."
        )
    else:
        # Old caffemodels name their inputs without shapes.
        log.warning("%s: input '%s' has no input_shape, and is dropped", origin, net.input[0])
    for field in ("input", "input_shape", "input_dim"):
        net.ClearField(field)


def _move_shared_fields(source: Message, target: Message) -> None:
    for field, value in source.ListFields():
        if hasattr(target, field.name):
            _assign(target, field.name, value[0] if hasattr(value, "append") else value)
            source.ClearField(field.name)


def _assign(message: Message, name: str, value: Any) -> None:
    """Sets a field of any kind. A single value fills a repeated field."""
    current = getattr(message, name)
    if isinstance(current, AnyMessage):
        current.SetInParent()
        current.MergeFrom(value)
    elif hasattr(current, "extend"):
        current.extend([value] if isinstance(value, int | float) else value)
    else:
        setattr(message, name, value)
