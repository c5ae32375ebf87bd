"""Twelve published nets of other families, as deployed: BatchNorm is folded into the weights.

Those in `HELD_OUT` are for measuring only. No kernel or constant may be chosen by their times.
"""

from __future__ import annotations

from collections.abc import Callable

from benchmarks.net_builder import Builder, Shape


def _conv(
    net: Builder,
    outputs: int,
    kernel: int = 1,
    stride: int = 1,
    then: str = "ReLU",
    *,
    bottom: str = "",
    group: int = 1,
) -> str:
    """A padded convolution, and the activation `then`: a layer type, "leaky", or nothing."""
    window = kernel, stride, kernel // 2
    net.conv(_name(net), outputs, *window, bottom=bottom, group=group, relu=False)
    if then == "leaky":
        return net.in_place("act", "ReLU", {"negative_slope": 0.1})
    return net.in_place("act", then) if then else net.top


def _name(net: Builder) -> str:
    return f"layer{len(net.layers)}"


def _channels(net: Builder, blob: str = "") -> int:
    return net.shape(blob or net.top)[1]


def _depthwise(net: Builder, kernel: int, stride: int, then: str, bottom: str = "") -> str:
    channels = _channels(net, bottom)
    return _conv(net, channels, kernel, stride, then, bottom=bottom, group=channels)


def _add(net: Builder, skip: str) -> str:
    return net.add(_name(net), "Eltwise", (skip, net.top), net.shape(skip))


def _excite(net: Builder, squeezed: int) -> None:
    x = net.top
    net.global_pool(_name(net))
    _conv(net, squeezed)
    gate = _conv(net, _channels(net, x), then="Sigmoid")
    flat = net.add(_name(net), "Flatten", (gate,), net.shape(x)[:2])
    net.add(_name(net), "Scale", (x, flat), net.shape(x), {"axis": 0})


def _shuffle(net: Builder, groups: int) -> str:
    return net.add(_name(net), "ShuffleChannel", (net.top,), net.shape(net.top), {"group": groups})


def _halves(net: Builder) -> list[str]:
    batch, channels, *size = net.shape(net.top)
    net.add(_name(net), "Slice", (net.top,), (batch, channels // 2, *size))
    return net.layers[-1].tops


def _upsample(net: Builder) -> str:
    batch, channels, height, width = net.shape(net.top)
    shape = batch, channels, 2 * height, 2 * width
    return net.add(_name(net), "Upsample", (net.top,), shape, {"scale": 2})


def _classify(net: Builder) -> None:
    net.global_pool(_name(net))
    net.dense("scores", 1000)


def _inverted_residuals(net: Builder, then: str, stages: list[tuple[int, ...]]) -> None:
    """Each stage is its expansion, width, depth, stride, kernel, and whether it has SE."""
    for expansion, outputs, depth, first_stride, kernel, excites in stages:
        for stride in [first_stride] + [1] * (depth - 1):
            skip, inputs = net.top, _channels(net)
            if expansion > 1:
                _conv(net, expansion * inputs, then=then)
            _depthwise(net, kernel, stride, then)
            if excites:
                _excite(net, inputs // 4)
            if net.shape(_conv(net, outputs, then="")) == net.shape(skip):
                _add(net, skip)
    _conv(net, 1280, then=then)
    _classify(net)


def _mobilenet_v2(net: Builder) -> None:
    """Sandler and others, 2018."""
    _conv(net, 32, 3, 2, "ReLU6")
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1)]
    stages += [(6, 160, 3, 2), (6, 320, 1, 1)]
    _inverted_residuals(net, "ReLU6", [(*stage, 3, False) for stage in stages])


def _mnasnet_a1(net: Builder) -> None:
    """Tan and others, 2019."""
    _conv(net, 32, 3, 2)
    stages: list[tuple[int, ...]] = [(1, 16, 1, 1, 3, 0), (6, 24, 2, 2, 3, 0), (3, 40, 3, 2, 5, 1)]
    stages += [
        (6, 80, 4, 2, 3, 0),
        (6, 112, 2, 1, 3, 1),
        (6, 160, 3, 2, 5, 1),
        (6, 320, 1, 1, 3, 0),
    ]
    _inverted_residuals(net, "ReLU", stages)


def _shufflenet_v2(net: Builder) -> None:
    """Ma and others, 2018, at width 1."""
    _conv(net, 24, 3, 2)
    net.max_pool(_name(net), 3, 2)
    for half, depth in ((58, 4), (116, 8), (232, 4)):
        for stride in [2] + [1] * (depth - 1):
            if stride == 1:
                left, right = _halves(net)
            else:
                right = net.top
                _depthwise(net, 3, 2, "")
                left = _conv(net, half)
            _conv(net, half, bottom=right)
            _depthwise(net, 3, stride, "")
            right = _conv(net, half)
            net.concat(_name(net), left, right)
            _shuffle(net, 2)
    _conv(net, 1024)
    _classify(net)


def _shufflenet_v1(net: Builder) -> None:
    """Zhang and others, 2018, with three groups."""
    _conv(net, 24, 3, 2)
    net.max_pool(_name(net), 3, 2)
    for width, depth in ((240, 4), (480, 8), (960, 4)):
        for stride in [2] + [1] * (depth - 1):
            skip, inputs = net.top, _channels(net)
            _conv(net, width // 4, group=1 if inputs == 24 else 3)
            _shuffle(net, 3)
            _depthwise(net, 3, stride, "")
            branch = _conv(net, width - inputs if stride == 2 else width, then="", group=3)
            if stride == 2:
                pooled = net.pool(_name(net), "AVE", 3, 2, 0, skip)
                net.concat(_name(net), pooled, branch)
            else:
                _add(net, skip)
            net.relu()
    _classify(net)


def _excited_block(net: Builder, widths: tuple[int, int], groups: int, stride: int) -> None:
    """ResNeXt's bottleneck. SENet excites its output, and RegNetY, of one width, its middle."""
    (middle, outputs), bottom, inputs = widths, net.top, _channels(net)
    is_same = stride == 1 and inputs == outputs
    skip = bottom if is_same else _conv(net, outputs, 1, stride, "")
    _conv(net, middle, bottom=bottom)
    _conv(net, middle, 3, stride, group=groups)
    if middle == outputs:
        _excite(net, inputs // 4)
    _conv(net, outputs, then="")
    if middle != outputs:
        _excite(net, outputs // 16)
    net.residual_sum(_name(net), skip)


def _se_resnext50(net: Builder) -> None:
    """Hu and others, 2018, at 32x4d."""
    _conv(net, 64, 7, 2)
    net.max_pool(_name(net), 3, 2)
    for stage, depth in enumerate((3, 4, 6, 3)):
        for block in range(depth):
            _excited_block(net, (128 << stage, 256 << stage), 32, 2 if stage and not block else 1)
    _classify(net)


def _regnety_800mf(net: Builder) -> None:
    """Radosavovic and others, 2020."""
    _conv(net, 32, 3, 2)
    for width, depth in ((64, 1), (128, 3), (320, 8), (768, 2)):
        for block in range(depth):
            _excited_block(net, (width, width), width // 16, 1 if block else 2)
    _classify(net)


def _densenet121(net: Builder) -> None:
    """Huang and others, 2017. A BatchNorm that follows no convolution is a Scale."""

    def normalise() -> None:
        shape, bias = net.shape(net.top), {"bias_term": "true"}
        net.add(_name(net), "Scale", (net.top,), shape, bias, (shape[1:2],) * 2)
        net.relu()

    _conv(net, 64, 7, 2)
    net.max_pool(_name(net), 3, 2)
    for depth in (6, 12, 24, 16):
        for _ in range(depth):
            earlier = net.top
            normalise()
            _conv(net, 128)
            grown = _conv(net, 32, 3, then="")
            net.concat(_name(net), earlier, grown)
        normalise()
        if depth != 16:
            _conv(net, _channels(net) // 2, then="")
            net.pool(_name(net), "AVE", 2, 2, 0, "")
    _classify(net)


def _yolo_heads(net: Builder, fine: str) -> None:
    coarse = _conv(net, 256, then="leaky")
    _conv(net, 512, 3, then="leaky")
    _conv(net, 255, then="")
    _conv(net, 128, then="leaky", bottom=coarse)
    enlarged = _upsample(net)
    net.concat(_name(net), enlarged, fine)
    _conv(net, 256, 3, then="leaky")
    _conv(net, 255, then="")


def _yolov3_tiny(net: Builder) -> None:
    """Redmon and Farhadi, 2018. The last pooling is 3x3, since Caffe cannot pad on one side."""
    for outputs in (16, 32, 64, 128, 256):
        fine = _conv(net, outputs, 3, then="leaky")
        net.max_pool(_name(net), 2, 2)
    _conv(net, 512, 3, then="leaky")
    net.max_pool(_name(net), 3, 1, 1)
    _conv(net, 1024, 3, then="leaky")
    _yolo_heads(net, fine)


def _yolov4_tiny(net: Builder) -> None:
    """Wang and others, 2021."""
    _conv(net, 32, 3, 2, "leaky")
    _conv(net, 64, 3, 2, "leaky")
    for width in (64, 128, 256):
        whole = _conv(net, width, 3, then="leaky")
        unused, half = _halves(net)
        net.add(_name(net), "Silence", (unused,), ())
        first = _conv(net, width // 2, 3, then="leaky", bottom=half)
        second = _conv(net, width // 2, 3, then="leaky")
        net.concat(_name(net), second, first)
        fine = _conv(net, width, then="leaky")
        net.concat(_name(net), whole, fine)
        net.max_pool(_name(net), 2, 2)
    _conv(net, 512, 3, then="leaky")
    _yolo_heads(net, fine)


def _unet(net: Builder) -> None:
    """Ronneberger and others, 2015, padded, and at a quarter of the width."""
    skips = []
    for width in (16, 32, 64, 128, 256):
        if skips:
            net.max_pool(_name(net), 2, 2)
        _conv(net, width, 3)
        skips.append(_conv(net, width, 3))
    for skip in reversed(skips[:-1]):
        enlarged = net.conv(_name(net), _channels(net, skip), 2, 2, transposed=True)
        net.concat(_name(net), skip, enlarged)
        for _ in range(2):
            _conv(net, _channels(net, skip), 3)
    _conv(net, 2, then="")


def _fsrcnn(net: Builder) -> None:
    """Dong and others, 2016, enlarging three times. Its PReLUs have one slope."""
    for outputs, kernel in ((56, 5), (12, 1), *[(12, 3)] * 4, (56, 1)):
        _conv(net, outputs, kernel, then="leaky")
    net.conv("image", 1, 9, 3, 3, relu=False, transposed=True)


def _espcn(net: Builder) -> None:
    """Shi and others, 2016, as far as the nine phases of an image three times as large."""
    _conv(net, 64, 5)
    _conv(net, 32, 3)
    _conv(net, 9, 3, then="")


def _wide_products(net: Builder) -> None:
    """No real net, but nearly pure arithmetic: the best engine's rate on it is the peak."""
    for outputs in (*[512] * 7, 16):
        _conv(net, outputs)


_IMAGENET, _YOLO = (3, 224, 224), (3, 416, 416)
# Each net's body and sample shape.
_Nets = dict[str, tuple[Callable[[Builder], None], Shape]]
FITTED: _Nets = {
    "mobilenet_v2": (_mobilenet_v2, _IMAGENET),
    "shufflenet_v2": (_shufflenet_v2, _IMAGENET),
    "se_resnext50": (_se_resnext50, _IMAGENET),
    "densenet121": (_densenet121, _IMAGENET),
    "yolov3_tiny": (_yolov3_tiny, _YOLO),
    "fsrcnn": (_fsrcnn, (1, 180, 320)),
}
HELD_OUT: _Nets = {
    "mnasnet_a1": (_mnasnet_a1, _IMAGENET),
    "shufflenet_v1": (_shufflenet_v1, _IMAGENET),
    "regnety_800mf": (_regnety_800mf, _IMAGENET),
    "yolov4_tiny": (_yolov4_tiny, _YOLO),
    "unet": (_unet, (3, 256, 256)),
    "espcn": (_espcn, (1, 180, 320)),
}
PEAK = "peak"
FAMILY_NETS = FITTED | HELD_OUT | {PEAK: (_wide_products, (64, 48, 48))}
