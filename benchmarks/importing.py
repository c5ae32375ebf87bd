"""timm's trained ResNets, imported: their answers beside PyTorch's, and their speed beside that of
the same nets written directly in Caffe's layers.

It needs timm. The exit status is 1 if the five likeliest classes of any picture differ.
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import timm
import torch
from matplotlib import cbook

import recaffe
from benchmarks import resnet18
from benchmarks.report import Table
from benchmarks.weights import Array
from recaffe.formats.caffe.prototxt import to_text
from recaffe.formats.caffe.schema import Message
from recaffe.formats.timm import fetch
from recaffe.runtime.nets import open_trained
from recaffe.vision.folders import image_files

NAMES = ("resnet18.a1_in1k", "resnet50.a1_in1k")
BY_HAND = "By hand"


def write(name: str, x: Array, folder: Path) -> None:
    """The net in each of the three ways, and PyTorch's scores."""
    module, example = timm.create_model(name, pretrained=True).eval(), torch.from_numpy(x[:1])
    with torch.no_grad():
        np.save(folder / "scores.npy", module(torch.from_numpy(x)).numpy())
    recaffe.import_torch(module, example, folder / "module")
    torch.onnx.export(module, (example,), folder / "net.onnx", verbose=False)
    recaffe.import_onnx(folder / "net.onnx", folder / "file")
    file = fetch(f"timm/{name}")
    _round_down(file.definition)
    (folder / "hand.prototxt").write_text(to_text(file.definition), "utf-8")
    open_trained(file, None, device="reference").save_weights(folder / "hand.caffemodel")


def _round_down(definition: Message) -> None:
    """One pooling that rounds down, for the three slower layers that Caffe 1.0 needs."""
    layers = {layer.name: layer for layer in definition.layer}
    pooling = layers["maxpool.ceil"]
    pooling.top[0], pooling.pooling_param.round_mode = "maxpool", pooling.pooling_param.FLOOR
    for name in ("maxpool.size", "maxpool"):
        definition.layer.remove(layers[name])


def load(folder: Path) -> dict[str, recaffe.Model]:
    def opened(stem: str, **settings: str) -> recaffe.Model:
        return recaffe.load(folder / f"{stem}.prototxt", folder / f"{stem}.caffemodel", **settings)

    ways = {"import_torch": opened("module"), "import_onnx": opened("file")}
    return ways | {BY_HAND: opened("hand", outputs="fc")}


def milliseconds(models: Mapping[str, recaffe.Model], x: Array, rounds: int) -> dict[str, float]:
    """The median call of each, as they take turns in every order."""
    times: dict[str, list[float]] = {way: [] for way in models}
    for order in itertools.islice(itertools.cycle(itertools.permutations(models)), rounds):
        for way in order:
            started = time.perf_counter()
            models[way](x)
            times[way].append(1e3 * (time.perf_counter() - started))
    return {way: statistics.median(each) for way, each in times.items()}


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.importing", description=__doc__)
    parser.add_argument("images", nargs="*", help="default: a photograph from matplotlib")
    parser.add_argument("--rounds", type=int, default=48)
    parser.add_argument("--keep", type=Path, help="a folder for the models; they are used again")
    flags = parser.parse_args()
    sample = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    x = np.stack([resnet18.prepare(Path(path)) for path in image_files(flags.images or [sample])])
    x = np.concatenate([x, x[..., ::-1], x[..., ::-1, :], x.swapaxes(2, 3)])
    table, differs = Table("Milliseconds for one image", []), False
    with tempfile.TemporaryDirectory() as temporary:
        for name in NAMES:
            folder = Path(flags.keep or temporary, name)
            if not (folder / "hand.caffemodel").exists():
                folder.mkdir(parents=True, exist_ok=True)
                write(name, x, folder)
            models, expected = load(folder), np.load(folder / "scores.npy")
            for way, model in models.items():
                scores = np.concatenate([model(image[None]) for image in x])
                error = np.abs(scores - expected).max() / np.abs(expected).max()
                same = (np.argsort(-scores)[:, :5] == np.argsort(-expected)[:, :5]).all(1)
                print(f"{name}, {way}: error {error:.1e}, same top five {same.sum()}/{len(x)}")
                differs |= not same.all()
            table.columns, table.rows[name] = (
                [*models],
                {**milliseconds(models, x[:1], flags.rounds)},
            )
    print(f"\n{table.markdown()}")
    return int(differs)


if __name__ == "__main__":
    sys.exit(main())
