"""Cut the shipped sample from Fashion-MNIST: `python -m recaffe.demo.make_sample FOLDER`."""

from __future__ import annotations

import gzip
import struct
import sys
from pathlib import Path

from recaffe.demo.datasets import FILES, SAMPLE, find
from recaffe.formats.datasets import idx

# The first images of the training set, and of the test set.
COUNTS = 2400, 1000


def make_sample(full: Path, target: Path = SAMPLE) -> None:
    paths = find(full)
    arrays = [
        array[:count]
        for count, pair in zip(COUNTS, (paths[:2], paths[2:]), strict=True)
        for array in idx.read_pair(*pair)
    ]
    for name, array in zip(FILES, arrays, strict=True):
        header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        (target / f"{name}.gz").write_bytes(gzip.compress(header + array.tobytes(), mtime=0))


if __name__ == "__main__":
    make_sample(Path(sys.argv[1]))
