"""The 3-D residual encoder-decoder, and the meaning of its outputs."""

from __future__ import annotations

from typing import Any

import numpy as np
from scans import Array

import caffe
from caffe import layers as L
from caffe import params as P

# Diameters, in millimetres.
ANCHORS = np.array([5.0, 10.0, 20.0])
STRIDE = 4
# Four poolings halve the input four times.
SIDE_MULTIPLE = 16
IGNORED = -1


def definition(batch: int, side: int, width: int, training: bool) -> str:
    """For each cell at quarter resolution, `logits` has a value an anchor and `offsets` four."""
    net = caffe.NetSpec()
    cells = [side // STRIDE] * 3

    def normalized(name: str, x: Any, relu: bool = True) -> Any:
        net[name] = x
        net[f"{name}_bn"] = x = L.BatchNorm(x, in_place=True, moving_average_fraction=0.9)
        net[f"{name}_scale"] = x = L.Scale(x, in_place=True, bias_term=True)
        return L.ReLU(x, in_place=True) if relu else x

    def convolution(name: str, x: Any, channels: int, size: int, relu: bool = True) -> Any:
        settings = {"kernel_size": size, "pad": size // 2, "weight_filler": {"type": "msra"}}
        x = L.Convolution(x, num_output=channels, bias_term=False, **settings)
        return normalized(name, x, relu)

    def residual(name: str, x: Any, channels: int) -> Any:
        inner = convolution(f"{name}_a", x, channels, 3)
        outer = convolution(f"{name}_b", inner, channels, 3, relu=False)
        net[name] = L.Eltwise(outer, convolution(f"{name}_skip", x, channels, 1, relu=False))
        return L.ReLU(net[name], in_place=True)

    def enlarged(name: str, x: Any, skip: Any, channels: int) -> Any:
        settings = {"num_output": channels, "kernel_size": 2, "stride": 2, "bias_term": False}
        x = L.Deconvolution(x, convolution_param=settings | {"weight_filler": {"type": "msra"}})
        return L.Concat(normalized(name, x), skip)

    def head(x: Any, values: int, bias: float) -> Any:
        fillers = {
            "weight_filler": {"type": "gaussian", "std": 0.01},
            "bias_filler": {"value": bias},
        }
        return L.Convolution(x, num_output=values * len(ANCHORS), kernel_size=1, **fillers)

    net.data = L.Input(shape={"dim": [batch, 1, side, side, side]})
    x, levels = convolution("stem", net.data, width, 3), []
    for level, factor in enumerate((1, 2, 2, 2), 1):
        x = L.Pooling(x, pool=P.Pooling.MAX, kernel_size=2, stride=2)
        levels.append(x := residual(f"res{level}", x, width * factor))
    x = residual("res5", enlarged("up1", x, levels[2], 2 * width), 2 * width)
    x = convolution("features", enlarged("up2", x, levels[1], 2 * width), 4 * width, 1)
    # Nearly every anchor is background, so that is where the scores start.
    net.logits, net.offsets = head(x, 1, -5), head(x, 4, 0)
    if training:
        shapes = [{"dim": [batch, values * len(ANCHORS), *cells]} for values in (1, 4, 4)]
        net.labels, net.targets, net.matched = L.Input(shape=shapes, ntop=3)
        net.score_loss = L.SigmoidCrossEntropyLoss(
            net.logits, net.labels, loss_param={"ignore_label": IGNORED}
        )
        net.place_loss = L.SmoothL1Loss(net.offsets, net.targets, net.matched)
    return str(net.to_proto())


def _centres(cells: int) -> Array:
    return np.indices((cells,) * 3) * STRIDE + (STRIDE - 1) / 2


def encode(nodules: Array, side: int) -> tuple[Array, Array, Array]:
    """A crop's labels, targets and matches, for nodules of (z, y, x, diameter) in its voxels.

    The nearest anchor in size is positive in the cells at a nodule's heart. Whatever else
    touches the nodule is neither right nor wrong.
    """
    centres = _centres(side // STRIDE)
    labels = np.zeros((len(ANCHORS), *centres.shape[1:]), np.float32)
    targets = np.zeros((len(ANCHORS), 4, *centres.shape[1:]), np.float32)
    for nodule in nodules:
        ways, diameter = nodule[:3, None, None, None] - centres, nodule[3]
        distances = np.linalg.norm(ways, axis=0)
        labels[(labels == 0) & (distances < diameter / 2 + STRIDE / 2)] = IGNORED
        heart = (distances < diameter / 4) | (abs(ways).max(0) <= STRIDE * 0.6)
        anchor = abs(np.log(diameter / ANCHORS)).argmin()
        labels[anchor, heart] = 1
        targets[anchor][:3, heart] = ways[:, heart] / ANCHORS[anchor]
        targets[anchor][3, heart] = np.log(diameter / ANCHORS[anchor])
    return labels, np.concatenate(targets), np.repeat(labels == 1, 4, axis=0)


def decode(logits: Array, offsets: Array, least_logit: float) -> Array:
    """Rows of (z, y, x, diameter, probability), from the outputs for one cube."""
    anchor, z, y, x = chosen = np.nonzero(logits > least_logit)
    values = offsets.reshape(len(ANCHORS), 4, *logits.shape[1:])[anchor, :, z, y, x]
    centres = _centres(logits.shape[1])[:, z, y, x].T + values[:, :3] * ANCHORS[anchor, None]
    chances = 1 / (1 + np.exp(-logits[chosen].astype(float)))
    return np.column_stack([centres, np.exp(values[:, 3]) * ANCHORS[anchor], chances])
