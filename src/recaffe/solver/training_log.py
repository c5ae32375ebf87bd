"""Reading the log of a training run, ours or Caffe's."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime

from recaffe.errors import FileError
from recaffe.formats.files import PathLike, read_text

# The columns of every row, before those of the net's outputs.
COLUMNS = ("NumIters", "Seconds", "LearningRate")
Row = dict[str, float]

_NUMBER = r"[-+]?(?:nan|inf|(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)"
_LINE = re.compile(r"[IWEF](?:\d{4})?(\d{4} \d\d:\d\d:\d\d\.\d{1,6}) +\d+ [^\]\n]+\] +([^\r\n]*)")
_ITERATION = re.compile(r"Iteration (\d+)")
_TESTING = re.compile(r"Testing net \(#(\d+)\)")
_HEADLINE = re.compile(rf"\b(loss|lr) = ({_NUMBER})")
_OUTPUT = re.compile(rf"(Train|Test) net output #\d+: (.+?) = ({_NUMBER})")


@dataclass
class TrainingLog:
    train: list[Row] = field(default_factory=list)
    test: list[Row] = field(default_factory=list)
    # The smoothed loss and the learning rate, by iteration.
    losses: dict[int, float] = field(default_factory=dict)
    rates: dict[int, float] = field(default_factory=dict)


def read_log(path: PathLike) -> TrainingLog:
    """Parse a training log, ours or Caffe's, into rows.

    An output's later elements are `NAME[1]`..., and those of later test nets `NAME#1`...
    """
    lines = _LINE.findall(read_text(path, "log"))
    log, clock = TrainingLog(), _Clock(any(stamp.startswith("0229") for stamp, _ in lines))
    iteration, test_net = -1, ""
    # The rows being filled, and how often each name has come in them.
    rows: dict[str, tuple[Row, Counter[str]]] = {}
    for stamp, text in lines:
        if text.startswith("Solving"):
            clock.seconds(stamp)
            rows.clear()
        elif found := _ITERATION.match(text):
            if iteration != int(found[1]):
                rows.clear()
            iteration = int(found[1])
            clock.seconds(stamp)
            if found := _TESTING.search(text):
                test_net = f"#{found[1]}" if int(found[1]) else ""
            elif found := _HEADLINE.search(text):
                (log.losses if found[1] == "loss" else log.rates)[iteration] = float(found[2])
        elif iteration >= 0 and (found := _OUTPUT.match(text)):
            kind, name, value = found.groups()
            if kind not in rows:
                start = float(iteration), clock.seconds(stamp), float("nan")
                rows[kind] = dict(zip(COLUMNS, start, strict=True)), Counter(COLUMNS)
                (log.train if kind == "Train" else log.test).append(rows[kind][0])
            row, seen = rows[kind]
            name += test_net if kind == "Test" else ""
            row[f"{name}[{seen[name]}]" if seen[name] else name] = float(value)
            seen[name] += 1
    if iteration < 0:
        raise FileError(
            f"{path} holds no iterations of training. The log goes to standard error: save it "
            "with `caffe train ... 2>&1 | tee LOG`."
        )
    # A rate is logged after its iteration's outputs, and not at all for the last test.
    if known := sorted(log.rates):
        for row in log.train + log.test:
            row["LearningRate"] = log.rates[known[max(bisect_right(known, row["NumIters"]) - 1, 0)]]
    return log


class _Clock:
    """Seconds since the first stamp that it is given. Stamps have no year."""

    def __init__(self, has_leap_day: bool) -> None:
        self._year = 2000 if has_leap_day else 2001
        self._last: datetime | None = None
        self._seconds = 0.0

    def seconds(self, stamp: str) -> float:
        try:
            now = datetime.strptime(f"{self._year}{stamp}", "%Y%m%d %H:%M:%S.%f")
        except ValueError:  # Two writers tore the line.
            return self._seconds
        last = self._last or now
        if (last - now).days > 180:
            last = datetime(self._year, 1, 1) - (datetime(self._year + 1, 1, 1) - last)
        self._last, self._seconds = now, round(self._seconds + (now - last).total_seconds(), 6)
        return self._seconds
