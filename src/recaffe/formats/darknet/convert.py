"""Darknet's sections as Caffe's layers."""

from collections.abc import Callable
from pathlib import Path

from recaffe.formats.caffe.schema import pb
from recaffe.formats.darknet import heads, joining, learned, resizing
from recaffe.formats.darknet.builder import Blob, Builder
from recaffe.formats.darknet.model import DarknetModel
from recaffe.formats.darknet.sections import Section, read_sections
from recaffe.formats.files import PathLike

_ALIASES = {
    "conv": "convolutional",
    "conn": "connected",
    "max": "maxpool",
    "avg": "avgpool",
    "local_avg": "local_avgpool",
    "soft": "softmax",
    "silence": "empty",
}
# Where OpenCV's default is not Darknet's.
_OPENCV_DEFAULTS = {
    "net": {"width": "416", "height": "416"},
    "convolutional": {"activation": "linear"},
    "connected": {"activation": "linear"},
    "maxpool": {"size": "2", "stride": "2"},
    "reorg": {"stride": "2"},
    "upsample": {"stride": "1"},
}
_IGNORE_INPUT = ("route", "cost", "contrastive", "empty")
_TAKE_VECTORS = ("connected", "softmax", "dropout", "detection", "activation", "batchnorm")


def read_darknet(path: PathLike, *, as_opencv: bool = False) -> DarknetModel:
    """Read a .cfg as a Caffe definition.

    With `as_opencv`, it has OpenCV's defaults and arithmetic where those are not Darknet's.
    """
    first, *sections = read_sections(path, last_wins=as_opencv)
    for section in (first, *sections):
        section.kind = _ALIASES.get(section.kind, section.kind)
        for key, text in _OPENCV_DEFAULTS.get(section.kind, {}).items() if as_opencv else ():
            section.entries.setdefault(key, (section.line, text))
    for section in sections:
        if section.kind not in _RULES:
            raise section.error(f"this kind of section is not supported, only {', '.join(_RULES)}")
        section.refuse("dontload", "dontloadscales", "numload")
    definition = pb.NetParameter(name=Path(path).stem)
    model = DarknetModel(path, definition, bool(first.integer("letter_box", 0)))
    height, width = (first.integer(side, 0, 1) for side in ("height", "width"))
    net, x = Builder(model, as_opencv), Blob("data", first.integer("channels", 3, 1), height, width)
    net.add(x.name, "Input", [], input_param={"shape": [{"dim": [1, x.channels, *x.size]}]})
    for section in sections:
        if section.kind not in _IGNORE_INPUT:
            x = net.usable(section, x)
            x = x if section.kind in _TAKE_VECTORS else net.as_image(x)
        x = _RULES[section.kind](net, section, x)
        net.sections.append(section)
        net.results.append(x)
    return model


def _dropout(net: Builder, section: Section, x: Blob) -> Blob:
    settings = {"dropout_ratio": section.number("probability", 0.2)}
    return x.named(net.add(net.name("identity"), "Dropout", [x.name], dropout_param=settings))


def _cost(net: Builder, section: Section, x: Blob) -> Blob:
    """[cost], which only trains, but which OpenCV lists as a layer."""
    if net.as_opencv and not x.is_spent:
        return x.named(net.add(net.name("identity"), "Concat", [x.name]))
    return x


def _unchanged(net: Builder, section: Section, x: Blob) -> Blob:
    return x


_RULES: dict[str, Callable[[Builder, Section, Blob], Blob]] = {
    "convolutional": learned.convolutional,
    "connected": learned.connected,
    "local": learned.local,
    "batchnorm": learned.batchnorm,
    "activation": Builder.activate,
    "maxpool": resizing.maxpool,
    "avgpool": resizing.avgpool,
    "local_avgpool": resizing.local_avgpool,
    "crop": resizing.crop,
    "upsample": resizing.upsample,
    "reorg": resizing.reorg,
    "reorg3d": resizing.reorg3d,
    "route": joining.route,
    "shortcut": joining.shortcut,
    "sam": joining.sam,
    "scale_channels": joining.scale_channels,
    "dropout": _dropout,
    "cost": _cost,
    "contrastive": _unchanged,
    "empty": _unchanged,
    "softmax": heads.softmax,
    "yolo": heads.yolo,
    "Gaussian_yolo": heads.yolo,
    "region": heads.yolo,
    "detection": heads.detection,
}
