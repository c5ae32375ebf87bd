"""What the suites share in one run: engines, files, settings, and the record of failures."""

from __future__ import annotations

import logging
import math
import os
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks import nets
from benchmarks.family_nets import FAMILY_NETS
from benchmarks.files import SGD, Files, Job
from benchmarks.processes import EngineError, Host, Worker, alternate, run
from recaffe.cores import thread_count
from tests.support import references
from tests.support.numbers import relative_error

log = logging.getLogger("benchmarks")

ENGINES = {
    "recaffe": "recaffe",
    "caffe": "BVLC Caffe",
    "pytorch": "PyTorch",
    "openvino": "OpenVINO",
    "onnxruntime": "ONNX Runtime",
}
_PACKAGES = {
    "recaffe": ["recaffe"],
    "pytorch": ["torch"],
    "openvino": ["openvino", "onnx"],
    "onnxruntime": ["onnxruntime", "onnx"],
}
_THREAD_VARIABLES = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "RECAFFE_THREADS"
# The first two slow real Caffe down, and the third could give it our `caffe` package.
_UNSET = "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONPATH", *_THREAD_VARIABLES

# The most that an output may differ from a peer's, over the peer's largest magnitude.
TOLERANCES = {"f32": 1e-3, "bf16": 0.1, "int8": 0.5}


@dataclass(frozen=True)
class Contender:
    """An engine at one setting. Of those that share a label, the fastest is reported."""

    engine: str
    precision: str = "f32"
    tuned: bool = False
    channels_last: bool = False
    # So many threads call it at once. With none, one caller has every core.
    callers: int = 0

    @property
    def label(self) -> str:
        precision = "" if self.precision == "f32" else f" {self.precision}"
        return ENGINES[self.engine] + precision + " tuned" * self.tuned


RECAFFE, CAFFE = Contender("recaffe"), Contender("caffe")


def pytorch_layouts(precision: str = "f32") -> list[Contender]:
    return [Contender("pytorch", precision, channels_last=last) for last in (False, True)]


def missing(engine: str) -> str:
    """Why an engine cannot run here, or nothing."""
    if engine == "caffe":
        found = (references.ORACLE / "bin" / "caffe").exists()
        return "" if found else f"it is not in {references.ORACLE}; set RECAFFE_ORACLE"
    return "" if all(map(find_spec, _PACKAGES[engine])) else 'run pip install ".[bench]"'


@dataclass
class Bench:
    files: Files
    engines: Sequence[str] = tuple(ENGINES)
    nets: Sequence[str] = nets.NAMES
    rounds: int | None = None
    seconds: float = 0.25
    threads: int | None = None
    tuned: bool = False
    failures: list[str] = field(default_factory=list)

    @property
    def workloads(self) -> list[str]:
        """Those of the chosen nets that have a training form, and that real Caffe can run."""
        return [name for name in self.nets if name not in FAMILY_NETS]

    def present(self, *contenders: Contender) -> list[Contender]:
        return [contender for contender in contenders if contender.engine in self.engines]

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """Record an engine's failure, and let the others go on."""
        try:
            yield
        except EngineError as error:
            self.fail(what, error)

    def fail(self, what: str, error: EngineError) -> None:
        self.failures.append(f"{what} failed: {error}")
        log.error(self.failures[-1])

    def host(self, contender: Contender, cache: str = "") -> Host:
        """Caches start empty in every run, so no earlier tuning reaches the untuned column."""
        environment = {key: value for key, value in os.environ.items() if key not in _UNSET}
        environment |= {"GLOG_logtostderr": "1", "GLOG_minloglevel": "0"}
        if self.threads:
            environment |= dict.fromkeys(_THREAD_VARIABLES, str(self.threads))
        if contender.engine == "caffe":
            tools = references.ORACLE / "bin"
            return Host(tools / "python", tools, environment)
        cache = cache or ("tuned" if contender.tuned else "untuned")
        environment["RECAFFE_CACHE"] = str(self.files.folder / f"cache-{cache}")
        return Host(Path(sys.executable), Path(sysconfig.get_path("scripts")), environment)

    def start(self, contender: Contender, job: Job, cache: str = "") -> Worker:
        """A worker that has run the job once."""
        files, host = self.files, self.host(contender, cache)
        keywords: dict[str, Any] = {"data": files.data(job)}
        if contender.precision != "f32":
            keywords["precision"] = contender.precision
        if contender.callers:
            keywords["callers"] = contender.callers
        if job.train:
            keywords["label"] = files.label(job)
        if contender.engine == "pytorch":
            factory = "pytorch:train"
            keywords |= {"job": vars(job), "sgd": SGD, "channels_last": contender.channels_last}
        elif contender.engine in ("openvino", "onnxruntime"):
            factory = f"runtimes:{contender.engine}"
            keywords["model"] = files.onnx(job.name)
            if contender.precision == "int8":
                keywords["model"] = self._quantized(host, job)
        elif job.train:
            factory = "pycaffe:train"
            keywords["solver"] = files.solver(job)
        else:
            factory = "loaded:infer" if job.name in FAMILY_NETS else "pycaffe:infer"
            keywords |= {"model": files.model(job), "weights": files.caffemodel(job.name)}
        if contender.precision == "int8" and contender.engine == "recaffe":
            keywords["calibration"] = output = files.path(job, "calibration")
            flags = ["--data", files.calibration_data(job), "--output", output]
            if not output.exists():
                run(host, "recaffe", "quantize", keywords["model"], keywords["weights"], *flags)
        if contender.tuned:
            flags = [f"--{k}={keywords[k]}" for k in ("precision", "calibration") if k in keywords]
            run(host, "recaffe", "tune", files.model(job), *flags)
        return Worker(host, f"benchmarks.engines.{factory}", keywords)

    def _quantized(self, host: Host, job: Job) -> Path:
        output = self.files.path(job, "int8.xml")
        if not output.exists():
            sources = self.files.onnx(job.name), self.files.calibration_data(job)
            run(host, host.python, "-m", "benchmarks.engines.runtimes", *sources, output)
        return output

    def race(
        self,
        what: str,
        contenders: Sequence[Contender],
        start: Callable[[Contender], Worker],
        *,
        rounds: int,
        seconds: float,
        compare: bool,
    ) -> dict[str, Worker]:
        """Start the contenders, `compare` results, and time them. Returns each label's best."""
        log.info(what)
        workers: dict[Contender, Worker] = {}
        with ExitStack() as stack:
            for contender in contenders:
                with self.attempt(f"{contender.label} ({what})"):
                    workers[contender] = stack.enter_context(start(contender))
            failed = disagreements(workers) if compare else {}
            for contender, worker in workers.items():
                # A peer's int8 may saturate. That is reported, and its time still stands.
                is_peers_int8 = contender.engine != "recaffe" and contender.precision == "int8"
                if is_peers_int8 and worker in failed:
                    self.fail(f"{contender.label} ({what})", failed.pop(worker))
            sound = [worker for worker in workers.values() if worker not in failed]
            failed |= alternate(sound, self.rounds or rounds, seconds)
        best: dict[str, Worker] = {}
        for contender, worker in workers.items():
            if worker in failed:
                self.fail(f"{contender.label} ({what})", failed[worker])
            elif worker.seconds <= best.get(contender.label, worker).seconds:
                best[contender.label] = worker
        return best

    def races(
        self, title: str, contenders: Sequence[Contender], jobs: Sequence[Job], rounds: int
    ) -> Iterator[tuple[Job, dict[str, Worker]]]:
        """A `race` for each job. On many cores several jobs start at once, before any is timed."""
        together = max(thread_count() // 2, 1)

        def start_all(job: Job) -> dict[Contender, Future[Worker]]:
            with ThreadPoolExecutor(1) as in_turn:
                return {each: in_turn.submit(self.start, each, job) for each in contenders}

        for first in range(0, len(jobs), together):
            group = jobs[first : first + together]
            with ThreadPoolExecutor(together) as threads:
                started = list(threads.map(start_all, group))
            with ExitStack() as stack:
                for future in [future for workers in started for future in workers.values()]:
                    if not future.exception():
                        stack.enter_context(future.result())
                for job, workers in zip(group, started, strict=True):
                    yield (
                        job,
                        self.race(
                            f"{title}: {job}",
                            contenders,
                            lambda each, workers=workers: workers[each].result(),
                            rounds=rounds,
                            seconds=self.seconds,
                            compare=not job.train,
                        ),
                    )

    @cached_property
    def peak_flops(self) -> float:
        """The fastest call of a large float32 matrix product, by any library that is installed."""
        size, host = 2048, self.host(RECAFFE)
        products: list[tuple[str, dict[str, Any]]] = [
            ("sgemm:product", {"library": name, "size": size})
            for name in filter(find_spec, ("numpy", "torch"))
        ]
        # The runtimes pack their weights beforehand, which brings them closer to the peak.
        for engine in ("openvino", "onnxruntime"):
            if not missing(engine):
                products.append((f"runtimes:{engine}", self.files.matrix_product(size)))
        with ExitStack() as stack:
            workers = [
                stack.enter_context(Worker(host, f"benchmarks.engines.{factory}", keywords))
                for factory, keywords in products
            ]
            alternate(workers, self.rounds or 5, self.seconds)
        return 2 * size**3 / min(min(times) for worker in workers for times in worker.rounds)


def disagreements(workers: Mapping[Contender, Worker]) -> dict[Worker, EngineError]:
    """Those whose first result is not the last one's, which suites make a peer."""
    wrong = {}
    for contender, worker in workers.items():
        judge = list(workers)[-1]
        result, expected = worker.first_result, workers[judge].first_result
        error = relative_error(result, expected) if result.shape == expected.shape else math.inf
        if error > max(TOLERANCES[contender.precision], TOLERANCES[judge.precision]):
            wrong[worker] = EngineError(f"its output is off {judge.label}'s by {error:.2g}")
    return wrong
