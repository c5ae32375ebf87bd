"""CT volumes and LUNA16's annotations. A nodule is (x, y, z, diameter), in millimetres."""

from __future__ import annotations

import csv
import itertools
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from recaffe import DataError, FileError, read_lines

Array = NDArray[Any]

SUFFIXES = (".mhd", ".mha", ".nii", ".nii.gz")
COLUMNS = ["seriesuid", "coordX", "coordY", "coordZ", "diameter_mm"]
# The Hounsfield units that become 0 and 255.
WINDOW = -1200, 600


class Scan(NamedTuple):
    """Cubes of one millimetre, in the order (z, y, x), and the (x, y, z) of the first."""

    voxels: NDArray[np.uint8]
    origin: Array

    def to_voxels(self, nodules: Array) -> Array:
        return np.column_stack([(nodules[:, :3] - self.origin)[:, ::-1], nodules[:, 3:]])

    def to_world(self, nodules: Array) -> Array:
        return np.column_stack([nodules[:, 2::-1] + self.origin, nodules[:, 3:]])


def find_scans(folder: Path) -> dict[str, Path]:
    """The volumes in a folder and its subfolders, by their series' names."""
    found: dict[str, Path] = {}
    for path, suffix in itertools.product(sorted(folder.rglob("[!.]*")), SUFFIXES):
        if path.name.lower().endswith(suffix):
            first = found.setdefault(path.name[: -len(suffix)], path)
            if first != path:
                raise FileError(f"{first} and {path} are the same series; keep only one.")
    if not found:
        raise FileError(f"{folder}: there are no volumes ({', '.join(SUFFIXES)}) here.")
    return found


def read_scan(path: Path) -> Scan:
    """Resampled along the world's axes, whatever the file's spacing and direction."""
    try:
        image = sitk.ReadImage(path, sitk.sitkFloat32)
    except RuntimeError as error:
        raise FileError(f"{path}: cannot read it: {str(error).strip().splitlines()[-1]}") from None
    if image.GetDimension() != 3:
        raise DataError(f"{path} has {image.GetDimension()} axes, but a volume has 3.")
    corners = itertools.product(*[(0, count - 1) for count in image.GetSize()])
    points = np.array([image.TransformIndexToPhysicalPoint(corner) for corner in corners])
    origin, size = points.min(0), np.ptp(points, axis=0).round().astype(int) + 1
    image = sitk.Resample(
        image, size.tolist(), outputOrigin=origin.tolist(), defaultPixelValue=WINDOW[0]
    )
    shades = sitk.GetArrayFromImage(sitk.IntensityWindowing(image, *WINDOW, 0, 255))
    return Scan(np.rint(shades).astype(np.uint8), origin)


def read_table(path: Path, last: str = "diameter_mm") -> defaultdict[str, Array]:
    """Each series' rows of x, y, z and the column `last`. One that is not listed has none."""
    columns = [*COLUMNS[:4], last]
    lines = [(n, next(csv.reader([line]))) for n, line in read_lines(path, "CSV")]
    heading = [name.strip() for name in lines[0][1]] if lines else []
    if not set(columns) <= set(heading):
        raise DataError(f"{path}: the first line must name the columns {','.join(columns)}.")
    nodules: defaultdict[str, Array] = defaultdict(lambda: np.empty((0, 4)))
    for number, cells in lines[1:]:
        try:
            series, *numbers = (cells[heading.index(name)].strip() for name in columns)
            nodule = np.asarray_chkfinite(numbers, float)
        except (IndexError, ValueError):
            raise DataError(f"{path}:{number}: expected a series and four numbers.") from None
        nodules[series] = np.vstack([nodules[series], nodule])
    return nodules


def cube(voxels: NDArray[np.uint8], start: Array, side: int) -> NDArray[np.float32]:
    """What the net sees of a cube, which may reach outside the volume: values from -1 to 1."""
    stop = start + side
    inside = voxels[tuple(map(slice, start.clip(0), stop.clip(0)))]
    before = (-start).clip(0, side)
    margins = np.column_stack([before, side - before - inside.shape])
    return np.pad(inside, margins).astype(np.float32) / 128 - 1
