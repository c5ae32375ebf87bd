"""The suites that time one training step or one forward pass of each net."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from benchmarks import nets
from benchmarks.bench import CAFFE, RECAFFE, Bench, Contender, pytorch_layouts
from benchmarks.files import Job
from benchmarks.report import Row, Table, megabytes, ratio


@dataclass(frozen=True)
class StepSuite:
    title: str
    ours: Contender
    peers: list[Contender]
    train: bool = False
    batch: int | None = None
    rounds: int = 3

    def __call__(self, bench: Bench) -> Iterator[Table]:
        tuned = [replace(self.ours, tuned=True)] if bench.tuned else []
        ours, peers = bench.present(self.ours, *tuned), bench.present(*self.peers)
        labels = _labels(ours + peers)
        if not labels:
            return
        times = Table(f"{self.title}: milliseconds (net, batch)", labels)
        memory = Table(f"{self.title}: peak memory of the process, MB", labels)
        shares = Table(
            f"{self.title}: direct convolution's arithmetic, as a percentage of the measured "
            f"float32 peak of {bench.peak_flops / 1e9:.0f} GFLOP/s",
            ["GFLOP", *labels],
        )
        jobs = [Job(name, self.train, self.batch) for name in bench.workloads]
        for job, workers in bench.races(self.title, ours + peers, jobs, self.rounds):
            row, flops, best = str(job), nets.flops(**vars(job)), workers.items()
            times.rows[row] = {label: 1e3 * worker.seconds for label, worker in best}
            memory.rows[row] = {label: megabytes(worker.peak_bytes) for label, worker in best}
            shares.rows[row] = {"GFLOP": flops / 1e9} | {
                label: 100 * flops / worker.seconds / bench.peak_flops for label, worker in best
            }
        yield times
        for label in _labels(ours) if peers else []:
            yield speedups(f"{self.title}: speed-up of {label}", times, label, _labels(peers))
        yield shares
        yield memory


def _labels(contenders: list[Contender]) -> list[str]:
    return list(dict.fromkeys(contender.label for contender in contenders))


def speedups(title: str, times: Table, ours: str, peers: list[str]) -> Table:
    """Each peer's time over ours. Where one peer has no time, the fastest is not known."""
    table = Table(title, peers + ["Fastest peer"] * (len(peers) > 1))
    for name, row in times.rows.items():
        ratios: Row = {peer: ratio(row.get(peer), row.get(ours)) for peer in peers}
        if len(peers) > 1 and all(ratios.values()):
            ratios["Fastest peer"] = min(filter(None, ratios.values()))
        table.rows[name] = ratios
    return table.with_summary()


_OPENVINO = Contender("openvino")
_RUNTIMES = [_OPENVINO, Contender("onnxruntime"), CAFFE]
_BF16 = Contender("recaffe", "bf16")

SUITES = {
    "train": StepSuite("Training step", RECAFFE, [*pytorch_layouts(), CAFFE], train=True),
    "infer": StepSuite("Inference", RECAFFE, _RUNTIMES, rounds=7),
    "infer32": StepSuite("Batched inference", RECAFFE, _RUNTIMES, batch=32),
    "train-bf16": StepSuite("Training step in bf16", _BF16, pytorch_layouts("bf16"), train=True),
    "infer-bf16": StepSuite("Inference in bf16", _BF16, [Contender("openvino", "bf16")], rounds=7),
    "infer-int8": StepSuite(
        "Inference in int8", Contender("recaffe", "int8"), [Contender("openvino", "int8")], rounds=7
    ),
}
