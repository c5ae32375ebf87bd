"""Scan whole volumes in tiles, and write the candidates in the form that LUNA16 scores."""

from __future__ import annotations

import argparse
import csv
import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import model
import numpy as np
from scans import COLUMNS, Array, cube, find_scans, read_scan

import caffe
from recaffe import RecaffeError

LEAST_LOGIT = -4
MOST_CANDIDATES = 100


def scan_tiles(
    predict: Callable[[Array], Mapping[str, Array]], voxels: Array, tile: int, margin: int
) -> Array:
    """Rows of (z, y, x, diameter, probability), best first. A tile's margin is only context."""
    core, found = tile - 2 * margin, []
    kept = slice(margin // model.STRIDE, (margin + core) // model.STRIDE)
    for corner in itertools.product(*[range(0, size, core) for size in voxels.shape]):
        outputs = predict(cube(voxels, np.subtract(corner, margin), tile)[None, None])
        logits, offsets = (outputs[name][0, :, kept, kept, kept] for name in ("logits", "offsets"))
        found.append(model.decode(logits, offsets, LEAST_LOGIT) + np.pad(corner, (0, 2)))
    rows = np.concatenate(found)
    rows, best = rows[np.argsort(-rows[:, 4], kind="stable")], []
    while len(rows) and len(best) < MOST_CANDIDATES:
        best.append(first := rows[0])
        rest = rows[1:]
        rows = rest[np.linalg.norm(rest[:, :3] - first[:3], axis=1) > (rest[:, 3] + first[3]) / 2]
    return np.reshape(best, (-1, 5))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("trained", type=Path, help="the folder that train.py wrote")
    add("scans", type=Path, help="a folder of .mhd or NIfTI volumes")
    add("candidates", type=Path, help="the CSV to write")
    add("--tile", type=int, default=64, help="millimetres, a multiple of 16 (default: %(default)s)")
    add("--margin", type=int, default=8, help="a multiple of 4 (default: %(default)s)")
    flags = parser.parse_args(arguments)
    tile, margin = flags.tile, flags.margin
    if tile % model.SIDE_MULTIPLE or margin % model.STRIDE or not 0 <= 2 * margin < tile:
        parser.error("--tile must be a multiple of 16, and --margin one of 4 below half of it")

    weights = flags.trained / "nodules.caffemodel"
    net = caffe.Net(flags.trained / "deploy.prototxt", caffe.TEST, weights=weights)
    net.blobs["data"].reshape(1, 1, tile, tile, tile)
    rows = [[*COLUMNS, "probability"]]
    for series, path in find_scans(flags.scans).items():
        scan = read_scan(path)
        found = scan_tiles(lambda data: net.forward(data=data), scan.voxels, tile, margin)
        rows += [[series, *row] for row in scan.to_world(found).tolist()]
    with flags.candidates.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


if __name__ == "__main__":
    try:
        main()
    except RecaffeError as error:
        sys.exit(str(error))
