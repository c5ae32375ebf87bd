"""The seven benchmark nets, as layer lists with shapes and as prototxt text."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from benchmarks.family_nets import FAMILY_NETS
from benchmarks.net_builder import Builder, Layer, Shape


def _dense_head(net: Builder) -> None:
    for name in ("fc6", "fc7"):
        net.dense(name, 4096)
        net.relu()
        net.in_place("drop", "Dropout")
    net.dense("fc8", 1000)


def _lenet(net: Builder) -> None:
    for stage, outputs in enumerate((20, 50), 1):
        net.conv(f"conv{stage}", outputs, 5, relu=False)
        net.max_pool(f"pool{stage}", 2, 2)
    net.dense("ip1", 500)
    net.relu()
    net.dense("ip2", 10)


def _caffenet(net: Builder) -> None:
    net.conv("conv1", 96, 11, 4)
    net.max_pool("pool1", 3, 2)
    net.lrn("norm1")
    net.conv("conv2", 256, 5, 1, 2, group=2)
    net.max_pool("pool2", 3, 2)
    net.lrn("norm2")
    net.conv("conv3", 384, 3, 1, 1)
    net.conv("conv4", 384, 3, 1, 1, group=2)
    net.conv("conv5", 256, 3, 1, 1, group=2)
    net.max_pool("pool5", 3, 2)
    _dense_head(net)


# Widths of: the 1x1 branch, the 3x3's reduction and output, the 5x5's, and the pool's projection.
_INCEPTIONS = {
    "inc3a": (64, 96, 128, 16, 32, 32),
    "inc3b": (128, 128, 192, 32, 96, 64),
    "inc4a": (192, 96, 208, 16, 48, 64),
    "inc4b": (160, 112, 224, 24, 64, 64),
    "inc4c": (128, 128, 256, 24, 64, 64),
    "inc4d": (112, 144, 288, 32, 64, 64),
    "inc4e": (256, 160, 320, 32, 128, 128),
    "inc5a": (256, 160, 320, 32, 128, 128),
    "inc5b": (384, 192, 384, 48, 128, 128),
}


def _googlenet(net: Builder) -> None:
    net.conv("conv1", 64, 7, 2, 3)
    net.max_pool("pool1", 3, 2)
    net.lrn("norm1")
    net.conv("conv2r", 64, 1)
    net.conv("conv2", 192, 3, 1, 1)
    net.lrn("norm2")
    for name, (one, reduce3, three, reduce5, five, projection) in _INCEPTIONS.items():
        if name.endswith("a"):
            net.max_pool(f"pool{int(name[3]) - 1}", 3, 2)
        bottom = net.top
        branches = [net.conv(f"{name}_1", one, 1)]
        for kernel, reduced, outputs in ((3, reduce3, three), (5, reduce5, five)):
            net.conv(f"{name}_{kernel}r", reduced, 1, bottom=bottom)
            branches.append(net.conv(f"{name}_{kernel}", outputs, kernel, 1, kernel // 2))
        net.max_pool(f"{name}_pool", 3, 1, 1, bottom)
        net.concat(name, *branches, net.conv(f"{name}_p", projection, 1))
    net.global_pool("pool5")
    net.dense("fc", 1000)


def _resnet50(net: Builder) -> None:
    net.conv("conv1", 64, 7, 2, 3, norm=True)
    net.max_pool("pool1", 3, 2)
    for stage, blocks in enumerate(("abc", "abcd", "abcdef", "abc"), 2):
        width = 16 << stage
        for block in blocks:
            name = f"res{stage}{block}"
            stride = 2 if block == "a" and stage > 2 else 1
            bottom = skip = net.top
            if block == "a":
                skip = net.conv(f"{name}_skip", 4 * width, 1, stride, norm=True, relu=False)
            net.conv(f"{name}_1", width, 1, stride, bottom=bottom, norm=True)
            net.conv(f"{name}_2", width, 3, 1, 1, norm=True)
            net.conv(f"{name}_3", 4 * width, 1, norm=True, relu=False)
            net.residual_sum(name, skip)
    net.global_pool("pool5")
    net.dense("fc", 1000)


def _mobilenet(net: Builder) -> None:
    net.conv("conv1", 32, 3, 2, 1, norm=True)
    for block, outputs in enumerate((64, 128, 128, 256, 256, *[512] * 6, 1024, 1024), 1):
        inputs = net.shape(net.top)[1]
        stride = 2 if block in (2, 4, 6, 12) else 1
        net.conv(f"dw{block}", inputs, 3, stride, 1, group=inputs, norm=True)
        net.conv(f"pw{block}", outputs, 1, norm=True)
    net.global_pool("pool")
    net.dense("fc", 1000)


def _vgg16(net: Builder) -> None:
    for stage, (outputs, depth) in enumerate(((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)), 1):
        for index in range(1, depth + 1):
            net.conv(f"conv{stage}_{index}", outputs, 3, 1, 1)
        net.max_pool(f"pool{stage}", 2, 2)
    _dense_head(net)


def _volume3d(net: Builder) -> None:
    net.filler = {"type": '"gaussian"', "std": 0.03}
    net.conv("stem", 24, 3, 1, 1, norm=True)
    for stage, width in enumerate((32, 64, 64), 1):
        skip = net.conv(f"down{stage}", width, 2, 2, norm=True)
        net.conv(f"res{stage}_1", width, 3, 1, 1, norm=True)
        net.conv(f"res{stage}_2", width, 3, 1, 1, norm=True, relu=False)
        net.residual_sum(f"res{stage}", skip)
    net.concat("merge", net.conv("up", 64, 2, 2, norm=True, transposed=True), "res2")
    net.conv("mix", 64, 3, 1, 1, norm=True)
    net.conv("scores", 2, 1, relu=False)


# Each net's body, training batch and sample shape.
_NETS: dict[str, tuple[Callable[[Builder], None], int, Shape]] = {
    "lenet": (_lenet, 64, (1, 28, 28)),
    "caffenet": (_caffenet, 32, (3, 227, 227)),
    "googlenet": (_googlenet, 16, (3, 224, 224)),
    "resnet50": (_resnet50, 8, (3, 224, 224)),
    "mobilenet": (_mobilenet, 16, (3, 224, 224)),
    "vgg16": (_vgg16, 4, (3, 224, 224)),
    "volume3d": (_volume3d, 2, (1, 64, 64, 64)),
}
NAMES = tuple(_NETS)


def layers(
    name: str, train: bool, batch: int | None = None, size: int | None = None
) -> list[Layer]:
    """The net from its Input to its `loss` (train) or `prob` (deploy).

    `batch` defaults to the net's training batch, or to 1 for deploy. `size` replaces every spatial
    extent of the input; volume3d needs a multiple of 8. `FAMILY_NETS` end at their scores.
    """
    if name in FAMILY_NETS:
        body, (channels, *space) = FAMILY_NETS[name]
        net = Builder((batch or 1, channels, *[size or extent for extent in space]))
        body(net)
        return net.layers
    body, train_batch, (channels, *space) = _NETS[name]
    batch = batch or (train_batch if train else 1)
    net = Builder((batch, channels, *[size or extent for extent in space]))
    body(net)
    if train:
        net.add("loss", "SoftmaxWithLoss", (net.top, "label"), ())
    else:
        net.add("prob", "Softmax", (net.top,), net.shape(net.top))
    return net.layers


def label_shape(net: list[Layer]) -> Shape:
    """The shape of the scores without their class axis."""
    batch, _, *space = net[-2].shape
    return (batch, *space)


def flops(name: str, train: bool, batch: int | None = None, size: int | None = None) -> int:
    """Operations of direct convolution and matrix product in one pass or one training step.

    Training adds the weight gradient of every layer, and the data gradient of all but the first.
    """
    counts = [2 * layer.multiply_adds for layer in layers(name, train, batch, size)[1:]]
    return 3 * sum(counts) - counts[0] if train else sum(counts)


_MESSAGES = {
    "Convolution": "convolution_param",
    "Deconvolution": "convolution_param",
    "InnerProduct": "inner_product_param",
    "Input": "input_param",
    "LRN": "lrn_param",
    "Pooling": "pooling_param",
    "ReLU": "relu_param",
    "Scale": "scale_param",
    "ShuffleChannel": "shuffle_channel_param",
    "Upsample": "upsample_param",
}


def _text(fields: dict[str, Any]) -> str:
    """Protobuf text: a dict is a message and a list is a repeated field."""
    return " ".join(
        f"{key} {{ {_text(value)} }}" if isinstance(value, dict) else f"{key}: {value}"
        for key, values in fields.items()
        for value in (values if isinstance(values, list) else [values])
    )


def definition(name: str, train: bool, batch: int | None = None, size: int | None = None) -> str:
    """The prototxt of `layers(name, train, batch, size)`."""
    net = layers(name, train, batch, size)
    lines = [f'name: "{name}"']
    for layer in net:
        tops, settings = layer.tops, layer.settings
        if layer.type == "Input":
            inputs = {"data": layer.shape, **({"label": label_shape(net)} if train else {})}
            tops, settings = list(inputs), {"shape": [{"dim": list(s)} for s in inputs.values()]}
        fields = {
            "name": f'"{layer.name}"',
            "type": f'"{layer.type}"',
            "bottom": [f'"{blob}"' for blob in layer.bottoms],
            "top": [f'"{blob}"' for blob in tops],
            **({_MESSAGES[layer.type]: settings} if settings else {}),
        }
        lines.append(_text({"layer": fields}))
    return "\n".join(lines) + "\n"
