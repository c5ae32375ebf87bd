"""Every layer of BVLC Caffe that computes, at ordinary and at extreme shapes and settings.

A case is written for a size `n` of 1 or 10, and its work is proportional to `n`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

Shape = tuple[int, ...]


class Indices(NamedTuple):
    """A bottom of whole numbers below `count`, such as labels."""

    shape: Shape
    count: int


class Case(NamedTuple):
    # The layer's type, then what is special about the case.
    name: str
    settings: str
    bottoms: Sequence[Shape | Indices]
    tops: int = 1

    @property
    def type(self) -> str:
        return self.name.split()[0]

    @property
    def has_backward(self) -> bool:
        return self.type not in ("Accuracy", "ArgMax", "DummyData", "Parameter", "Threshold")

    @property
    def trains_in_caffe(self) -> bool:
        """Caffe aborts where force_backward reaches a bottom that can have no gradient."""
        return self.type not in ("BatchReindex", "Filter", "InfogainLoss")

    @property
    def is_random(self) -> bool:
        return self.type in ("Dropout", "DummyData")

    @property
    def classes(self) -> list[int]:
        return [bottom.count if isinstance(bottom, Indices) else 0 for bottom in self.bottoms]

    @property
    def definition(self) -> str:
        is_forced = self.has_backward and "loss_weight" not in self.settings
        lines, names = ["force_backward: true"] * is_forced, []
        for index, bottom in enumerate(self.bottoms):
            shape = bottom.shape if isinstance(bottom, Indices) else bottom
            lines.append(f'input: "x{index}" input_shape {{ dim: {list(shape)} }}')
            names.append(f'bottom: "x{index}"')
        names += [f'top: "y{index}"' for index in range(self.tops)]
        lines.append(f'layer {{ name: "y" type: "{self.type}" {" ".join(names)} {self.settings} }}')
        return "\n".join(lines)


def cases(n: int) -> list[Case]:
    families = _neurons, _pools, _convolutions, _normalizations, _choices, _losses, _moves, _others
    return [case for family in families for case in family(n)]


def _maps(n: int) -> Shape:
    return 2 * n, 32, 28, 28


def _neurons(n: int) -> Iterator[Case]:
    for kind in "AbsVal BNLL Dropout ELU Exp Log PReLU ReLU Sigmoid TanH Threshold".split():  # noqa: SIM905
        yield Case(kind, "", [_maps(n)])
    yield Case("Power", "power_param { power: 1.5 scale: 2 shift: 1 }", [_maps(n)])
    yield Case("PReLU of many channels", "", [(2, 20_000 * n)])
    yield Case("PReLU of 3 channels", "", [(n, 3, 128, 128)])
    yield Case("PReLU shared", "prelu_param { channel_shared: true }", [_maps(n)])


def _pools(n: int) -> Iterator[Case]:
    for method in ("MAX", "AVE"):
        windows = {
            "3x3 stride 2": ("kernel_size: 3 stride: 2", _maps(n)),
            "2x2 of one channel": ("kernel_size: 2 stride: 2", (1, 1, 256 * n, 256)),
            "3x3 of 3 channels": ("kernel_size: 3 pad: 1", (1, 3, 64 * n, 128)),
            "global": ("global_pooling: true", (1, 64, 36 * n, 36)),
            "global of one channel": ("global_pooling: true", (1, 1, 256 * n, 256)),
            "as large as the map": (f"kernel_h: {36 * n} kernel_w: 36", (1, 64, 36 * n, 36)),
            "nearly as large": (f"kernel_h: {36 * n - 1} kernel_w: 35", (1, 16, 36 * n, 36)),
            "13x13 stride 1": ("kernel_size: 13 pad: 6", (n, 16, 20, 20)),
            "31x31 of one channel": ("kernel_size: 31 pad: 15", (1, 1, 32 * n, 32)),
            "16x16 stride 16": ("kernel_size: 16 stride: 16", (1, 3, 128 * n, 128)),
            "long thin map": ("kernel_h: 1 kernel_w: 3 stride: 2", (1, 8, 1, 8000 * n)),
            "tall thin map": ("kernel_h: 3 kernel_w: 1 stride: 2", (1, 8, 8000 * n, 1)),
            "whole columns": (f"kernel_h: {200 * n} kernel_w: 1", (2, 16, 200 * n, 8)),
            "beyond the map": ("kernel_size: 2001 pad: 1000", (n, 8, 12, 12)),
        }
        for name, (window, shape) in windows.items():
            settings = f"pooling_param {{ pool: {method} {window} }}"
            yield Case(f"Pooling {method} {name}", settings, [shape])
        settings = f"spp_param {{ pool: {method} pyramid_height: 4 }}"
        yield Case(f"SPP {method}", settings, [(1, 16, 40 * n, 40)])
    yield Case("Pooling with a mask", "pooling_param { kernel_size: 2 stride: 2 }", [_maps(n)], 2)


def _convolutions(n: int) -> Iterator[Case]:
    shapes = {
        "3x3": (32, "kernel_size: 3 pad: 1", (n, 32, 28, 28)),
        "1x1": (64, "kernel_size: 1", (n, 64, 28, 28)),
        "7x7 stride 2": (32, "kernel_size: 7 stride: 2 pad: 3", (n, 3, 48, 48)),
        "depthwise": (32, "kernel_size: 3 pad: 1 group: 32", (n, 32, 28, 28)),
        "depthwise 16x16 stride 8": (8, "kernel_size: 16 stride: 8 group: 8", (n, 8, 16, 16)),
        "groups of 2": (64, "kernel_size: 3 pad: 1 group: 32", (n, 64, 14, 14)),
        "of one channel": (1, "kernel_size: 5 pad: 2", (1, 1, 64 * n, 128)),
        "to one channel": (1, "kernel_size: 3 pad: 1", (n, 32, 28, 28)),
        "dilated": (16, "kernel_size: 3 pad: 24 dilation: 24", (n, 16, 28, 28)),
        "long thin map": (16, "kernel_h: 1 kernel_w: 9", (1, 8, 1, 2000 * n)),
        "tall thin map": (16, "kernel_h: 9 kernel_w: 1", (1, 8, 2000 * n, 1)),
        "3-D": (8, "kernel_size: 3 pad: 1", (1, 8, 4 * n, 12, 12)),
    }
    for name, (outputs, window, shape) in shapes.items():
        for kind in ("Convolution", "Deconvolution"):
            settings = f"convolution_param {{ num_output: {outputs} {window} }}"
            yield Case(f"{kind} {name}", settings, [shape])
    whole = f"convolution_param {{ num_output: 16 kernel_h: {8 * n} kernel_w: 16 }}"
    yield Case("Convolution as large as the map", whole, [(4, 16, 8 * n, 16)])
    yield Case("Deconvolution of one pixel", whole, [(4, 16, 1, 1)])
    settings = "convolution_param { num_output: 16 kernel_size: 16 stride: 16 }"
    yield Case("Convolution of patches", settings, [(n, 3, 128, 128)])
    settings = "convolution_param { num_output: 8 kernel_size: 3 stride: 64 }"
    yield Case("Convolution stride 64", settings, [(1, 8, 66 * n, 66)])
    yield Case("Deconvolution stride 64", settings, [(n, 8, 2, 2)])
    settings = "convolution_param { num_output: 21 kernel_size: 64 stride: 32 }"
    yield Case("Deconvolution of FCN-32s", settings, [(n, 21, 2, 2)])
    yield Case("Im2col 3x3", "convolution_param { kernel_size: 3 pad: 1 }", [(n, 16, 28, 28)])
    settings = "convolution_param { kernel_size: 16 stride: 16 }"
    yield Case("Im2col of patches", settings, [(n, 3, 128, 128)])


def _normalizations(n: int) -> Iterator[Case]:
    shapes = {"": _maps(n), " of rows": (64 * n, 1024), " of 3 channels": (n, 3, 128, 128)}
    for name, shape in shapes.items():
        yield Case(f"BatchNorm{name}", "", [shape])
        yield Case(f"Scale{name}", "scale_param { bias_term: true }", [shape])
        yield Case(f"Bias{name}", "", [shape])
        yield Case(f"Softmax{name}", "", [shape])
    yield Case("Softmax of many classes", "", [(1, 50_000 * n)])
    yield Case("Softmax of 2 classes", "", [(5000 * n, 2)])
    yield Case("MVN", "", [_maps(n)])
    yield Case("MVN across channels", "mvn_param { across_channels: true }", [_maps(n)])
    yield Case("LRN", "", [_maps(n)])
    yield Case(
        "LRN of all channels", f"lrn_param {{ local_size: {64 * n + 1} }}", [(1, 64 * n, 16, 16)]
    )
    yield Case("LRN beyond the channels", "lrn_param { local_size: 1001 }", [(n, 8, 16, 16)])
    for size in (3, 15):
        settings = f"lrn_param {{ norm_region: WITHIN_CHANNEL local_size: {size} }}"
        yield Case(f"LRN within a channel, {size}x{size}", settings, [(n, 8, 28, 28)])


def _choices(n: int) -> Iterator[Case]:
    yield Case("ArgMax", "", [(32 * n, 1000)])
    yield Case("ArgMax of pixels", "argmax_param { axis: 1 }", [(n, 21, 48, 48)])
    yield Case("ArgMax top 5", "argmax_param { top_k: 5 out_max_val: true }", [(32 * n, 1000)])
    settings = f"argmax_param {{ top_k: {500 * n} out_max_val: true }}"
    yield Case("ArgMax of large k", settings, [(4, 2000 * n)])
    yield Case("ArgMax of all classes", "argmax_param { axis: 1 top_k: 21 }", [(n, 21, 32, 32)])
    scores = [(32, 2000 * n), Indices((32,), 2000 * n)]
    yield Case("Accuracy", "", scores)
    yield Case("Accuracy of large k", f"accuracy_param {{ top_k: {500 * n} }}", scores)
    yield Case("Accuracy by class", "", [(n, 21, 48, 48), Indices((n, 48, 48), 21)], 2)
    for operation in ("SUM", "ASUM", "SUMSQ", "MEAN"):
        settings = f"reduction_param {{ operation: {operation} axis: 1 }}"
        yield Case(f"Reduction {operation}", settings, [_maps(n)])
    yield Case("Reduction of pairs", "reduction_param { axis: 1 }", [(20_000 * n, 2)])
    for operation in ("SUM", "PROD", "MAX"):
        settings = f"eltwise_param {{ operation: {operation} }}"
        yield Case(f"Eltwise {operation}", settings, [_maps(n)] * 2)
        yield Case(f"Eltwise {operation} of many", settings, [(4, 1024)] * (4 * n))


def _losses(n: int) -> Iterator[Case]:
    shapes = {"": (64 * n, 1000), " of many classes": (8, 20_000 * n), " of 2": (5000 * n, 2)}
    for name, (rows, classes) in shapes.items():
        scores = [(rows, classes), Indices((rows,), classes)]
        for kind in ("SoftmaxWithLoss", "HingeLoss", "MultinomialLogisticLoss"):
            yield Case(f"{kind}{name}", "", scores)
    yield Case("SoftmaxWithLoss of pixels", "", [(n, 21, 48, 48), Indices((n, 48, 48), 21)])
    yield Case("InfogainLoss", "", [(64 * n, 200), Indices((64 * n,), 200), Indices((200, 200), 2)])
    yield Case("EuclideanLoss", "", [_maps(n)] * 2)
    yield Case("SigmoidCrossEntropyLoss", "", [_maps(n), Indices(_maps(n), 2)])
    yield Case("ContrastiveLoss", "", [(256 * n, 128), (256 * n, 128), Indices((256 * n,), 2)])


def _moves(n: int) -> Iterator[Case]:
    yield Case("Concat", "", [_maps(n)] * 2)
    yield Case("Concat of columns", "", [(10_000 * n, 1)] * 3)
    yield Case("Concat of many", "", [(16, 256)] * (10 * n))
    yield Case("Slice", "", [_maps(n)], 2)
    yield Case("Slice into columns", "", [(10_000 * n, 3)], 3)
    yield Case("Slice into many", "", [(16, 2560 * n)], 10 * n)
    yield Case("Split", "", [_maps(n)], 3)
    yield Case("Flatten", "", [_maps(n)])
    yield Case("Reshape", "reshape_param { shape { dim: [0, -1, 7] } }", [_maps(n)])
    yield Case("Silence", "", [_maps(n)], 0)
    yield Case("Crop", "crop_param { offset: 2 }", [_maps(n), (2 * n, 32, 24, 24)])
    yield Case("Tile", "tile_param { tiles: 3 }", [_maps(n)])
    yield Case("Tile of a column", f"tile_param {{ tiles: {500 * n} }}", [(64, 1)])
    yield Case("BatchReindex", "", [(64 * n, 1024), Indices((64 * n,), 64 * n)])
    yield Case("BatchReindex of scalars", "", [(20_000 * n, 1), Indices((20_000 * n,), 20_000 * n)])
    yield Case("Filter", "", [(64 * n, 1024), Indices((64 * n, 1), 2)])


def _others(n: int) -> Iterator[Case]:
    products = {
        "": ((16 * n, 512), 256),
        " of one row": ((1, 512), 256 * n),
        " to one output": ((256 * n, 512), 1),
        " of one input": ((256 * n, 1), 256),
        " of a long row": ((2, 20_000 * n), 4),
    }
    for name, (shape, outputs) in products.items():
        settings = f"inner_product_param {{ num_output: {outputs} }}"
        yield Case(f"InnerProduct{name}", settings, [shape])
    for name, (words, rows) in {"": (1000, 512 * n), " of many words": (5000 * n, 64)}.items():
        settings = f"loss_weight: 1 embed_param {{ input_dim: {words} num_output: 64 }}"
        yield Case(f"Embed{name}", settings, [Indices((rows,), words)])
    sequences = {"": (8, 4 * n, 64), " of many steps": (20 * n, 1, 16)}
    for name, (steps, streams, width) in sequences.items():
        for kind in ("LSTM", "RNN"):
            bottoms = [(steps, streams, width), Indices((steps, streams), 2)]
            yield Case(f"{kind}{name}", f"recurrent_param {{ num_output: {width} }}", bottoms)
    yield Case("LSTMUnit", "", [(1, 32 * n, 256), (1, 32 * n, 1024), Indices((1, 32 * n), 2)], 2)
    shape = f"shape {{ dim: {list(_maps(n))} }}"
    yield Case("Parameter", f"parameter_param {{ {shape} }}", [])
    yield Case(
        "DummyData", f'dummy_data_param {{ {shape} data_filler {{ type: "gaussian" }} }}', []
    )
