"""Rows of HDF5 datasets, streamed: no file is ever loaded whole."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe.data.sampling import Order, Samples
from recaffe.data.source import Batch, Loader, Schedule, Spread
from recaffe.errors import DataError, FileError
from recaffe.formats.atomic import atomic_file
from recaffe.formats.datasets.lists import read_lines
from recaffe.formats.files import locate, reading

_SLAB_BYTES = 256 << 10
_JOB_BYTES = 4 << 20
# Shuffled rows touch every compressed chunk, so more of them are collected on each pass.
_SHUFFLED_JOB_BYTES = 32 << 20


class Hdf5Loader(Loader):
    """Batches of one float32 array for each of `datasets`, from the files in the list `source`.

    Shuffling permutes the files, and the rows within each.
    """

    def __init__(self, source: Path, datasets: Sequence[str], shuffle: bool = False) -> None:
        self._datasets, self._shuffle = list(datasets), shuffle
        self.files = _listed_files(source)
        shapes = [self._shapes(file) for file in self.files]
        self._row_shapes = [shape[1:] for shape in shapes[0]]
        for file, found in zip(self.files, shapes, strict=True):
            for name, shape, expected in zip(datasets, found, self._row_shapes, strict=True):
                if shape[1:] != expected:
                    raise DataError(
                        f"Rows of {name!r} have shape {expected} in {self.files[0]}, but "
                        f"{shape[1:]} in {file}. All the files in {source} must agree."
                    )
        counts = [found[0][0] for found in shapes]
        if not sum(counts):
            raise DataError(f"The files in {source} have no rows.")
        self._starts = np.cumsum([0, *counts])
        self._order = Order(counts, shuffle)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def layout(self, batch_size: int) -> list[tuple[tuple[int, ...], str]]:
        return [((batch_size, *shape), "float32") for shape in self._row_shapes]

    def schedule(self, batch_size: int) -> Schedule:
        batch_bytes = 4 * batch_size * max(1, sum(map(math.prod, self._row_shapes)))
        job_bytes = _SHUFFLED_JOB_BYTES if self._shuffle else _JOB_BYTES
        return Schedule(batches=min(max(job_bytes // batch_bytes, 1), 256), ahead=1)

    def load(self, samples: Samples, spread: Spread) -> Batch:
        records = self._order.records(samples)
        arrays = tuple(np.empty((len(records), *shape), np.float32) for shape in self._row_shapes)
        by_record = np.argsort(records)
        owners = np.searchsorted(self._starts, records[by_record], side="right") - 1
        for owner, places in _runs(owners, by_record):
            with _open(self.files[owner]) as file:
                for name, array in zip(self._datasets, arrays, strict=True):
                    _read_rows(file[name], records[places] - self._starts[owner], array, places)
        return arrays

    def _shapes(self, path: Path) -> list[tuple[int, ...]]:
        import h5py

        shapes = []
        with _open(path) as file:
            for name in self._datasets:
                dataset = file.get(name)
                if not isinstance(dataset, h5py.Dataset):
                    raise DataError(
                        f"{path} has no dataset {name!r}, only {sorted(file)}. "
                        "Name the layer's tops after the datasets."
                    )
                if dataset.dtype.kind not in "biuf" or not dataset.shape:
                    raise DataError(f"{path}: the dataset {name!r} is not rows of numbers.")
                shapes.append(dataset.shape)
                if shapes[-1][0] != shapes[0][0]:
                    raise DataError(
                        f"{path}: {self._datasets[0]!r} has shape {shapes[0]} but {name!r} has "
                        f"{shapes[-1]}. Their first axes, the rows, must be equal."
                    )
        return shapes


class Hdf5Writer:
    """Appends rows to datasets. The file is replaced by the first rows, and closed after each."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.rows = 0  # Set it, and writing goes on from that row of the existing file.

    def append(self, arrays: Mapping[str, NDArray[np.float32]]) -> None:
        import h5py

        if not self.rows or not Path(self.path).exists():
            self.rows = 0
            with atomic_file(self.path) as temporary, h5py.File(temporary, "w") as file:
                for name, array in arrays.items():
                    row = array.shape[1:]
                    file.create_dataset(name, (0, *row), np.float32, maxshape=(None, *row))
        with _open(Path(self.path), "r+") as file:
            for name, array in arrays.items():
                if file[name].shape[1:] != array.shape[1:]:
                    raise DataError(
                        f"{self.path}: cannot add rows of shape {array.shape[1:]} to {name!r}, "
                        f"whose rows are {file[name].shape[1:]}."
                    )
            for name, array in arrays.items():
                file[name].resize(self.rows + len(array), axis=0)
                file[name][self.rows :] = array
        self.rows += len(array)


def _listed_files(source: Path) -> list[Path]:
    with reading(source, "list of HDF5 files"), open(source, "rb") as file:
        if file.read(4) == b"\x89HDF":
            raise FileError(
                f"{source} is an HDF5 file, but source names a text file that lists them. "
                "Write this path into one, and name that."
            )
    files = []
    for number, line in read_lines(source, "list of HDF5 files"):
        # Caffe splits at any space. A name with spaces is taken whole if that finds it.
        spaced = os.path.exists(line) or os.path.exists(source.parent / line)
        for name in [line] if spaced else line.split():
            try:
                found = name if os.path.exists(name) else name.replace("\\", "/")
                files.append(locate(found, source, "HDF5 file"))
            except FileError as error:
                raise FileError(f"{source}:{number}: {error}") from None
    if not files:
        raise DataError(f"{source} lists no HDF5 files. Give one path a line.")
    return files


@contextmanager
def _open(path: Path, mode: str = "r") -> Iterator[Any]:
    import h5py

    try:
        with h5py.File(path, mode) as file:
            yield file
    except (OSError, KeyError, IndexError) as error:
        verb = "read" if mode == "r" else "write"
        raise FileError(f"{path}: cannot {verb} it as HDF5: {error}") from None


def _runs(
    keys: NDArray[np.int64], values: NDArray[np.int64]
) -> Iterator[tuple[int, NDArray[np.int64]]]:
    """Each of the sorted `keys`, once, with the values beside it."""
    distinct, starts = np.unique(keys, return_index=True)
    return zip(distinct.tolist(), np.split(values, starts[1:]), strict=True)


def _read_rows(
    dataset: Any, rows: NDArray[np.int64], into: NDArray[np.float32], places: NDArray[np.int64]
) -> None:
    """`into[places] = dataset[rows]` for sorted rows, reading no chunk twice."""
    chunk = dataset.chunks[0] if dataset.chunks else 1
    row_bytes = max(1, math.prod(dataset.shape[1:]) * dataset.dtype.itemsize)
    slab = max(1, _SLAB_BYTES // (chunk * row_bytes)) * chunk
    slab = min(slab, max(1, _SHUFFLED_JOB_BYTES // row_bytes))
    for _, members in _runs(rows // slab, np.arange(len(rows))):
        wanted = rows[members]
        first, last = int(wanted[0]), int(wanted[-1])
        into[places[members]] = dataset[first : last + 1][wanted - first]
