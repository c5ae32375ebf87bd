"""Choosing the tile of a product, and into how many parts its sum is cut."""

from __future__ import annotations

from typing import NamedTuple

from recaffe.backends.gpu.kernel import ceil_div

# The bytes of terms that a tile takes at a time.
BLOCK_BYTES = 128


class Sizes(NamedTuple):
    """The sizes of `batch` products, each of (rows, terms) and (terms, columns)."""

    batch: int
    rows: int
    columns: int
    terms: int
    item_size: int

    @property
    def blocks(self) -> int:
        return ceil_div(self.terms * self.item_size, BLOCK_BYTES)


class Tiling(NamedTuple):
    rows: int
    columns: int
    stages: int
    # How many groups share a multiprocessor.
    residents: int
    parts: int = 1

    def tiles(self, sizes: Sizes) -> int:
        across, down = ceil_div(sizes.columns, self.columns), ceil_div(sizes.rows, self.rows)
        return sizes.batch * self.parts * across * down


# Microseconds of a busy multiprocessor of an H100, for a block and for an epilogue.
_SPLIT = {
    Tiling(128, 128, 4, 1): (1.08, 1.4),
    Tiling(128, 64, 3, 2): (0.68, 0.55),
    Tiling(64, 64, 4, 2): (0.385, 0.3),
}
_DIRECT = {
    Tiling(128, 128, 3, 2): (0.5, 2.4),
    Tiling(128, 64, 3, 3): (0.32, 1.1),
    Tiling(64, 64, 3, 4): (0.18, 0.45),
    Tiling(128, 32, 3, 3): (0.24, 0.5),
}
# A group that is alone waits for memory instead.
_LEAST_BLOCK_MICROSECONDS = 0.5
_LAUNCH_MICROSECONDS = 3.0
_BYTES_A_MICROSECOND = 2.7e6
_MOST_PARTS = 264
# With fewer multiplications, or fewer rows, cuBLAS's kernels are as fast without tensor cores.
_LEAST_WORTH_SPLITTING, _LEAST_ROWS = 1 << 23, 16


def tilings(sizes: Sizes, units: int) -> list[Tiling]:
    """Each shape of tile with its best number of parts. The likeliest to be fastest comes first."""
    costs = _SPLIT if sizes.item_size == 4 else _DIRECT

    def microseconds(tiling: Tiling) -> float:
        block, epilogue = costs[tiling._replace(parts=1)]
        turns, blocks = ceil_div(tiling.tiles(sizes), units), ceil_div(sizes.blocks, tiling.parts)
        time = blocks * max(turns * block, _LEAST_BLOCK_MICROSECONDS) + turns * epilogue
        partials = 2 * 4 * tiling.parts * sizes.batch * sizes.rows * sizes.columns
        return time + (tiling.parts > 1) * (_LAUNCH_MICROSECONDS + partials / _BYTES_A_MICROSECOND)

    def best(shape: Tiling) -> Tiling:
        most = min(ceil_div(4 * units, shape.tiles(sizes)), sizes.blocks, _MOST_PARTS)
        return min((shape._replace(parts=n + 1) for n in range(most)), key=microseconds)

    return sorted(map(best, costs), key=microseconds)


def is_worth_splitting(sizes: Sizes) -> bool:
    """Whether float32 is faster here than through cuBLAS."""
    work = sizes.batch * sizes.rows * sizes.columns * sizes.terms
    return work >= _LEAST_WORTH_SPLITTING and sizes.rows >= _LEAST_ROWS
