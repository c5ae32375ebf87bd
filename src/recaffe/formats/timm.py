"""The pretrained ResNets of timm (Wightman, 2019), fetched by name as Caffe models.

Only their arrays are needed, and not PyTorch: the names and shapes give the architecture.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe.errors import FileError, UsageError
from recaffe.formats.caffe.schema import pb
from recaffe.formats.caffe.weights import StoredBlob, StoredLayer
from recaffe.formats.model_file import ImageSettings, ModelFile

State = Mapping[str, NDArray[Any]]

_PLAIN_RESNET = re.compile(r"(wide_)?resnet(18|34|50|101|152)(_2)?|resnext(50|101)_\d+x\d+d")


def is_hub_name(name: str) -> bool:
    """Whether it names a timm model: resnet18, resnet50.tv2_in1k or timm/resnet34.a1_in1k, say."""
    is_short = _PLAIN_RESNET.fullmatch(name) or re.fullmatch(r"\w*resne\w+\.\w+_in\w+", name)
    return bool(is_short) or name.startswith("timm/")


def fetch(name: str) -> ModelFile:
    """Download it from Hugging Face, or take it from their cache. By default the tag is a1_in1k."""
    try:
        from huggingface_hub import hf_hub_download
        from safetensors.numpy import load_file
    except ImportError:
        raise UsageError(f'Fetching {name} needs: pip install "recaffe[hub]"') from None
    architecture, _, tag = name.removeprefix("timm/").partition(".")
    if not _PLAIN_RESNET.fullmatch(architecture):
        raise UsageError(
            f"{name}: only plain ResNets and ResNeXts are fetched by name. Export another to "
            "ONNX, and give that file."
        )
    repository = f"timm/{architecture}.{tag or 'a1_in1k'}"
    try:
        paths = [hf_hub_download(repository, each) for each in ("config.json", "model.safetensors")]
    except Exception as error:  # Its errors have no base in common, and differ by version.
        cause = str(error).partition("\n")[0]
        raise FileError(
            f"{repository} could not be fetched ({cause}). Check the name and the connection, or "
            "start from a local model."
        ) from None
    config = json.loads(Path(paths[0]).read_bytes())["pretrained_cfg"]
    return resnet(load_file(paths[1]), config, repository)


def resnet(state: State, config: Mapping[str, Any], name: str) -> ModelFile:
    """From PyTorch's arrays and timm's `pretrained_cfg`, in the layers of BVLC Caffe 1.0."""
    net = _Writer(state, name)
    shape = config["input_size"]
    x = net.add("data", "Input", [], input_param={"shape": [{"dim": [1, *shape]}]})
    x = net.max_pool(net.relu(net.convolution("conv1", "bn1", x, 2)))
    for stage in range(1, 5):
        for block in itertools.count():
            if f"layer{stage}.{block}.conv1.weight" not in state:
                break
            x = net.residual(f"layer{stage}.{block}", x, 2 if stage > 1 and not block else 1)
    x = net.add("pool", "Pooling", [x], pooling_param={"pool": "AVE", "global_pooling": True})
    head = {"num_output": len(state["fc.bias"])}
    x = net.add("fc", "InnerProduct", [x], ["fc.weight", "fc.bias"], inner_product_param=head)
    net.add("prob", "Softmax", [x])
    mean, std = ([round(255 * value, 4) for value in config[key]] for key in ("mean", "std"))
    size = int(shape[1] / config["crop_pct"])
    images = ImageSettings(size, shape[1], rgb=True, mean=mean, std=std)
    return ModelFile(name, net.definition, images, net.weights)


class _Writer:
    def __init__(self, state: State, name: str) -> None:
        self._state = {**state, "one": np.ones(1, np.float32)}
        self.definition = pb.NetParameter(name=name.rpartition("/")[2])
        self.weights: list[StoredLayer] = []
        self._channels = {"data": state["conv1.weight"].shape[1]}

    def add(
        self,
        name: str,
        kind: str,
        bottoms: list[str],
        arrays: list[str] | None = None,
        top: str = "",
        **settings: Any,
    ) -> str:
        top = top or name
        self.definition.layer.add(name=name, type=kind, bottom=bottoms, top=[top], **settings)
        if arrays:
            blobs = [StoredBlob(np.array(self._state[key], np.float32)) for key in arrays]
            self.weights.append(StoredLayer(name, kind, blobs))
        if bottoms:
            self._channels.setdefault(top, self._channels[bottoms[0]])
        return top

    def convolution(self, name: str, norm: str, x: str, stride: int) -> str:
        """Add a convolution and its batch normalisation."""
        outputs, inputs, side, _ = self._state[f"{name}.weight"].shape
        settings = {"num_output": outputs, "kernel_size": [side], "bias_term": False}
        settings |= {"stride": [stride], "pad": [side // 2], "group": self._channels[x] // inputs}
        self._channels[name] = outputs
        self.add(name, "Convolution", [x], [f"{name}.weight"], convolution_param=settings)
        self.add(
            norm, "BatchNorm", [name], [f"{norm}.running_mean", f"{norm}.running_var", "one"], name
        )
        affine = [f"{norm}.weight", f"{norm}.bias"]
        return self.add(
            f"{norm}.scale", "Scale", [name], affine, name, scale_param={"bias_term": True}
        )

    def relu(self, x: str) -> str:
        return self.add(f"{x}.relu", "ReLU", [x], top=x)

    def max_pool(self, x: str) -> str:
        """Add the stem's pooling.

        Caffe rounds sizes up and PyTorch down, so the last row and column may have to go.
        """
        window = {"pool": "MAX", "kernel_size": [3], "stride": [2], "pad": [1]}
        pooled = self.add("maxpool.ceil", "Pooling", [x], pooling_param=window)
        halving = {"pool": "MAX", "kernel_size": [2], "stride": [2]}
        size = self.add("maxpool.size", "Pooling", [x], pooling_param=halving)
        return self.add("maxpool", "Crop", [pooled, size])

    def residual(self, name: str, x: str, stride: int) -> str:
        # A bottleneck has three convolutions, of which the second strides.
        count = 3 if f"{name}.conv3.weight" in self._state else 2
        y = x
        for number in range(1, count + 1):
            step = stride if number == count - 1 else 1
            y = self.convolution(f"{name}.conv{number}", f"{name}.bn{number}", y, step)
            y = self.relu(y) if number < count else y
        if f"{name}.downsample.0.weight" in self._state:
            x = self.convolution(f"{name}.downsample.0", f"{name}.downsample.1", x, stride)
        return self.relu(self.add(name, "Eltwise", [x, y]))
