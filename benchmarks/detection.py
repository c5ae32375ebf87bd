"""Trained detectors beside OpenCV 4, and YOLOv3's post-processing beside plain NumPy.

The exit status is 1 if an engine crashed, or found other boxes than its peer.
"""

from __future__ import annotations

import argparse
import importlib
import logging
import os
import signal
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from benchmarks import detection_models as models
from benchmarks import yolo_heads
from benchmarks.bench import RECAFFE, TOLERANCES, Bench, log
from benchmarks.files import Files
from benchmarks.processes import EngineError, Worker, alternate
from benchmarks.report import Row, Table, ratio
from tests.support import references
from tests.support.numbers import relative_error

if TYPE_CHECKING:
    from benchmarks.worker import Step

_CORPUS = references.SHARED / "corpus"
_NANO_ANCHORS = np.float32([26, 48, 67, 84, 72, 175, 189, 126, 137, 236, 265, 259])
_HEADS = {
    "Nano YOLOv3's, uint8": (True, "uint8"),
    "Full size with 40 objects, generated, uint8": (False, "uint8"),
    "The same, float32": (False, "float32"),
}


def detect(engine: str, name: str) -> Step:
    """From a decoded photograph to its boxes."""
    import cv2

    model = models.MODELS[name]
    image = cv2.imread(str(_CORPUS / model.image))
    if engine == "Detector":
        detector = models.detector(model, _CORPUS)
        return lambda: np.column_stack([(found := detector(image)).boxes, found.scores])
    cv2.setNumThreads(int(os.environ.get("OMP_NUM_THREADS", -1)))
    dnn = importlib.import_module("recaffe.dnn") if engine == "recaffe.dnn" else cv2.dnn
    find = models.opencv_boxes(model, _CORPUS, dnn=dnn)
    return lambda: find(image)


def postprocess(engine: str, trained: bool, dtype: str) -> Step:
    from recaffe.detection.yolo import COCO_ANCHORS, decode_yolo

    real = yolo_heads.trained_heads(_CORPUS) if trained else yolo_heads.generated_heads()
    heads, pairs = yolo_heads.quantized(real, dtype)
    anchors, classes = (_NANO_ANCHORS, 20) if trained else (COCO_ANCHORS, 80)
    if engine == "NumPy":
        return lambda: yolo_heads.plain_decode(heads, (576, 768), pairs, anchors)[:, :4]
    return lambda: decode_yolo(heads, (576, 768), pairs, anchors=anchors, classes=classes).boxes


def _race(
    bench: Bench, what: str, factory: str, engines: Sequence[str], keywords: Mapping[str, Any]
) -> Row:
    """Milliseconds, and the speed of each engine over that of the last, which is their peer."""
    log.info(what)
    row: Row = {}
    with bench.attempt(what), ExitStack() as stack:
        host, step = bench.host(RECAFFE), f"benchmarks.detection:{factory}"
        workers = [
            stack.enter_context(Worker(host, step, {"engine": engine, **keywords}))
            for engine in engines
        ]
        expected = workers[-1].first_result
        for engine, worker in zip(engines, workers, strict=True):
            result = worker.first_result
            is_comparable = result.size and result.shape == expected.shape
            if not is_comparable or relative_error(result, expected) > TOLERANCES["f32"]:
                raise EngineError(f"{engine} found no boxes, or not those of {engines[-1]}")
        for error in alternate(workers, bench.rounds or 7, bench.seconds).values():
            raise error
        for engine, worker in zip(engines, workers, strict=True):
            row[f"{engine}, ms"] = worker.seconds * 1e3
            row[f"{engine}, speed-up"] = ratio(workers[-1].seconds, worker.seconds)
    return row


def _table(title: str, engines: Sequence[str], rows: dict[str, Row]) -> Table:
    columns = [f"{e}, ms" for e in engines] + [f"{e}, speed-up" for e in engines[:-1]]
    return Table(title, columns, rows)


def detectors(bench: Bench) -> Table:
    engines = "Detector", "recaffe.dnn", "OpenCV"
    rows = {name: _race(bench, name, "detect", engines, {"name": name}) for name in models.MODELS}
    return _table("From a decoded photograph to its boxes", engines, rows)


def postprocessing(bench: Bench) -> Table:
    engines = "decode_yolo", "NumPy"
    rows = {
        name: _race(bench, name, "postprocess", engines, {"trained": trained, "dtype": dtype})
        for name, (trained, dtype) in _HEADS.items()
    }
    return _table("From YOLOv3's heads to boxes", engines, rows)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.detection", description=__doc__)
    parser.add_argument("--rounds", type=int, help="turns for each engine (default: 7)")
    parser.add_argument("--seconds", type=float, default=Bench.seconds, help="of a turn")
    parser.add_argument("--threads", type=int, help="for every engine (default: its own choice)")
    flags = parser.parse_args(arguments)
    if not _CORPUS.is_dir():
        parser.error(f"the trained models are not in {_CORPUS}; set RECAFFE_SHARED")
    with tempfile.TemporaryDirectory(prefix="recaffe-benchmarks-") as folder:
        bench = Bench(Files(Path(folder)), **vars(flags))
        for measure in (detectors, postprocessing):
            print(measure(bench).markdown(), flush=True)
    return 1 if bench.failures else 0


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    # Unwind when terminated, or stopped workers would be left behind.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
