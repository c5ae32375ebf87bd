"""LeNet and its solver, fitted to a set of IDX files."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from recaffe.data import datum
from recaffe.errors import DataError
from recaffe.formats.caffe.prototxt import read_net
from recaffe.formats.caffe.schema import Message, pb
from recaffe.formats.databases import create_database
from recaffe.formats.datasets import idx

_LEAST_ITERATIONS, _EPOCHS, _TESTS = 1000, 5, 5
_LARGEST_TEST_BATCH = 100
# What two rounds of convolution and pooling bring down to one pixel.
_LEAST_SIDE = 16


class Recipe(NamedTuple):
    settings: Message
    train_count: int
    test_count: int


def prepare(files: Sequence[Path], folder: Path, iterations: int | None = None) -> Recipe:
    """Convert `datasets.FILES` into databases in `folder`, and describe how to train on them."""
    net = read_net(Path(__file__).with_suffix(".prototxt"))
    layers = {layer.name: layer for layer in net.layer}
    sets = {"train": idx.read_pair(*files[:2]), "test": idx.read_pair(*files[2:])}
    train, test = (images.shape for images, _ in sets.values())
    if train[1:] != test[1:] or min(train[1:]) < _LEAST_SIDE:
        raise DataError(
            f"{files[0]} has images of {train[1:]} and {files[2]} of {test[1:]}; LeNet needs one "
            f"size, of at least {_LEAST_SIDE} by {_LEAST_SIDE}."
        )
    for name, (images, labels) in sets.items():
        layers[name].data_param.source = str(folder / name)
        with create_database(folder / name, "lmdb") as writer:
            for index, (image, label) in enumerate(zip(images, labels.data, strict=True)):
                writer.put(b"%08d" % index, datum.pack_array(image[None], label))
    classes = 1 + max(int(labels.max()) for _, labels in sets.values())
    layers["ip2"].inner_product_param.num_output = classes
    # A batch that divides the test set scores each image once.
    batch = max(size for size in range(1, _LARGEST_TEST_BATCH + 1) if test[0] % size == 0)
    layers["test"].data_param.batch_size = batch

    epochs = _EPOCHS * train[0] // layers["train"].data_param.batch_size
    iterations = iterations or max(_LEAST_ITERATIONS, round(epochs, -2))
    settings = pb.SolverParameter(
        net_param=net,
        max_iter=iterations,
        base_lr=0.02,
        lr_policy="poly",
        power=1,
        momentum=0.9,
        weight_decay=0.0005,
        average_loss=20,
        test_iter=[test[0] // batch],
        test_interval=-(-iterations // _TESTS),
        test_initialization=False,
        random_seed=1,
    )
    return Recipe(settings, train[0], test[0])
