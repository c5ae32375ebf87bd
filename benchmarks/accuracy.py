"""What bf16 and int8 cost in accuracy, against float32, on trained nets.

LeNet is trained here on Fashion-MNIST, and scored on its test set. ResNet-18 is downloaded, and
scored on the photographs in --images, of which every tenth is kept apart for calibration. If their
paths name the 1,000 WordNet ids of ImageNet, as in n01440764/..., those are the labels. The exit
status is 1 if a precision cannot run, or loses more than half a point of accuracy.
"""

from __future__ import annotations

import argparse
import logging
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import recaffe
from benchmarks import resnet18
from benchmarks.report import Row, Table
from benchmarks.weights import Array
from recaffe.cli.flags import comma_list
from recaffe.demo import datasets, lenet
from recaffe.errors import DeviceError, RecaffeError, UsageError
from recaffe.formats.caffe.prototxt import to_text
from recaffe.formats.datasets import idx
from recaffe.solver.solver import Solver
from recaffe.vision.folders import image_files
from tests.support import references
from tests.support.commands import run

MOST_POINTS_LOST = 0.5
# As a precision, it stands for ONNX Runtime's int8. It needs examples that are arrays.
PEER = "onnxruntime"
_CALIBRATION_IMAGES = 256


@dataclass
class Trained:
    title: str
    model: Path
    weights: Path
    # What `recaffe quantize` reads. It shares no image with the batches.
    calibration_data: Path
    batches: Callable[[], Iterator[Array]]
    labels: NDArray[Any] | None


def train_lenet(data: Path, folder: Path, device: str | None, iterations: int | None) -> Trained:
    files = datasets.find(data)
    settings, _, count = lenet.prepare(files, folder, iterations)
    model, weights = folder / "lenet.prototxt", folder / "lenet.caffemodel"
    model.write_text(to_text(settings.net_param), "utf-8")
    solver = Solver(settings, device=device, exposes_blobs=False)
    solver.step(settings.max_iter)
    solver.net.save_weights(weights)
    images, labels = idx.read_pair(*files[2:])
    pixels = images[:, None] * np.float32(settings.net_param.layer[0].transform_param.scale)

    def batches() -> Iterator[Array]:
        return (pixels[start : start + 100] for start in range(0, count, 100))

    return Trained(f"LeNet, {count:,} images", model, weights, folder / "train", batches, labels)


def wordnet_labels(paths: Sequence[Path]) -> NDArray[Any] | None:
    """ImageNet numbers its classes in the order of their ids, so all of those must be there."""
    found = [re.findall(r"(?<![a-z])n\d{8}(?!\d)", str(path)) for path in paths]
    if not all(found):
        return None
    ids, labels = np.unique([each[-1] for each in found], return_inverse=True)
    return labels if len(ids) == 1000 else None


def fetch_resnet(images: Path, folder: Path, batch: int = 10) -> Trained:
    paths = [Path(name) for name in image_files([str(images)])]
    if len(paths) < 2:
        raise UsageError(f"{images} needs two images or more: some calibrate, and the rest score.")
    labels, scored = wordnet_labels(paths), [i for i in range(len(paths)) if i % 10]
    model, weights = folder / "resnet18.prototxt", folder / "resnet18.caffemodel"
    resnet18.write(model, weights, batch)
    apart = paths[:: 10 * -(-len(paths) // (10 * _CALIBRATION_IMAGES))]
    np.save(samples := folder / "samples.npy", [resnet18.prepare(path) for path in apart])

    def batches() -> Iterator[Array]:
        for start in range(0, len(scored), batch):
            yield np.stack([resnet18.prepare(paths[i]) for i in scored[start : start + batch]])

    title = f"ResNet-18, {len(scored):,} images"
    return Trained(
        title, model, weights, samples, batches, None if labels is None else labels[scored]
    )


def predictions(net: Trained, precision: str, device: str | None) -> NDArray[Any]:
    if precision == PEER:
        return onnxruntime_predictions(net)
    if precision == "int8":
        flags = [f"--data={net.calibration_data}", *([f"--device={device}"] if device else [])]
        run("recaffe", "quantize", net.model, net.weights, *flags)
    model = recaffe.load(net.model, net.weights, device=device, precision=precision)
    return np.concatenate([model(batch).argmax(1) for batch in net.batches()])


def onnxruntime_predictions(net: Trained) -> NDArray[Any]:
    """From its own quantiser, on the same examples: QDQ, with a step for each output channel."""
    import onnxruntime
    from onnxruntime import quantization

    class Examples(quantization.CalibrationDataReader):
        rows = iter(np.load(net.calibration_data))

        def get_next(self) -> dict[str, Array] | None:
            row = next(self.rows, None)
            return None if row is None else {"data": row[None]}

    exact, rounded = (net.model.with_suffix(f".{kind}.onnx") for kind in ("float32", "int8"))
    recaffe.export_onnx(net.model, net.weights, exact)
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(
        exact, rounded, Examples(), per_channel=True, activation_type=unsigned
    )
    options = onnxruntime.SessionOptions()
    # Without this its kernels saturate on processors that lack VNNI.
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(rounded, options)
    return np.concatenate([session.run(None, {"data": x})[0].argmax(1) for x in net.batches()])


def compare(net: Trained, precisions: Sequence[str], device: str | None) -> tuple[Table, list[str]]:
    """The figures, and what fell short."""
    rows: dict[str, Row] = {}
    failures = []
    exact = predictions(net, "float32", device)
    for precision in dict.fromkeys(["float32", *precisions]):
        if precision == PEER and net.calibration_data.suffix != ".npy":
            continue
        try:
            classes = exact if precision == "float32" else predictions(net, precision, device)
        except DeviceError as error:
            failures.append(f"{net.title}: {error}")
            continue
        row = rows[precision] = {"Top-1 as in float32, %": 100 * float(np.mean(classes == exact))}
        if net.labels is not None:
            right, right_before = (100 * float(np.mean(c == net.labels)) for c in (classes, exact))
            row["Accuracy, %"] = right
            if precision != PEER and right_before - right > MOST_POINTS_LOST + 1e-9:
                failures.append(f"{net.title}: {precision} loses {right_before - right:.2f} points")
    return Table(net.title, list(rows["float32"]), rows, digits=4), failures


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    add = parser.add_argument
    add("--images", type=Path, metavar="DIR", help="without it, ResNet-18 is left out")
    add("--data", type=Path, metavar="DIR", default=references.FASHION_MNIST, help="IDX files")
    add("--iterations", type=int, help="of LeNet's training (default: five epochs)")
    add("--precisions", type=comma_list, default=f"bf16,int8,{PEER}", help="default: %(default)s")
    add("--device", help="default: $RECAFFE_DEVICE, or cpu")
    flags = parser.parse_args(arguments)
    failures = []
    with tempfile.TemporaryDirectory(prefix="recaffe-benchmarks-") as name:
        nets = [train_lenet(flags.data, Path(name), flags.device, flags.iterations)]
        nets += [fetch_resnet(flags.images, Path(name))] if flags.images else []
        for net in nets:
            table, short = compare(net, flags.precisions, flags.device)
            print(table.markdown(), flush=True)
            failures += short
    for failure in failures:
        print(f"- {failure}")
    return 1 if failures else 0


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.disable(logging.INFO)
    try:
        sys.exit(main())
    except RecaffeError as problem:
        sys.exit(str(problem))
