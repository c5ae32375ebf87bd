"""The trained ResNet-18 of timm (Wightman, Touvron and Jégou, 2021), as Caffe's two files."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from benchmarks.weights import Array
from recaffe.formats import timm
from recaffe.formats.caffe.prototxt import to_text
from recaffe.runtime.nets import open_trained, with_shapes

REPOSITORY = "timm/resnet18.a1_in1k"
SIZE = 224
# From the model's config.json, in RGB order.
MEAN, DEVIATION = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
_CROP_FRACTION = 0.95


def prepare(path: Path) -> Array:
    """An image as timm scores it: the centre, resized bicubically and normalised."""
    with Image.open(path) as image:
        side = round(SIZE / _CROP_FRACTION)
        square = ImageOps.fit(image.convert("RGB"), (side, side), Image.Resampling.BICUBIC)
    centre = slice((side - SIZE) // 2, (side + SIZE) // 2)
    pixels = np.asarray(square, np.float32)[centre, centre].transpose(2, 0, 1)
    return np.asarray((pixels / 255 - MEAN) / DEVIATION)


def write(model: Path, weights: Path, batch: int) -> None:
    """Download it, and write its deploy definition and caffemodel."""
    file = with_shapes(timm.fetch(REPOSITORY), {"": (batch, 3, SIZE, SIZE)})
    model.write_text(to_text(file.definition), "utf-8")
    open_trained(file, None, device="reference").save_weights(weights)


def in_pytorch(state: dict[str, Any], x: Any) -> Any:
    """The scores from timm's own tensors. BatchNorm keeps its statistics."""
    from torch.nn import functional

    def unit(x: Any, name: str, norm: str, stride: int = 1) -> Any:
        kernels = state[f"{name}.weight"]
        numbers = (state[f"{norm}.{k}"] for k in ("running_mean", "running_var", "weight", "bias"))
        y = functional.conv2d(x, kernels, None, stride, kernels.shape[-1] // 2)
        return functional.batch_norm(y, *numbers)

    x = functional.max_pool2d(unit(x, "conv1", "bn1", 2).relu_(), 3, 2, 1)
    for name in (f"layer{stage}.{block}" for stage in range(1, 5) for block in range(2)):
        shrinks = f"{name}.downsample.0.weight" in state
        y = unit(x, f"{name}.conv1", f"{name}.bn1", 1 + shrinks).relu_()
        y = unit(y, f"{name}.conv2", f"{name}.bn2")
        y += unit(x, f"{name}.downsample.0", f"{name}.downsample.1", 2) if shrinks else x
        x = y.relu_()
    return functional.linear(x.mean((2, 3)), state["fc.weight"], state["fc.bias"])
