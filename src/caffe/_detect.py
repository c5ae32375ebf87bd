"""Classify windows of images with `caffe.Detector`.

With --crop_mode=list, IN is a CSV file with the columns filename, ymin, xmin, ymax and xmax,
parted by commas, semicolons or tabs.
With selective_search, it lists image files. OUT is a .csv, or else pandas's HDF5.
"""

import argparse
import csv
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from caffe import _scripts
from caffe.detector import Detector
from recaffe.cli.flags import Parser, at_least
from recaffe.cli.main import run_script
from recaffe.errors import DataError, UsageError
from recaffe.formats.atomic import atomic_file
from recaffe.formats.datasets.lists import read_lines
from recaffe.formats.tables import as_text

_CORNERS = ["ymin", "xmin", "ymax", "xmax"]


def add_flags(parser: Parser) -> None:
    parser.add_argument("input_file", metavar="IN", help="the windows, or the images")
    parser.add_argument("output_file", metavar="OUT", help="the table to write")
    _scripts.add_flags(parser)
    parser.add_argument(
        "--crop_mode",
        choices=("list", "selective_search"),
        default="selective_search",
        help="where the windows come from",
    )
    parser.add_argument(
        "--context_pad", type=at_least(0), default=16, help="input pixels around a window"
    )


def run(flags: argparse.Namespace) -> None:
    write = _write_csv if flags.output_file.lower().endswith("csv") else _hdf5_writer()
    net = Detector(context_pad=flags.context_pad, **_scripts.net_keywords(flags))
    if flags.crop_mode == "list":
        found = net.detect_windows(_read_windows(flags.input_file).items())
    elif flags.input_file.lower().endswith("csv"):
        found = net.detect_selective_search(r["filename"] for _, r in _rows(flags.input_file, []))
    else:
        files = [line for _, line in read_lines(flags.input_file, "list of images")]
        found = net.detect_selective_search(files)
    with atomic_file(flags.output_file) as temporary:
        write(temporary, found)
    print(f"Saved the scores of {len(found)} window(s) in {flags.output_file}")


def _rows(path: str, columns: Sequence[str]) -> list[tuple[int, dict[str, str]]]:
    lines = dict(read_lines(path, "table of windows"))
    # No column's name holds one of these, so the first line shows which parts them.
    delimiter = max(",;\t", key=next(iter(lines.values()), "").count)
    reader = csv.DictReader(lines.values(), restval="", delimiter=delimiter, skipinitialspace=True)
    if missing := [
        name for name in ("filename", *columns) if name not in (reader.fieldnames or ())
    ]:
        raise DataError(f"{path}: its first line names no column {', '.join(missing)}.")
    numbers = list(lines)
    return [(numbers[reader.line_num - 1], row) for row in reader]


def _read_windows(path: str) -> dict[str, list[list[int]]]:
    windows: dict[str, list[list[int]]] = {}
    for number, row in _rows(path, _CORNERS):
        try:
            window = [int(float(row[name])) for name in _CORNERS]
        except (OverflowError, ValueError):
            raise DataError(f"{path}:{number}: {', '.join(_CORNERS)} must be numbers.") from None
        windows.setdefault(row["filename"], []).append(window)
    if not windows:
        raise DataError(f"{path} lists no windows.")
    return windows


def _write_csv(path: Any, found: Sequence[dict[str, Any]]) -> None:
    classes = found[0]["prediction"].size if found else 0
    with open(path, "w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["filename", *_CORNERS, *(f"class{index}" for index in range(classes))])
        table.writerows(
            [as_text(d["filename"]), *d["window"], *d["prediction"].flat] for d in found
        )


def _hdf5_writer() -> Any:
    try:
        import pandas
        import tables  # noqa: F401
    except ImportError:
        raise UsageError(
            "HDF5 output needs pandas: pip install pandas tables. Or end OUT in .csv."
        ) from None

    def write(path: Any, found: Sequence[dict[str, Any]]) -> None:
        rows = [[d["filename"], d["prediction"], *d["window"]] for d in found]
        table = pandas.DataFrame(rows, columns=["filename", "prediction", *_CORNERS])
        with warnings.catch_warnings():
            # A column of arrays is slow to store, but is what readers of this table expect.
            warnings.simplefilter("ignore", pandas.errors.PerformanceWarning)
            table.set_index("filename").to_hdf(path, key="df", mode="w")

    return write


def main() -> int:
    return run_script("detect.py", sys.modules[__name__], sys.argv[1:])
