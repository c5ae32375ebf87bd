"""The small nets that a device is compared on, and the larger ones that it is timed on."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from recaffe.formats.caffe.prototxt import parse_net
from recaffe.formats.model_file import ModelFile


class Trial(NamedTuple):
    """Layers on an input `x`. One that `trains` also runs backward."""

    name: str
    shape: tuple[int, ...]
    layers: str
    trains: bool = True

    def model(self) -> ModelFile:
        dims = " ".join(f"dim: {size}" for size in self.shape)
        head = f'layer {{ name: "x" type: "Input" top: "x" input_param {{ shape {{ {dims} }} }} }}'
        return ModelFile(self.name, parse_net(head + self.layers, self.name))


def _layer(kind: str, bottoms: str = "x", top: str = "y", settings: str = "") -> str:
    wiring = " ".join(f'bottom: "{bottom}"' for bottom in bottoms.split())
    return f'layer {{ name: "{kind} {top}" type: "{kind}" {wiring} top: "{top}" {settings} }}\n'


_FILLERS = 'weight_filler { type: "xavier" } bias_filler { type: "uniform" min: -0.1 max: 0.1 }'


def _convolution(
    outputs: int,
    size: int,
    stride: int = 1,
    more: str = "",
    bottom: str = "x",
    top: str = "y",
    kind: str = "Convolution",
    padded: bool = True,
) -> str:
    window = f"kernel_size: {size} stride: {stride} pad: {size // 2 if padded else 0} {more}"
    settings = f"convolution_param {{ num_output: {outputs} {window} {_FILLERS} }}"
    return _layer(kind, bottom, top, settings)


def _dense(outputs: int, bottom: str = "x", top: str = "y") -> str:
    settings = f"inner_product_param {{ num_output: {outputs} {_FILLERS} }}"
    return _layer("InnerProduct", bottom, top, settings)


def _pooling(settings: str, bottom: str = "x", top: str = "y") -> str:
    return _layer("Pooling", bottom, top, f"pooling_param {{ {settings} }}")


def _relu(blob: str) -> str:
    return _layer("ReLU", blob, blob)


def _residual_block(channels: int, stride: int, bottom: str, top: str) -> str:
    inner, branch, shortcut = f"{top}a", f"{top}b", bottom if stride == 1 else f"{top}s"
    return (
        (_convolution(channels, 1, stride, "", bottom, shortcut) if stride > 1 else "")
        + _convolution(channels, 3, stride, "", bottom, inner)
        + _relu(inner)
        + _convolution(channels, 3, 1, "", inner, branch)
        + _layer("Eltwise", f"{shortcut} {branch}", top)
        + _relu(top)
    )


def _separable_block(inputs: int, outputs: int, stride: int, bottom: str, top: str) -> str:
    return (
        _convolution(inputs, 3, stride, f"group: {inputs}", bottom, f"{top}d")
        + _relu(f"{top}d")
        + _convolution(outputs, 1, 1, "", f"{top}d", top)
        + _relu(top)
    )


def _classifier(bottom: str) -> str:
    return _pooling("pool: AVE global_pooling: true", bottom, "mean") + _dense(1000, "mean")


def _resnet18() -> Iterator[str]:
    yield _convolution(64, 7, 2, top="stem") + _relu("stem")
    yield _pooling("pool: MAX kernel_size: 3 stride: 2", "stem", "b0")
    for index in range(8):
        stride = 2 if index in (2, 4, 6) else 1
        yield _residual_block(64 << index // 2, stride, f"b{index}", f"b{index + 1}")
    yield _classifier("b8")


def _mobilenet() -> Iterator[str]:
    widths = 32, 64, 128, 128, 256, 256, *[512] * 6, 1024, 1024
    yield _convolution(32, 3, 2, top="b0") + _relu("b0")
    for index in range(13):
        stride = 2 if index in (1, 3, 5, 11) else 1
        inputs, outputs = widths[index : index + 2]
        yield _separable_block(inputs, outputs, stride, f"b{index}", f"b{index + 1}")
    yield _classifier("b13")


_IMAGES = 3, 19, 13, 11
_SCALE = 'scale_param { bias_term: true filler { type: "gaussian" } }'
_LSTM = f"recurrent_param {{ num_output: 12 {_FILLERS} }}"
_ONES = "dummy_data_param { shape { dim: 3 dim: 5 } data_filler { value: 1 } }"

# A ReLU after a product runs forward only: at zero, rounding alone would switch its gradient.
COMPARED = (
    Trial("Convolution 7x7, stride 2", (2, 3, 37, 35), _convolution(24, 7, 2)),
    Trial("Convolution 3x3", (2, 64, 28, 28), _convolution(64, 3)),
    Trial("Convolution 1x1", (2, 70, 14, 13), _convolution(90, 1)),
    Trial("Convolution 5x5, in groups", (2, 12, 11, 9), _convolution(20, 5, 1, "group: 2")),
    Trial("Convolution, depthwise", (2, 40, 15, 14), _convolution(40, 3, 2, "group: 40")),
    Trial("Convolution, 3-D", (1, 5, 6, 7, 9), _convolution(9, 3)),
    Trial("Deconvolution", (2, 9, 7, 6), _convolution(5, 4, 2, kind="Deconvolution")),
    Trial("InnerProduct", (37, 300), _dense(70)),
    Trial("Pooling, MAX", _IMAGES, _pooling("pool: MAX kernel_size: 3 stride: 2")),
    Trial("Pooling, AVE", _IMAGES, _pooling("pool: AVE kernel_size: 3 stride: 2 pad: 1")),
    Trial("BatchNorm, Scale", _IMAGES, _layer("BatchNorm") + _layer("Scale", "y", "y", _SCALE)),
    Trial("LRN", _IMAGES, _layer("LRN")),
    Trial("Softmax", (5, 1000), _layer("Softmax")),
    Trial(
        "PReLU, TanH, Sigmoid, Concat",
        _IMAGES,
        "".join(_layer(kind, top=kind) for kind in ("PReLU", "TanH", "Sigmoid"))
        + _layer("Concat", "PReLU TanH Sigmoid"),
    ),
    Trial(
        "LSTM", (3, 5, 8), _layer("DummyData", "", "c", _ONES) + _layer("LSTM", "x c", "y", _LSTM)
    ),
    Trial("A residual block, fused", (1, 32, 28, 28), _residual_block(32, 1, "x", "y"), False),
    Trial("A mobile block, fused", (1, 32, 28, 28), _separable_block(32, 48, 1, "x", "y"), False),
)

_LENET = (
    _convolution(20, 5, top="c1", padded=False)
    + _pooling("kernel_size: 2 stride: 2", "c1", "p1")
    + _convolution(50, 5, bottom="p1", top="c2", padded=False)
    + _pooling("kernel_size: 2 stride: 2", "c2", "p2")
    + _dense(500, "p2", "hidden")
    + _relu("hidden")
    + _dense(10, "hidden")
)

TIMED = (
    Trial("MobileNet, one image", (1, 3, 224, 224), "".join(_mobilenet()), False),
    Trial("ResNet-18, one image", (1, 3, 224, 224), "".join(_resnet18()), False),
    Trial("LeNet, training on 64", (64, 1, 28, 28), _LENET),
)
