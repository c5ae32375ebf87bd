"""What both examples do: list a folder of photos, write the definitions, and train."""

import random
import shlex
from pathlib import Path

import recaffe
from caffe import layers as L
from caffe.proto import caffe_pb2

EXTENSIONS = {".jpg", ".jpeg", ".png", ".bmp", ".webp"}
BATCH = 32


def write_lists(photos: Path, out: Path) -> tuple[int, int]:
    """Hold a fifth of each class out for testing. Returns the counts of classes and of those."""
    classes = {}
    for folder in sorted(photos.glob("[!.]*")):
        files = sorted(f for f in folder.rglob("[!.]*") if f.suffix.lower() in EXTENSIONS)
        if files:
            classes[folder.name] = files
    if len(classes) < 2 or min(map(len, classes.values())) < 5:
        raise SystemExit(f"{photos} needs a folder for each class, with five or more photos.")
    lists = {"train.txt": [], "test.txt": [], "labels.txt": list(classes)}
    for label, files in enumerate(classes.values()):
        random.Random(0).shuffle(files)
        for index, file in enumerate(files):
            lists["train.txt" if index % 5 else "test.txt"].append(f"{file.resolve()} {label}")
    out.mkdir(parents=True, exist_ok=True)
    for name, lines in lists.items():
        (out / name).write_text("\n".join(lines) + "\n", encoding="utf-8")
    return len(classes), len(lists["test.txt"])


def data_layers(out: Path, top: str, shape: tuple[int, int, int], **transform):
    """A net with an ImageData layer for each phase. Both resize to `shape`."""
    channels, height, width = shape
    net = caffe_pb2.NetParameter()
    for phase, name in ((caffe_pb2.TRAIN, "train"), (caffe_pb2.TEST, "test")):
        training = phase == caffe_pb2.TRAIN
        images, _ = L.ImageData(
            ntop=2,
            name=name,
            include={"phase": phase},
            source=(out / f"{name}.txt").resolve().as_posix(),
            batch_size=BATCH if training else 1,
            shuffle=training,
            is_color=channels == 3,
            new_height=height,
            new_width=width,
            transform_param={"mirror": training, **transform},
        )
        net.MergeFrom(images.to_proto())
        net.layer[-1].top[:] = [top, "label"]
    return net


def train(net, scores: str, out: Path, tests: int, iterations: int, **keywords) -> None:
    """Add the loss to `net`, train it, and say how to use the result."""
    for name, kind in (("accuracy", "Accuracy"), ("loss", "SoftmaxWithLoss")):
        net.layer.add(name=name, type=kind, bottom=[scores, "label"], top=[name])
    model, solver = out / "train_val.prototxt", out / "solver.prototxt"
    weights = out / "weights.caffemodel"
    settings = caffe_pb2.SolverParameter(
        net=model.resolve().as_posix(),
        type="Adam",
        base_lr=0.002,
        momentum=0.9,
        lr_policy="poly",
        power=1,
        max_iter=iterations,
        test_iter=[tests],
        test_interval=-(-iterations // 5),
        test_initialization=False,
        random_seed=1,
    )
    model.write_text(str(net), encoding="utf-8")
    solver.write_text(str(settings), encoding="utf-8")

    training = recaffe.train(solver, snapshot_after_train=False, **keywords)
    for progress in training:
        if progress.scores:
            print(f"iteration {progress.iteration}: accuracy {progress.scores['accuracy']:.3f}")
    training.save(weights)
    command = ["recaffe", "classify", model, weights, "--labels", out / "labels.txt"]
    print("To classify new photos:\n ", shlex.join(map(str, command)), "PHOTO_OR_FOLDER")
