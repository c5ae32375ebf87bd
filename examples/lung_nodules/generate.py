"""Write generated volumes, not CT: balls among branching tubes that are just as bright.

OUT gets the folders train and test, and annotations.csv. Spacing, origin and direction vary, and
the files are .mhd and NIfTI by turns.
"""

from __future__ import annotations

import argparse
import csv
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scans import COLUMNS, Array

# Millimetres along z, y and x.
EXTENT = np.array([47, 94, 94])
LUNG, TISSUE, NOISE = -850, 0, 40
VESSELS = 10


def _paint_ball(solid: Array, spacing: Array, centre: Array, radii: Array) -> None:
    """Marks an ellipsoid, with an edge about a millimetre wide."""
    first = ((centre - radii - 1) / spacing).astype(int).clip(0, solid.shape)
    last = ((centre + radii + 1) / spacing + 1).astype(int).clip(first, solid.shape)
    box = tuple(map(slice, first, last))
    z, y, x = ((np.arange(first[i], last[i]) * spacing[i] - centre[i]) / radii[i] for i in range(3))
    reach = np.sqrt(z[:, None, None] ** 2 + y[:, None] ** 2 + x**2)
    solid[box] = np.maximum(solid[box], ((1 - reach) * radii.mean() + 0.5).clip(0, 1))


def _paint_vessels(solid: Array, spacing: Array, random: np.random.Generator) -> None:
    """Each runs both ways from a point, winding, thinning and forking until it leaves or fades."""
    tips = []
    for _ in range(VESSELS):
        start, way, radius = random.uniform(0, EXTENT), random.normal(size=3), random.uniform(1, 3)
        tips += [(start, way, radius), (start, -way, radius)]
    while tips:
        point, way, radius = tips.pop()
        while radius > 0.7 and ((point > -3) & (point < EXTENT + 3)).all():
            _paint_ball(solid, spacing, point, np.full(3, radius))
            way = way / np.linalg.norm(way) + random.normal(0, 0.12, 3)
            point, radius = point + way * radius * 0.8, radius * 0.985
            if random.random() < 0.04:
                tips.append((point, way + random.normal(0, 0.8, 3), radius * 0.7))


def generate(random: np.random.Generator) -> tuple[sitk.Image, list[list[float]]]:
    """A volume in Hounsfield units, and its nodules."""
    spacing = np.array([random.uniform(1, 2), *[random.uniform(0.7, 1)] * 2])
    solid = np.zeros((EXTENT / spacing).astype(int) + 1, np.float32)
    _paint_vessels(solid, spacing, random)
    balls: list[tuple[Array, float]] = []
    for _ in range(random.integers(5)):
        centre, diameter = random.uniform(6, EXTENT - 6), 5 * 4 ** random.random()
        if all(np.linalg.norm(centre - other) > 22 for other, _ in balls):
            _paint_ball(solid, spacing, centre, diameter / 2 * random.uniform(0.85, 1.15, 3))
            balls.append((centre, diameter))
    units = LUNG + (TISSUE - LUNG) * solid + NOISE * random.standard_normal(solid.shape, np.float32)
    image = sitk.GetImageFromArray(units.astype(np.int16))
    image.SetSpacing(spacing[::-1].tolist())
    image.SetOrigin(random.uniform(-200, 200, 3).tolist())
    image.SetDirection(np.diag([*[random.choice([-1.0, 1.0])] * 2, 1]).ravel().tolist())
    locate = image.TransformContinuousIndexToPhysicalPoint
    return image, [[*locate((centre / spacing)[::-1].tolist()), size] for centre, size in balls]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--train", type=int, default=32, help="volumes (default: %(default)s)")
    parser.add_argument("--test", type=int, default=24, help="volumes (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args(arguments)
    if flags.out.exists() and any(flags.out.iterdir()):
        parser.error(f"{flags.out} is not empty; choose a new folder")
    random, rows = np.random.default_rng(flags.seed), [COLUMNS]
    for part in ("train", "test"):
        (flags.out / part).mkdir(parents=True)
        for number in range(getattr(flags, part)):
            (image, nodules), series = generate(random), f"generated.{part}.{number}"
            sitk.WriteImage(image, flags.out / part / (series + (".mhd", ".nii")[number % 2]))
            rows += [[series, *(f"{value:.3f}" for value in nodule)] for nodule in nodules]
    with (flags.out / "annotations.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)


if __name__ == "__main__":
    main()
