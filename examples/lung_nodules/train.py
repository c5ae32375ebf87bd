"""Train the detector on cubic crops. OUT gets deploy.prototxt and nodules.caffemodel."""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import model
import numpy as np
from scans import Array, cube, find_scans, read_scan, read_table

import caffe
from recaffe import DataError, RecaffeError

SOLVER = """
net: {net}
type: "Adam" base_lr: 0.01 momentum: 0.9 momentum2: 0.99 random_seed: {seed}
lr_policy: "poly" power: 0.7 max_iter: {iterations} display: 50 average_loss: 50
"""
# The rest of the crops are taken anywhere.
SHARE_WITH_NODULE = 0.75


def prepare(folder: Path, annotations: Path, scratch: Path) -> list[tuple[Array, Array]]:
    """Each scan's voxels, mapped from disk since a whole set outgrows memory, and its nodules."""
    listed, prepared = read_table(annotations), []
    for number, (series, path) in enumerate(find_scans(folder).items()):
        if (listed[series][:, 3] <= 0).any():
            raise DataError(f"{annotations}: {series} has a nodule with no diameter.")
        scan = read_scan(path)
        np.save(file := scratch / f"{number}.npy", scan.voxels)
        prepared.append((np.load(file, mmap_mode="r"), scan.to_voxels(listed[series])))
    if not any(len(nodules) for _, nodules in prepared):
        raise DataError(f"{annotations} lists no nodule in any volume of {folder}.")
    return prepared


def random_crop(
    scans: Sequence[tuple[Array, Array]], side: int, random: np.random.Generator
) -> tuple[Array, ...]:
    """A crop with its axes shuffled and flipped, followed by its labels, targets and matches."""
    wants_nodule = random.random() < SHARE_WITH_NODULE
    eligible = [scan for scan in scans if len(scan[1]) or not wants_nodule]
    voxels, nodules = eligible[random.integers(len(eligible))]
    centre = random.choice(nodules)[:3] if wants_nodule else random.uniform(0, voxels.shape)
    start = (centre - random.uniform(0.15, 0.85, 3) * side).astype(int)
    axes, flipped = random.permutation(3), random.random(3) < 0.5
    crop = np.flip(cube(voxels, start, side).transpose(axes), np.flatnonzero(flipped).tolist())
    places = (nodules[:, :3] - start)[:, axes]
    places = np.where(flipped, side - 1 - places, places)
    return crop[None], *model.encode(np.column_stack([places, nodules[:, 3]]), side)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("scans", type=Path, help="a folder of .mhd or NIfTI volumes")
    add("annotations", type=Path, help="a CSV in the form of LUNA16's annotations.csv")
    add("out", type=Path)
    add("--iterations", type=int, default=100, help="default: %(default)s")
    add("--batch", type=int, default=8, help="default: %(default)s")
    add("--crop", type=int, default=32, help="millimetres, a multiple of 16 (default: %(default)s)")
    add("--width", type=int, default=8, help="the first layer's channels (default: %(default)s)")
    add("--seed", type=int, default=0)
    flags = parser.parse_args(arguments)
    if min(flags.iterations, flags.batch, flags.crop, flags.width) < 1:
        parser.error("--iterations, --batch, --crop and --width must be 1 or more")
    if flags.crop % model.SIDE_MULTIPLE:
        parser.error(f"--crop must be a multiple of {model.SIDE_MULTIPLE}")

    out, random = flags.out, np.random.default_rng(flags.seed)
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out) as scratch:
        scans = prepare(flags.scans, flags.annotations, Path(scratch))
        for name, batch in (("train", flags.batch), ("deploy", 1)):
            text = model.definition(batch, flags.crop, flags.width, training=name == "train")
            (out / f"{name}.prototxt").write_text(text)
        quoted = json.dumps((out / "train.prototxt").as_posix(), ensure_ascii=False)
        (out / "solver.prototxt").write_text(SOLVER.format(net=quoted, **vars(flags)), "utf-8")
        solver = caffe.get_solver(out / "solver.prototxt")
        for _ in range(flags.iterations):
            crops = [random_crop(scans, flags.crop, random) for _ in range(flags.batch)]
            for index, name in enumerate(("data", "labels", "targets", "matched")):
                solver.net.blobs[name].data[...] = [crop[index] for crop in crops]
            solver.step(1)
        solver.net.save(out / "nodules.caffemodel")
        # Windows cannot remove files that are still mapped.
        del scans


if __name__ == "__main__":
    try:
        main()
    except RecaffeError as error:
        sys.exit(str(error))
