"""Train a tiny net from scratch with each of the forks' losses, and check its score on new data.

    python -m benchmarks.fork_training [yolov3 region ctc am_softmax sphereface center]

Exits 1 if a score is below its target.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from PIL import Image, ImageDraw

import caffe
import recaffe
from caffe import layers as L
from recaffe.demo.datasets import SAMPLE, find
from recaffe.formats.caffe.prototxt import parse_solver
from recaffe.formats.datasets import idx
from recaffe.solver.solver import Solver

FILLED = {"weight_filler": {"type": "msra"}}
BATCH, TEST_BATCHES = 20, 10
ANCHORS = [18, 18, 28, 28]
# Writes the layers for the phase that it is given: True for training.
Definition = Callable[[caffe.NetSpec, bool], None]


def features(top: Any, *widths: int) -> Any:
    """Convolutions that each halve the size, but for those given as negative."""
    for width in widths:
        window = {"kernel_size": 3, "pad": 1, "stride": 2 if width > 0 else 1}
        top = L.BatchNorm(L.Convolution(top, num_output=abs(width), **window, **FILLED))
        top = L.ReLU(L.Scale(top, bias_term=True))
    return top


def score(definition: Definition, iterations: int, rate: float, kind: str = "Adam") -> float:
    nets = []
    for field in ("train_net_param", "test_net_param"):
        definition(net := caffe.NetSpec(), field == "train_net_param")
        nets.append(f"{field} {{ {net.to_proto()} }}")
    settings = f"""type: "{kind}" base_lr: {rate} momentum: 0.9 lr_policy: "poly" power: 1
        max_iter: {iterations} test_iter: {TEST_BATCHES} test_interval: {iterations}
        test_initialization: false random_seed: 1 ap_version: "MaxIntegral" """
    solver = Solver(parse_solver(settings + " ".join(nets)), exposes_blobs=False)
    solver.step(iterations)
    return float(solver.test()["score"][0])


def write_shapes() -> None:
    """Pictures of a disc or a square in each half, as databases of boxes."""
    random = np.random.default_rng(0)
    for part, count in (("True", 1000), ("False", BATCH * TEST_BATCHES)):
        for number in range(count):
            picture, lines = Image.fromarray(random.integers(0, 90, (64, 64, 3), np.uint8)), ""
            for half in (0, 32):
                side, label = random.integers([14, 1], [31, 3])
                left, top = random.integers([half, 0], [half + 32 - side, 64 - side])
                box, pen = (left, top, left + side, top + side), ImageDraw.Draw(picture)
                colour = tuple(random.integers(130, 256, 3))
                (pen.ellipse if label == 1 else pen.rectangle)(box, colour)
                lines += " ".join(map(str, (label, *box))) + "\n"
            picture.save(f"{number}.bmp")
            Path(f"{number}.txt").write_text(lines)
        Path("list").write_text("".join(f"{n}.bmp {n}.txt\n" for n in range(count)))
        recaffe.convert_annoset("./", "list", part, anno_type="detection", label_type="txt")


def yolo(version: int) -> float:
    """Mean average precision at an overlap of 0.5."""

    def definition(net: caffe.NetSpec, training: bool) -> None:
        net.data, net.label = L.AnnotatedData(
            ntop=2,
            data_param={"source": str(training), "batch_size": BATCH},
            transform_param={"scale": 1 / 128, "mean_value": 64, "mirror": training},
            yolo_data_type=int(training or version == 2),
            yolo_data_jitter=0,
        )
        trunk = features(net.data, 8, 16, 32, 32, -32)
        small = {"type": "gaussian", "std": 0.01}
        head = L.Convolution(trunk, num_output=14, kernel_size=1, weight_filler=small)
        if version == 2:
            shared = {"num_class": 2, "biases": np.divide(ANCHORS, 16)}
            if training:
                net.loss = L.RegionLoss(
                    head, net.label, num=2, object_scale=5, thresh=0.6, **shared
                )
            else:
                net.score = L.EvalDetection(head, net.label, num_object=2, nms=0.45, **shared)
            return
        shared = {"biases": ANCHORS, "mask": [0, 1], "anchors_scale": 16}
        if training:
            net.loss = L.Yolov3(head, net.label, num=2, num_class=2, thresh=0.6, **shared)
        else:
            found = L.Yolov3DetectionOutput(
                head, num_classes=2, num_box=2, mask_group_num=1, **shared
            )
            net.score = L.DetectionEvaluate(found, net.label, num_classes=3)

    write_shapes()
    return score(definition, 500, 0.01)


def write_arrays(training: bool, images: Any, labels: Any) -> None:
    with h5py.File(f"{training}.h5", "w") as file:
        file["data"], file["label"] = np.float32(images)[:, None] / 255, np.float32(labels)
    Path(str(training)).write_text(f"{training}.h5\n")


def read_arrays(net: caffe.NetSpec, training: bool) -> None:
    net.data, net.label = L.HDF5Data(ntop=2, source=str(training), batch_size=BATCH)


def ctc() -> float:
    """The share of strings of two to four digits, at random places in noise, read exactly."""
    random = np.random.default_rng(0)
    for training, count in ((True, 2000), (False, BATCH * TEST_BATCHES)):
        images, labels = [], np.full((count, 4), 10)
        for row in labels:
            picture = Image.fromarray(random.integers(0, 80, (16, 48), np.uint8))
            length = random.integers(2, 5)
            row[:length] = random.integers(10, size=length)
            for digit, left in zip(row, random.integers(7, 12, length).cumsum() - 6, strict=False):
                ImageDraw.Draw(picture).text((left, random.integers(4)), str(digit), 255)
            images.append(np.asarray(picture))
        write_arrays(training, images, labels)

    def definition(net: caffe.NetSpec, training: bool) -> None:
        read_arrays(net, training)
        window = {"kernel_h": 8, "kernel_w": 1}
        columns = L.Convolution(features(net.data, 16, -32, -32), num_output=11, **window, **FILLED)
        if training:
            steps = L.Permute(columns, order=[3, 0, 1, 2])
            net.loss = L.CtcLoss(steps, net.label, alphabet_size=11, time_step=24, blank_label=10)
        else:
            steps = L.Flatten(L.Permute(columns, order=[0, 3, 1, 2]), axis=2)
            net.score = L.LabelsequenceAccuracy(steps, net.label, blank_label=10)

    return score(definition, 600, 0.01)


def faces(loss: str) -> float:
    """Accuracy on the sample of Fashion-MNIST, whose ten classes stand in for ten people."""
    files = find(SAMPLE)
    write_arrays(True, *idx.read_pair(*files[:2]))
    write_arrays(False, *idx.read_pair(*files[2:]))

    def definition(net: caffe.NetSpec, training: bool) -> None:
        read_arrays(net, training)
        net.code = L.InnerProduct(features(net.data, 16, 32), num_output=32, **FILLED)
        classes = {"name": "classes", "num_output": 10, **FILLED}
        if loss == "am_softmax":
            unit = L.Normalize(net.code)
            cosines = L.InnerProduct(unit, normalize=True, bias_term=False, **classes)
            scores = L.Power(L.LabelSpecificAdd(cosines, net.label, bias=-0.35), scale=30)
        elif loss == "sphereface" and training:
            falling = {"base": 1000, "gamma": 0.5, "lambda_min": 5}
            scores = L.MarginInnerProduct(net.code, net.label, type=3, **falling, **classes)
        else:
            scores = L.InnerProduct(net.code, bias_term=False, **classes)
        if not training:
            net.score = L.Accuracy(scores, net.label)
            return
        net.loss = L.SoftmaxWithLoss(scores, net.label)
        if loss == "center":
            net.spread = L.CenterLoss(net.code, net.label, num_output=10, loss_weight=0.01)

    return score(definition, 500, 0.003)


# Each task, and the score that it must reach.
TASKS: dict[str, tuple[Callable[[], float], float]] = {
    "yolov3": (partial(yolo, 3), 0.9),
    "region": (partial(yolo, 2), 0.9),
    "ctc": (ctc, 0.95),
    **{name: (partial(faces, name), 0.8) for name in ("am_softmax", "sphereface", "center")},
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), metavar="TASK")
    missed, home = 0, os.getcwd()
    for name in parser.parse_args().tasks:
        task, target = TASKS[name]
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            os.chdir(folder)
            try:
                reached = task()
            finally:
                os.chdir(home)
        print(f"{name}: {reached:.3f} (target {target})")
        missed += reached < target
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
