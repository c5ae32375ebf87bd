"""The suites that time nets of other families through `recaffe.load`, untuned."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

import numpy as np

from benchmarks import nets
from benchmarks.bench import Bench, Contender
from benchmarks.engines.callers import CALLS_A_CALLER
from benchmarks.family_nets import FITTED, HELD_OUT, PEAK
from benchmarks.files import Job
from benchmarks.report import Row, Table, ratio
from recaffe.cores import thread_count

_WEIGHT_BYTES = {"f32": 4, "bf16": 2, "int8": 1}
_STREAMED_BYTES = 512 << 20


@dataclass(frozen=True)
class FamilySuite:
    precision: str
    # Whether there is a caller for each core, or one caller with all of them.
    is_concurrent: bool

    def __call__(self, bench: Bench) -> Iterator[Table]:
        cores = bench.threads or thread_count()
        callers = cores if self.is_concurrent else 0
        engines = ["recaffe", "openvino", *["onnxruntime"] * (self.precision == "f32")]
        contenders = bench.present(
            *(Contender(e, self.precision, callers=callers) for e in engines)
        )
        labels = [contender.label for contender in contenders]
        if self.precision == "int8":
            # Two engines that both round cannot show which of them is wrong.
            contenders += bench.present(Contender("openvino"))
        title = f"{self.precision}, " + (f"{callers} callers" if callers else "batch 1")

        jobs = [
            Job(name, False) for name in (PEAK, *HELD_OUT, *FITTED) if name in (PEAK, *bench.nets)
        ]
        calls = callers * CALLS_A_CALLER or 1
        seconds = {
            job.name: {label: best[label].seconds / calls for label in labels if label in best}
            for job, best in bench.races(title, contenders, jobs, rounds=5)
        }
        peak = nets.flops(PEAK, False) / min(seconds[PEAK].values(), default=math.inf)
        bandwidth = memory_bandwidth(cores)
        peaks = f"peaks {peak / 1e9:,.0f} GFLOP/s and {bandwidth / 1e9:.0f} GB/s"
        for group, names in (("Held out", HELD_OUT), ("Fitted", FITTED)):
            columns = [*labels, "Ratio", "Arithmetic, %", "Memory, %"]
            table = Table(f"{group}, {title}: milliseconds an image ({peaks})", columns)
            for name in [name for name in names if name in bench.nets]:
                times = seconds[name]
                ours, peers = times.get(labels[0]), [times.get(label, 0) for label in labels[1:]]
                row: Row = {label: 1e3 * value for label, value in times.items()}
                row["Ratio"] = ratio(min(peers, default=0), ours)
                row["Arithmetic, %"] = ratio(ratio(100 * nets.flops(name, False), peak), ours)
                row["Memory, %"] = ratio(
                    100 * least_traffic(name, self.precision) / bandwidth, ours
                )
                table.rows[name] = row
            if table.rows:
                yield table.with_summary()


def least_traffic(name: str, precision: str) -> int:
    """The bytes of the weights and the input, which no fusion can save."""
    layers = nets.layers(name, False)
    weights = sum(math.prod(shape) for layer in layers for shape in layer.parameters)
    return weights * _WEIGHT_BYTES[precision] + 4 * math.prod(layers[0].shape)


@cache
def memory_bandwidth(cores: int) -> float:
    """The most bytes a second that so many threads read, of an array that no cache holds."""
    parts, times = np.array_split(np.ones(_STREAMED_BYTES // 4, np.int32), cores), []
    with ThreadPoolExecutor(cores) as threads:
        for _ in range(5):
            started = time.perf_counter()
            list(threads.map(np.max, parts))
            times.append(time.perf_counter() - started)
    return _STREAMED_BYTES / min(times)


SUITES = {
    f"{name}{suffix}": FamilySuite(precision, is_concurrent=name == "callers")
    for name in ("families", "callers")
    for precision, suffix in (("f32", ""), ("bf16", "-bf16"), ("int8", "-int8"))
}
