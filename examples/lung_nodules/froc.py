"""Score candidates as LUNA16 does: the mean sensitivity at 1/8 to 8 false positives a scan."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from scans import Array, find_scans, read_table

from recaffe import DataError, RecaffeError

RATES = 2.0 ** np.arange(-3, 4)
# LUNA16 lists some excluded findings without a size, and gives them this one.
USUAL_DIAMETER = 10


def _within(candidates: Array, nodules: Array) -> Array:
    radii = np.where(nodules[:, 3] > 0, nodules[:, 3], USUAL_DIAMETER) / 2
    return np.linalg.norm(candidates[:, None, :3] - nodules[:, :3], axis=2) < radii


def sensitivities(scans: Iterable[tuple[Array, Array, Array]]) -> Array:
    """At each of RATES, from each scan's (x, y, z, probability), nodules and excluded findings.

    A candidate inside a nodule finds it. One inside an excluded finding counts for nothing.
    """
    hits: list[float] = []
    alarms: list[Array] = []
    for candidates, nodules, excluded in scans:
        inside, chances = _within(candidates, nodules), candidates[:, 3]
        hits += np.where(inside, chances[:, None], -np.inf).max(0, initial=-np.inf).tolist()
        alarms.append(chances[~inside.any(1) & ~_within(candidates, excluded).any(1)])
    if not hits:
        raise DataError("The annotations list no nodule in these scans, so there is no FROC.")
    false = np.append(np.sort(np.concatenate(alarms))[::-1], -np.inf)
    # A nodule counts if it outscores the first false positive that is over the allowance.
    bars = false[np.minimum((RATES * len(alarms)).astype(int), len(false) - 1)]
    return (np.array(hits) > bars[:, None]).mean(1)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("scans", type=Path, help="the folder that was scanned")
    add("annotations", type=Path, help="a CSV in the form of LUNA16's annotations.csv")
    add("candidates", type=Path, help="the CSV that detect.py wrote")
    add("--excluded", type=Path, help="LUNA16's annotations_excluded.csv")
    flags = parser.parse_args(arguments)
    series = find_scans(flags.scans)
    found, nodules = read_table(flags.candidates, "probability"), read_table(flags.annotations)
    excluded = read_table(flags.excluded) if flags.excluded else {}
    none = np.empty((0, 4))
    shares = sensitivities(
        (found[name], nodules[name], excluded.get(name, none)) for name in series
    )
    print(f"{sum(len(nodules[name]) for name in series)} nodules in {len(series)} scans")
    for rate, share in zip(RATES, shares, strict=True):
        print(f"{rate:5g} false positives a scan: sensitivity {share:.3f}")
    print(f"FROC {shares.mean():.3f}")


if __name__ == "__main__":
    try:
        main()
    except RecaffeError as error:
        sys.exit(str(error))
