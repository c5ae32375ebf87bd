"""Images a second in examples/alexnet_fashion_mnist, beside the same net in PyTorch.

A step draws a shuffled batch at 28x28, resizes it to 224x224, and updates the weights. PyTorch
gets its fastest way to do so: the set in memory, one resize a batch, fused SGD, its better layout.
"""

from __future__ import annotations

import argparse
import logging
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchmarks import nets
from benchmarks.bench import RECAFFE, Bench, Contender, log, missing, pytorch_layouts
from benchmarks.files import Files
from benchmarks.processes import CHECKOUT, Worker, run
from benchmarks.report import Row, Table, megabytes, ratio
from recaffe.demo import datasets
from recaffe.errors import RecaffeError
from recaffe.formats.caffe.prototxt import read_net, read_solver
from recaffe.formats.caffe.schema import Message, pb
from recaffe.formats.datasets import idx
from recaffe.net.net import Net
from recaffe.solver.solver import Solver
from tests.support import references

if TYPE_CHECKING:
    from benchmarks.worker import Step

EXAMPLE = CHECKOUT / "examples" / "alexnet_fashion_mnist"


def example_settings(database: str, batch: int) -> Message:
    """The example's solver, with its net inside, and with no tests, snapshots or display."""
    settings, net = (
        read_solver(EXAMPLE / "solver.prototxt"),
        read_net(EXAMPLE / "train_val.prototxt"),
    )
    net.layer[0].data_param.source, net.layer[0].data_param.batch_size = database, batch
    for field in ("net", "test_iter", "test_interval", "snapshot", "display"):
        settings.ClearField(field)
    settings.net_param.CopyFrom(net)
    return settings


def recaffe_step(database: str, batch: int) -> Step:
    solver = Solver(example_settings(database, batch), exposes_blobs=False)

    def step() -> float:
        solver.step(1)
        return solver.net.loss()

    return step


def layer_list(definition: Message) -> list[nets.Layer]:
    """The net in the form from which the benchmarks build PyTorch's."""
    layers = []
    for wired in Net(definition, pb.TRAIN, device="reference").layers:
        layer, settings = wired.definition, {}
        if layer.type in ("Convolution", "Pooling"):
            window = getattr(layer, f"{layer.type.lower()}_param")
            for field, default in (("kernel_size", 0), ("stride", 1), ("pad", 0)):
                settings[field] = next(iter(getattr(window, field)), default)
            settings["pool"] = pb.PoolingParameter.PoolMethod.Name(layer.pooling_param.pool)
        top, weights = wired.tops[0], tuple(weight.shape for weight in wired.weights)
        bottoms = tuple(layer.bottom)
        layers.append(
            nets.Layer(wired.name, layer.type, bottoms, top.name, top.shape, settings, weights)
        )
    return layers


def pytorch_step(database: str, batch: int, data: str, channels_last: bool) -> Step:
    import torch

    from benchmarks.engines.pytorch import Model, memory_format

    torch.manual_seed(0)
    settings, layout = example_settings(database, batch), memory_format(4, channels_last)
    transform = settings.net_param.layer[0].transform_param
    size = transform.resize_height, transform.resize_width
    images, labels = map(torch.tensor, idx.read_pair(*datasets.find(Path(data))[:2]))
    model = Model(layer_list(settings.net_param)).to(memory_format=layout)  # type: ignore[call-overload]
    rule = {"momentum": settings.momentum, "weight_decay": settings.weight_decay}
    optimiser = torch.optim.SGD(model.parameters(), settings.base_lr, **rule, fused=True)

    def step() -> float:
        rows = torch.randint(len(images), (batch,))
        small = (images[rows, None] - transform.mean_value[0]) * transform.scale
        large = torch.nn.functional.interpolate(small, size, mode="bilinear")
        optimiser.zero_grad()
        loss: Any = torch.nn.functional.cross_entropy(model(large), labels[rows].long())
        loss.backward()
        optimiser.step()
        return float(loss.item())

    return step


def throughput(bench: Bench, data: Path, batch: int) -> Table:
    database = bench.files.folder / "train_lmdb"
    run(bench.host(RECAFFE), "convert_mnist_data", *datasets.find(data)[:2], database)

    def start(contender: Contender) -> Worker:
        keywords: dict[str, Any] = {"database": database, "batch": batch}
        if contender.engine == "pytorch":
            keywords |= {"data": data, "channels_last": contender.channels_last}
        return Worker(
            bench.host(contender), f"benchmarks.alexnet:{contender.engine}_step", keywords
        )

    contenders = bench.present(RECAFFE, *pytorch_layouts())
    best = bench.race("AlexNet", contenders, start, rounds=5, seconds=bench.seconds, compare=False)
    speed: Row = {label: batch / worker.seconds for label, worker in best.items()}
    speed["recaffe / PyTorch"] = ratio(speed.get(RECAFFE.label), speed.get("PyTorch"))
    memory = {label: megabytes(worker.peak_bytes) for label, worker in best.items()}
    rows = {"Images a second": speed, "Peak memory, MB": memory}
    return Table(f"AlexNet on Fashion-MNIST at 224x224, batch {batch}", list(speed), rows)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.alexnet", description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, metavar="DIR", default=references.FASHION_MNIST, help="IDX files")
    add("--batch", type=int, default=128, help="default: %(default)s")
    add("--rounds", type=int, help="turns for each engine (default: 5)")
    add("--seconds", type=float, default=4, help="of a turn (default: %(default)s)")
    add("--threads", type=int, help="for both engines (default: each one's own choice)")
    settings = vars(parser.parse_args(arguments))
    data, batch = settings.pop("data").absolute(), settings.pop("batch")
    if reason := missing("pytorch"):
        log.warning("PyTorch is left out: %s", reason)
    with tempfile.TemporaryDirectory(prefix="recaffe-benchmarks-") as folder:
        bench = Bench(Files(Path(folder)), ["recaffe", *["pytorch"] * (not reason)], **settings)
        print(throughput(bench, data, batch).markdown())
    return 1 if bench.failures else 0


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    # Unwind when terminated, or stopped workers would be left behind.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        sys.exit(main())
    except RecaffeError as problem:
        sys.exit(str(problem))
