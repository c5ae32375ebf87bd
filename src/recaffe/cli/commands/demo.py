"""Train LeNet on a sample of Fashion-MNIST, or on a full set, and print its test accuracy."""

import argparse
import gc
import tempfile
import time
from pathlib import Path

from recaffe.cli.flags import Parser, at_least
from recaffe.cli.shared import devices
from recaffe.demo import datasets, lenet
from recaffe.solver.solver import Solver
from recaffe.workflows.training_bar import training_bar

QUIET = True


def add_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("--data", type=Path, metavar="DIR", help="a folder of MNIST-style IDX files")
    add("--download", choices=datasets.DOWNLOADS, help="fetch this set, into --data or the cache")
    add("--iterations", type=at_least(1), help="default: five epochs, and at least 1000")
    devices.add_flags(parser)


def run(flags: argparse.Namespace) -> None:
    device, (files, title) = devices.one_device(flags), _data(flags)
    started = time.perf_counter()
    # Windows cannot remove a database that is still mapped.
    with tempfile.TemporaryDirectory(prefix="recaffe-demo-", ignore_cleanup_errors=True) as folder:
        settings, train_count, test_count = lenet.prepare(files, Path(folder), flags.iterations)
        print(
            f"Training LeNet on {title}: {train_count:,} images, {settings.max_iter:,} iterations, "
            f"device {device}.",
            flush=True,
        )
        options = devices.options(flags)
        solver = Solver(
            settings, origin="the demo", device=device, options=options, exposes_blobs=False
        )
        with training_bar(solver):
            solver.step(settings.max_iter)
        (accuracy,) = solver.test()["accuracy"]
        del solver
        gc.collect()  # Its nets hold cycles.
    seconds = time.perf_counter() - started
    print(f"Test accuracy {accuracy:.3f} on {test_count:,} unseen images, in {seconds:.1f} s.")


def _data(flags: argparse.Namespace) -> tuple[list[Path], str]:
    if flags.download:
        from platformdirs import user_cache_path

        folder = flags.data or user_cache_path("recaffe") / "datasets" / flags.download
        source = datasets.DOWNLOADS[flags.download]
        files = datasets.download(source, folder, lambda url: print(f"Fetching {url}", flush=True))
        return files, str(folder)
    if flags.data:
        return datasets.find(flags.data), str(flags.data)
    return datasets.find(datasets.SAMPLE), "a sample of Zalando's Fashion-MNIST"
