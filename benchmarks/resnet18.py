"""The trained ResNet-18 of timm (Wightman, Touvron and Jégou, 2021), as Caffe's two files."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from benchmarks.weights import Array, Weights, write_caffemodel

REPOSITORY = "timm/resnet18.a1_in1k"
SIZE = 224
# From the model's config.json, in RGB order.
_MEAN, _DEVIATION = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
_CROP_FRACTION = 0.95


def download() -> dict[str, Array]:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    return load_file(hf_hub_download(REPOSITORY, "model.safetensors"))


def prepare(path: Path) -> Array:
    """An image as timm scores it: the centre, resized bicubically and normalised."""
    with Image.open(path) as image:
        side = round(SIZE / _CROP_FRACTION)
        square = ImageOps.fit(image.convert("RGB"), (side, side), Image.Resampling.BICUBIC)
    centre = slice((side - SIZE) // 2, (side + SIZE) // 2)
    pixels = np.asarray(square, np.float32)[centre, centre].transpose(2, 0, 1)
    return np.asarray((pixels / 255 - _MEAN) / _DEVIATION)


def write(state: dict[str, Array], model: Path, weights: Path, batch: int) -> None:
    """From PyTorch's names and arrays to a deploy definition and a caffemodel."""
    lines: list[str] = []
    blobs: Weights = {}

    def add(name: str, kind: str, bottoms: list[str], settings: str = "", top: str = "") -> str:
        wiring = "".join(f'bottom: "{bottom}" ' for bottom in bottoms) + f'top: "{top or name}"'
        lines.append(f'layer {{ name: "{name}" type: "{kind}" {wiring} {settings} }}\n')
        return top or name

    def unit(name: str, norm: str, bottom: str, stride: int) -> str:
        kernels = state[f"{name}.weight"]
        size = kernels.shape[-1]
        window = f"num_output: {len(kernels)} kernel_size: {size} stride: {stride} pad: {size // 2}"
        add(name, "Convolution", [bottom], f"convolution_param {{ {window} bias_term: false }}")
        add(norm, "BatchNorm", [name], top=name)
        add(f"{norm}.scale", "Scale", [name], "scale_param { bias_term: true }", name)
        blobs[name] = [kernels]
        blobs[norm] = [
            state[f"{norm}.running_mean"],
            state[f"{norm}.running_var"],
            np.ones(1, "f4"),
        ]
        blobs[f"{norm}.scale"] = [state[f"{norm}.weight"], state[f"{norm}.bias"]]
        return name

    def relu(blob: str) -> str:
        return add(f"{blob}.relu", "ReLU", [blob], top=blob)

    x = add("data", "Input", [], f"input_param {{ shape {{ dim: {[batch, 3, SIZE, SIZE]} }} }}")
    pooling = "pooling_param { pool: MAX kernel_size: 3 stride: 2 pad: 1 round_mode: FLOOR }"
    x = add("maxpool", "Pooling", [relu(unit("conv1", "bn1", x, 2))], pooling)
    for name in (f"layer{stage}.{block}" for stage in range(1, 5) for block in range(2)):
        shrinks = f"{name}.downsample.0.weight" in state
        y = relu(unit(f"{name}.conv1", f"{name}.bn1", x, 1 + shrinks))
        y = unit(f"{name}.conv2", f"{name}.bn2", y, 1)
        if shrinks:
            x = unit(f"{name}.downsample.0", f"{name}.downsample.1", x, 2)
        x = relu(add(name, "Eltwise", [x, y]))
    x = add("pool", "Pooling", [x], "pooling_param { pool: AVE global_pooling: true }")
    add("fc", "InnerProduct", [x], f"inner_product_param {{ num_output: {len(state['fc.bias'])} }}")
    blobs["fc"] = [state["fc.weight"], state["fc.bias"]]
    model.write_text("".join(lines))
    write_caffemodel(weights, blobs)
