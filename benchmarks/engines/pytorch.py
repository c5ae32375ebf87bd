"""The benchmark nets in eager PyTorch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from benchmarks import nets

if TYPE_CHECKING:
    from benchmarks.weights import Weights
    from benchmarks.worker import Step


class Model(nn.Module):
    """`nets.layers(...)` as a module from images to scores; softmax or loss is the caller's.

    Without `weights` it starts as Caffe's MSRA filler would.
    """

    def __init__(self, layers: list[nets.Layer], weights: Weights | None = None) -> None:
        super().__init__()
        # PyTorch's BatchNorm includes the Scale.
        self.layers = [layer for layer in layers[1:-1] if layer.type != "Scale"]
        self.last_reader = {blob: layer for layer in self.layers for blob in layer.bottoms}
        self.parts = nn.ModuleList(_module(layer) for layer in self.layers)
        for layer, part in zip(self.layers, self.parts, strict=True):
            if weights is not None and layer.parameters:
                part.load_state_dict(_state(layer, weights))
            elif layer.multiply_adds:
                nn.init.kaiming_normal_(part.get_parameter("weight"))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        blobs = {"data": images}
        for layer, part in zip(self.layers, self.parts, strict=True):
            # Blobs are let go at their last use, as a hand-written module's locals would be.
            bottoms = [
                blobs.pop(blob) if self.last_reader[blob] is layer else blobs[blob]
                for blob in layer.bottoms
            ]
            match layer.type:
                case "Eltwise":
                    top = bottoms[1].add_(bottoms[0])
                case "Concat":
                    top = torch.cat(bottoms, 1)
                case "InnerProduct":
                    top = part(bottoms[0].flatten(1))
                case _:
                    top = part(bottoms[0])
            blobs[layer.top] = top
        return top


def _module(layer: nets.Layer) -> Any:
    settings, channels, rank = layer.settings, layer.shape[1], len(layer.shape) - 2
    match layer.type:
        case "Convolution":
            groups = settings.get("group", 1)
            inputs, bias = layer.parameters[0][1] * groups, len(layer.parameters) > 1
            convolution = getattr(nn, f"Conv{rank}d")
            return convolution(inputs, channels, *layer.window, groups=groups, bias=bias)
        case "Deconvolution":
            inputs, bias = layer.parameters[0][0], len(layer.parameters) > 1
            return getattr(nn, f"ConvTranspose{rank}d")(inputs, channels, *layer.window, bias=bias)
        case "InnerProduct":
            return nn.Linear(layer.parameters[0][1], channels)
        case "BatchNorm":
            return getattr(nn, f"BatchNorm{rank}d")(channels)
        case "Pooling" if settings["pool"] == "MAX":
            return nn.MaxPool2d(*layer.window, ceil_mode=True)
        case "Pooling":
            return nn.AdaptiveAvgPool2d(1)
        case "LRN":
            return nn.LocalResponseNorm(settings["local_size"], settings["alpha"], settings["beta"])
        case "ReLU":
            return nn.ReLU(inplace=True)
        case "Dropout":
            return nn.Dropout()
        case "Eltwise" | "Concat":
            return nn.Identity()
    raise NotImplementedError(layer.type)


def _state(layer: nets.Layer, weights: Weights) -> dict[str, torch.Tensor]:
    blobs = weights[layer.name]
    if layer.type == "BatchNorm":
        blobs = [*weights[f"{layer.top}_scale"], blobs[0] / blobs[2], blobs[1] / blobs[2]]
    names = "weight", "bias", "running_mean", "running_var"
    return {name: torch.from_numpy(blob) for name, blob in zip(names, blobs, strict=False)}


def memory_format(rank: int, channels_last: bool) -> torch.memory_format:
    if not channels_last:
        return torch.contiguous_format
    return torch.channels_last if rank == 4 else torch.channels_last_3d


def train(
    job: dict[str, Any],
    sgd: dict[str, Any],
    data: str,
    label: str,
    channels_last: bool,
    precision: str = "f32",
) -> Step:
    """One step of fused SGD on `nets.layers(**job)`."""
    torch.manual_seed(0)
    images, labels = torch.from_numpy(np.load(data)), torch.from_numpy(np.load(label))
    layout = memory_format(images.ndim, channels_last)
    model = Model(nets.layers(**job)).to(memory_format=layout)  # type: ignore[call-overload]
    optimiser = torch.optim.SGD(model.parameters(), **sgd, fused=True)
    batch = torch.empty_like(images, memory_format=layout)

    def step() -> float:
        optimiser.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
            loss: Any = nn.functional.cross_entropy(model(batch.copy_(images)), labels.long())
        loss.backward()
        optimiser.step()
        return float(loss.item())

    return step
