"""The suites that measure whole tasks: a training run, new sizes, start-up, memory and threads."""

from __future__ import annotations

import gzip
import itertools
import os
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.bench import CAFFE, RECAFFE, Bench, Contender, log, pytorch_layouts
from benchmarks.files import Job
from benchmarks.processes import EngineError, Worker, run
from benchmarks.report import Row, Table, megabytes, ratio
from tests.support import references

_CORPUS = references.SHARED / "corpus"
_MNIST = "examples/mnist"
_LENET = _CORPUS / "BVLC+caffe" / _MNIST
_MTCNN = _CORPUS / "kpzhang93+MTCNN_face_detection_alignment/code/codes/MTCNNv2/model"


def _found(suite: str, folder: Path, fix: str = "set RECAFFE_SHARED") -> bool:
    if not folder.is_dir():
        log.warning("The %s suite is left out: there is no %s; %s", suite, folder, fix)
    return folder.is_dir()


def _compared(title: str, rows: dict[str, Row], peers: tuple[str, ...] = (CAFFE.label,)) -> Table:
    """Ours beside its peers, and the ratio to the lowest of them."""
    for row in rows.values():
        lowest = min(filter(None, map(row.get, peers)), default=None)
        row["Peer / recaffe"] = ratio(lowest, row.get(RECAFFE.label))
    return Table(title, [RECAFFE.label, *peers, "Peer / recaffe"], dict(rows))


def last_accuracy(text: str) -> float:
    if not (found := re.findall(r"accuracy = ([\d.]+)", text)):
        raise EngineError("its log gives no accuracy")
    return float(found[-1])


def set_up_lenet(bench: Bench, contender: Contender, iterations: int) -> Path:
    """A working folder with BVLC's files, and databases made by the engine's own converter."""
    folder = bench.files.folder / f"lenet-{contender.engine}"
    example = folder / _MNIST
    example.mkdir(parents=True)
    for name in ("lenet_solver.prototxt", "lenet_train_test.prototxt"):
        # A build of real Caffe without CUDA aborts on the solver's GPU mode.
        text = (_LENET / name).read_text().replace("solver_mode: GPU", "solver_mode: CPU")
        (example / name).write_text(text.replace("max_iter: 10000", f"max_iter: {iterations}"))
    for prefix, split in (("train", "train"), ("t10k", "test")):
        idx = f"{prefix}-images-idx3-ubyte", f"{prefix}-labels-idx1-ubyte"
        for name in idx:
            packed = (references.FASHION_MNIST / f"{name}.gz").read_bytes()
            (example / name).write_bytes(gzip.decompress(packed))
        run(bench.host(contender), "convert_mnist_data", *idx, f"mnist_{split}_lmdb", cwd=example)
    return folder


def lenet(bench: Bench, iterations: int = 10_000) -> Iterator[Table]:
    """The whole `caffe train` of BVLC's LeNet example on Fashion-MNIST."""
    data_fix = "install Debian's dataset-fashion-mnist"
    if not (_found("lenet", _LENET) and _found("lenet", references.FASHION_MNIST, data_fix)):
        return
    rows: dict[str, Row] = defaultdict(dict)
    for contender in bench.present(RECAFFE, CAFFE):
        label = contender.label
        log.info("Training LeNet with %s", label)
        with bench.attempt(f"{label} (LeNet run)"):
            folder = set_up_lenet(bench, contender, iterations)
            solver = f"--solver={_MNIST}/lenet_solver.prototxt"
            done = run(bench.host(contender), "caffe", "train", solver, cwd=folder)
            rows["Seconds, start to finish"][label] = done.seconds
            rows["Peak memory, MB"][label] = megabytes(done.peak_bytes)
            rows["Test accuracy"][label] = last_accuracy(done.log)
            if bench.present(CAFFE):
                model = f"--model={_MNIST}/lenet_train_test.prototxt"
                snapshot = f"--weights={_MNIST}/lenet_iter_{iterations}.caffemodel"
                arguments = "test", model, snapshot, "--iterations=100"
                scored = run(bench.host(CAFFE), "caffe", *arguments, cwd=folder)
                rows["Snapshot's accuracy in BVLC Caffe"][label] = last_accuracy(scored.log)
    yield _compared(f"LeNet on Fashion-MNIST, {iterations:,} iterations", rows)


def pyramid(bench: Bench, images: int = 10) -> Iterator[Table]:
    """MTCNN's first stage over image pyramids in which every size is new."""
    if not _found("pyramid", _MTCNN):
        return
    files = {"model": _MTCNN / "det1.prototxt", "weights": _MTCNN / "det1.caffemodel"}
    rows: dict[str, Row] = defaultdict(dict)

    def start(contender: Contender) -> Worker:
        factory = "benchmarks.engines.pycaffe:pyramid"
        worker = Worker(bench.host(contender), factory, {**files, "images": images})
        rows[f"Peak memory after {images} images, MB"][contender.label] = megabytes(
            worker.peak_bytes
        )
        return worker

    # One call a round, so that both engines meet the same sizes.
    contenders = bench.present(RECAFFE, CAFFE)
    best = bench.race("Image pyramid", contenders, start, rounds=19, seconds=0, compare=True)
    for label, worker in best.items():
        total = images * (1 + len(worker.rounds))
        rows[f"Peak memory after {total} images, MB"][label] = megabytes(worker.peak_bytes)
        rows["Milliseconds an image"][label] = 1e3 * worker.seconds / images
    yield _compared("MTCNN's det1 over a VGA image pyramid, every size new", rows)


def startup(bench: Bench) -> Iterator[Table]:
    """`import caffe`, and a new process from ResNet-50's files to its first result."""
    script = "import time; t = time.perf_counter(); import caffe; print(time.perf_counter() - t)"
    samples: dict[tuple[str, str], list[float]] = defaultdict(list)
    log.info("Start-up")
    for turn in range(bench.rounds or 3):
        for contender in bench.present(RECAFFE, CAFFE):
            host, label = bench.host(contender), contender.label
            with bench.attempt(f"{label} (start-up)"):
                printed = run(host, host.python, "-c", script).log
                samples["import caffe", label].append(float(printed.split()[-1]))
                for cache in ("empty", "warm"):  # The first start fills this turn's cache.
                    with bench.start(contender, Job("resnet50", False), f"startup{turn}") as worker:
                        row = f"ResNet-50's first result, {cache} cache"
                        samples[row, label].append(worker.startup_seconds)
    rows: dict[str, Row] = defaultdict(dict)
    for (row, label), seconds in samples.items():
        rows[row][label] = statistics.median(seconds)
    yield _compared("Start-up: seconds", rows)


def _peak_bytes(bench: Bench, contender: Contender, job: Job, is_command: bool) -> int | None:
    """Over three passes, through pycaffe or else `caffe train`, which exposes no blobs."""
    if is_command and contender.engine != "pytorch":
        solver = f"--solver={bench.files.solver(job)}"
        return run(bench.host(contender), "caffe", "train", solver).peak_bytes
    with bench.start(contender, job) as worker:
        worker.round(0)
        worker.round(0)
        return worker.peak_bytes


def memory(bench: Bench) -> Iterator[Table]:
    """Peak memory of large jobs, one process at a time."""
    cases = {
        "ResNet-50 inference, batch 32": (Job("resnet50", False, 32), [CAFFE]),
        "ResNet-50 training, batch 32": (Job("resnet50", True, 32), pytorch_layouts()),
        "The same from pycaffe, batch 8": (Job("resnet50", True, 8), pytorch_layouts()),
    }
    rows: dict[str, Row] = defaultdict(dict)
    for row, (job, peers) in cases.items():
        for contender in bench.present(RECAFFE, *peers) if job.name in bench.nets else []:
            log.info("%s with %s", row, label := contender.label)
            with bench.attempt(f"{label} ({row})"):
                peak = _peak_bytes(bench, contender, job, job.train and "pycaffe" not in row)
                peaks = megabytes(peak), rows[row].get(label)
                rows[row][label] = min(filter(None, peaks), default=None)
    yield _compared("Peak memory of the process, MB", rows, (CAFFE.label, "PyTorch"))


def threads(bench: Bench) -> Iterator[Table]:
    """recaffe alone, on 1, 2, 4 and more threads, up to --threads or the machine's count."""
    counts = [2**power for power in range((bench.threads or os.cpu_count() or 1).bit_length())]
    table = Table("recaffe by number of threads: milliseconds (net, batch)", list(map(str, counts)))
    for name, train, count in itertools.product(bench.workloads, (False, True), counts):
        job = Job(name, train)
        row = f"{job}, {'training' if train else 'inference'}"
        start = partial(replace(bench, threads=count).start, job=job)
        ours = bench.present(RECAFFE)
        best = bench.race(row, ours, start, rounds=3, seconds=bench.seconds, compare=False)
        for worker in best.values():
            table.rows.setdefault(row, {})[str(count)] = 1e3 * worker.seconds
    yield table


SUITES = {suite.__name__: suite for suite in (lenet, pyramid, startup, memory, threads)}
