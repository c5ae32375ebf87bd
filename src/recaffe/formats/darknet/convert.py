"""Darknet's sections as Caffe's layers.

Layers have the names that OpenCV gives them, and each writes a blob of its own name. Those that
OpenCV has no counterpart for have a slash in theirs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from recaffe.formats.caffe.schema import Message, pb
from recaffe.formats.darknet.sections import Section, read_sections
from recaffe.formats.darknet.yolo_head import YoloHead
from recaffe.formats.files import PathLike

DARKNET_EPS = 1e-5
_ACTIVATIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "leaky": ("ReLU", {"relu_param": {"negative_slope": 0.1}}),
    "logistic": ("Sigmoid", {}),
    "mish": ("Mish", {}),
    "relu": ("ReLU", {}),
    "relu6": ("Clip", {"clip_param": {"min": 0, "max": 6}}),
    "swish": ("Swish", {}),
    "tanh": ("TanH", {}),
    "elu": ("ELU", {}),
}


class DarknetOutput(NamedTuple):
    """A [yolo] or [region] section. Its blob is (batch, height, width, channels), undecoded."""

    name: str
    blob: str
    head: YoloHead
    section: Section


class Filters(NamedTuple):
    """A [convolutional] section's part of the weights file."""

    number: int
    shape: tuple[int, int, int, int]
    normalized: bool


@dataclass
class DarknetModel:
    path: PathLike
    definition: Message
    # Whether it was trained on images that keep their proportions.
    letterbox: bool
    outputs: list[DarknetOutput] = field(default_factory=list)
    filters: list[Filters] = field(default_factory=list)


class _Blob(NamedTuple):
    name: str
    channels: int


def read_darknet(path: PathLike) -> DarknetModel:
    net, *sections = read_sections(path)
    definition = pb.NetParameter(name=Path(path).stem)
    model = DarknetModel(path, definition, bool(net.integer("letter_box", 0)))
    shape = [1, net.integer("channels", 3, 1), *(net.integer(s, 0, 1) for s in ("height", "width"))]
    converter = _Converter(model)
    converter.add("data", "Input", [], input_param={"shape": [{"dim": shape}]})
    x = _Blob("data", shape[1])
    for section in sections:
        if section.kind not in _RULES:
            raise section.error(f"this kind of section is not supported, only {', '.join(_RULES)}")
        section.refuse("antialiasing", "dontload", "dontloadscales")
        x = _RULES[section.kind](converter, section, x)
        converter.results.append(x)
    return model


class _Converter:
    def __init__(self, model: DarknetModel) -> None:
        self.model = model
        self.results: list[_Blob] = []

    def name(self, prefix: str) -> str:
        return f"{prefix}_{len(self.results)}"

    def add(self, name: str, kind: str, bottoms: Sequence[str], **settings: Any) -> str:
        self.model.definition.layer.add(
            name=name, type=kind, bottom=bottoms, top=[name], **settings
        )
        return name

    def sources(self, section: Section, key: str) -> list[_Blob]:
        numbers, count = section.integers(key), len(self.results)
        if not numbers or not all(-count <= number < count for number in numbers):
            raise section.error(f"{key} must name some of the {count} earlier layers", key)
        return [self.results[number] for number in numbers]

    def activate(self, section: Section, x: _Blob, default: str) -> _Blob:
        kind = section.text("activation", default)
        if kind == "linear":
            return x
        if kind not in _ACTIVATIONS:
            known = ", ".join(["linear", *_ACTIVATIONS])
            raise section.error(f"activation={kind} is not supported, only {known}", "activation")
        layer_type, settings = _ACTIVATIONS[kind]
        name = self.add(f"{kind}_{len(self.results) + 1}", layer_type, [x.name], **settings)
        return _Blob(name, x.channels)

    def channels(self, name: str, x: _Blob, start: int, count: int) -> _Blob:
        ends = sorted({0, start, start + count, x.channels})
        tops = [name if first == start else f"{name}/from_{first}" for first in ends[:-1]]
        self.add(name, "Slice", [x.name], slice_param={"slice_point": ends[1:-1]})
        self.model.definition.layer[-1].top[:] = tops
        if unused := [top for top in tops if top != name]:
            self.model.definition.layer.add(name=f"{name}/rest", type="Silence", bottom=unused)
        return _Blob(name, count)

    def convolutional(self, section: Section, x: _Blob) -> _Blob:
        section.refuse("binary", "xnor", "bin_output", "flipped", "share_index", "coordconv")
        section.refuse("sway", "rotate", "stretch", "stretch_sway")
        filters, size, groups = (section.integer(k, 1, 1) for k in ("filters", "size", "groups"))
        if x.channels % groups or filters % groups:
            message = f"groups={groups} must divide the {x.channels} channels and {filters} filters"
            raise section.error(message, "groups")
        dilation = section.integer("dilation", 1, 1) if size > 1 else 1
        pad = size // 2 if section.integer("pad", 0) else section.integer("padding", 0)
        normalized = bool(section.integer("batch_normalize", 0) or section.integer("cbn", 0))
        settings = {
            "num_output": filters,
            "kernel_size": [size],
            "stride": _strides(section),
            "pad": [pad * dilation],
            "dilation": [dilation],
            "group": groups,
            "bias_term": not normalized,
        }
        y = self.add(self.name("conv"), "Convolution", [x.name], convolution_param=settings)
        if normalized:
            name, statistics = self.name("bn"), {"use_global_stats": True, "eps": DARKNET_EPS}
            y = self.add(f"{name}/statistics", "BatchNorm", [y], batch_norm_param=statistics)
            y = self.add(name, "Scale", [y], scale_param={"bias_term": True})
        shape = filters, x.channels // groups, size, size
        self.model.filters.append(Filters(len(self.results), shape, normalized))
        return self.activate(section, _Blob(y, filters), "logistic")

    def maxpool(self, section: Section, x: _Blob) -> _Blob:
        """`padding` is the total of both sides, of which an odd one goes after the image."""
        section.refuse("maxpool_depth", "maxpool_zero_nonmax")
        name, strides = self.name("pool"), _strides(section)
        size = section.integer("size", section.integer("stride", 1, 1), 1)
        padding = section.integer("padding", size - 1)

        def pool(name: str, x: str, size: int, stride: list[int], pad: int, mode: str) -> str:
            settings = {"kernel_size": [size], "stride": stride, "pad": [pad], "round_mode": mode}
            return self.add(name, "Pooling", [x], pooling_param=settings)

        if padding % 2 == 0 or strides == [2, 2]:
            y = pool(name, x.name, size, strides, padding // 2, "CEIL" if padding % 2 else "FLOOR")
        elif padding == size - 1:
            y = pool(f"{name}/padded", x.name, size, [1], size // 2, "FLOOR")
            is_dense = strides == [1, 1]
            cropped = name if is_dense else f"{name}/dense"
            y = self.add(cropped, "Crop", [y, x.name], crop_param={"offset": [1]})
            y = y if is_dense else pool(name, y, 1, strides, 0, "FLOOR")
        else:
            raise section.error("an odd padding must be size - 1, or go with stride=2", "padding")
        return _Blob(y, x.channels)

    def avgpool(self, section: Section, x: _Blob) -> _Blob:
        settings = {"pool": "AVE", "global_pooling": True}
        y = self.add(self.name("avgpool"), "Pooling", [x.name], pooling_param=settings)
        return _Blob(y, x.channels)

    def softmax(self, section: Section, x: _Blob) -> _Blob:
        section.refuse("tree", "spatial")
        if section.integer("groups", 1) != 1 or section.number("temperature", 1) != 1:
            raise section.error("groups and temperature must be 1")
        return _Blob(self.add(self.name("softmax"), "Softmax", [x.name]), x.channels)

    def route(self, section: Section, x: _Blob) -> _Blob:
        parts, groups = self.sources(section, "layers"), section.integer("groups", 1, 1)
        chosen, name = section.integer("group_id", 0), self.name("slice")
        if chosen >= groups or any(part.channels % groups for part in parts):
            raise section.error("groups must divide the channels, and exceed group_id", "groups")
        if groups > 1:
            for index, part in enumerate(parts):
                count = part.channels // groups
                own = name if len(parts) == 1 else f"{name}/{index}"
                parts[index] = self.channels(own, part, chosen * count, count)
            if len(parts) == 1:
                return parts[0]
        name = self.name("concat" if len(parts) > 1 else "identity")
        self.add(name, "Concat", [part.name for part in parts])
        return _Blob(name, sum(part.channels for part in parts))

    def shortcut(self, section: Section, x: _Blob) -> _Blob:
        """The result has the previous layer's channels, and each source adds to the first ones."""
        section.refuse("weights_type")
        name, bottoms = self.name("shortcut"), [x.name]
        for index, source in enumerate(self.sources(section, "from")):
            own = f"{name}/{index}"
            if source.channels > x.channels:
                source = self.channels(own, source, 0, x.channels)
            elif source.channels < x.channels:
                rest = self.channels(f"{own}/like", x, 0, x.channels - source.channels)
                zeros = self.add(f"{own}/zeros", "Power", [rest.name], power_param={"scale": 0})
                source = _Blob(self.add(own, "Concat", [source.name, zeros]), x.channels)
            bottoms.append(source.name)
        factors = [section.number("alpha", 1)] + [section.number("beta", 1)] * (len(bottoms) - 1)
        y = self.add(name, "Eltwise", bottoms, eltwise_param={"coeff": factors})
        return self.activate(section, _Blob(y, x.channels), "linear")

    def sam(self, section: Section, x: _Blob) -> _Blob:
        bottoms = [x.name, self.sources(section, "from")[0].name]
        y = self.add(self.name("sam"), "Eltwise", bottoms, eltwise_param={"operation": "PROD"})
        return self.activate(section, _Blob(y, x.channels), "linear")

    def scale_channels(self, section: Section, x: _Blob) -> _Blob:
        section.refuse("scale_wh")
        name, source = self.name("scale_channels"), self.sources(section, "from")[0]
        factors = self.add(f"{name}/factors", "Flatten", [x.name])
        y = self.add(name, "Scale", [source.name, factors], scale_param={"axis": 0})
        return self.activate(section, _Blob(y, source.channels), "linear")

    def upsample(self, section: Section, x: _Blob) -> _Blob:
        name, y = self.name("upsample"), x.name
        if (factor := section.number("scale", 1)) != 1:
            y = self.add(f"{name}/scaled", "Power", [y], power_param={"scale": factor})
        settings = {"scale": section.integer("stride", 2, 1)}
        return _Blob(self.add(name, "Upsample", [y], upsample_param=settings), x.channels)

    def reorg(self, section: Section, x: _Blob) -> _Blob:
        section.refuse("flatten", "extra")
        stride, reverse = section.integer("stride", 1, 1), bool(section.integer("reverse", 0))
        settings = {"stride": stride, "reverse": reverse}
        y = self.add(self.name("reorg"), "Reorg", [x.name], reorg_param=settings)
        return _Blob(y, x.channels // stride**2 if reverse else x.channels * stride**2)

    def dropout(self, section: Section, x: _Blob) -> _Blob:
        settings = {"dropout_ratio": section.number("probability", 0.2)}
        y = self.add(self.name("identity"), "Dropout", [x.name], dropout_param=settings)
        return _Blob(y, x.channels)

    def training_only(self, section: Section, x: _Blob) -> _Blob:
        return x

    def head(self, section: Section, x: _Blob) -> _Blob:
        section.refuse("tree", "map", "classfix", "background")
        is_region, count = section.kind == "region", section.integer("num", 1, 1)
        if section.integer("coords", 4) != 4:
            raise section.error("coords must be 4", "coords")
        sides, mask = section.numbers("anchors"), section.integers("mask") or range(count)
        if len(sides) < 2 * count:
            message = f"num={count} needs {2 * count} numbers in anchors, not {len(sides)}"
            raise section.error(message, "anchors")
        if not all(0 <= number < count for number in mask):
            raise section.error(f"with num={count}, a mask is from 0 to {count - 1}", "mask")
        head = YoloHead(
            tuple((sides[2 * number], sides[2 * number + 1]) for number in mask),
            section.integer("classes", 20, 1),
            in_cells=is_region,
            softmax=is_region and bool(section.integer("softmax", 0)),
            scale_xy=section.number("scale_x_y", 1),
            activated=bool(section.integer("new_coords", 0)),
        )
        if head.channels != x.channels:
            fix = "Change classes here, or filters in the layer before"
            raise section.error(f"{head.mismatch(x.channels)}. {fix}", "classes")
        order = {"order": [0, 2, 3, 1]}
        blob = self.add(self.name("permute"), "Permute", [x.name], permute_param=order)
        name = "detection_out" if is_region else self.name("yolo")
        self.model.outputs.append(DarknetOutput(name, blob, head, section))
        return x


def _strides(section: Section) -> list[int]:
    stride = section.integer("stride", 1, 1)
    return [section.integer(key, stride, 1) for key in ("stride_y", "stride_x")]


_RULES: dict[str, Callable[[_Converter, Section, _Blob], _Blob]] = {
    "convolutional": _Converter.convolutional,
    "conv": _Converter.convolutional,
    "maxpool": _Converter.maxpool,
    "max": _Converter.maxpool,
    "avgpool": _Converter.avgpool,
    "softmax": _Converter.softmax,
    "route": _Converter.route,
    "shortcut": _Converter.shortcut,
    "sam": _Converter.sam,
    "scale_channels": _Converter.scale_channels,
    "upsample": _Converter.upsample,
    "reorg": _Converter.reorg,
    "dropout": _Converter.dropout,
    "cost": _Converter.training_only,
    "yolo": _Converter.head,
    "region": _Converter.head,
}
