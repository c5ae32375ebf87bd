"""What weights and solver states in HDF5 share: opening, creating, and numbered arrays."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from recaffe.errors import FileError
from recaffe.formats.caffe import binary
from recaffe.formats.caffe.wire import Chunks
from recaffe.formats.files import PathLike

_MARKERS = {binary.WEIGHTS: "data", binary.STATE: "history"}


@contextmanager
def open_file(path: PathLike, what: str) -> Iterator[Any]:
    """An h5py file that holds `binary.WEIGHTS` or `binary.STATE`."""
    import h5py

    try:
        with h5py.File(path, "r") as file:
            kinds = [k for k, name in _MARKERS.items() if isinstance(file.get(name), h5py.Group)]
            if what not in kinds:
                raise binary.wrong_kind(path, what, kinds[0] if kinds else "file of HDF5 data")
            yield file
    except FileError:
        raise
    except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise FileError(
            f"{path}: cannot read the {what}: it is truncated or damaged (HDF5 says: {error})."
        ) from None


def encode_file(fill: Callable[[Any], None]) -> Chunks:
    """The bytes of an h5py file that `fill` has written to."""
    import h5py

    # Built in memory, because the HDF5 library cannot be relied on to survive a full disk.
    image = io.BytesIO()
    with h5py.File(image, "w") as file:
        fill(file)
    return [image.getbuffer()]


def read_numbered(group: Any) -> dict[int, NDArray[np.float32]]:
    """The datasets named 0, 1, 2... in a group, in that order."""
    import h5py

    names = [n for n in group if n.isdecimal() and isinstance(group[n], h5py.Dataset)]
    return {int(n): np.asarray(group[n][()], np.float32) for n in sorted(names, key=int)}


def write_numbered(group: Any, arrays: Sequence[ArrayLike]) -> None:
    for index, array in enumerate(arrays):
        group[str(index)] = np.asarray(array, np.float32)
