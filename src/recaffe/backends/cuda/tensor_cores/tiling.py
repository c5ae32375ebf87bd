"""Choosing the tile of a product, and into how many parts its sum is cut.

Costs are in microseconds. They were fitted on Hopper cards, to the layers of four ImageNet nets.
"""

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
    # The epilogue's operands of full size, its others, and its sums by column.
    streams: int = 0
    vectors: int = 0
    sums: int = 0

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


# A busy multiprocessor's time for a block, and for a bare epilogue.
_SPLIT = {
    Tiling(128, 128, 4, 1): (1.02, 0.86),
    Tiling(128, 64, 3, 2): (0.71, 0.25),
    Tiling(64, 64, 4, 2): (0.4, 0.17),
}
_DIRECT = {
    Tiling(128, 128, 3, 2): (0.52, 0.77),
    Tiling(128, 64, 3, 3): (0.34, 0.51),
    Tiling(64, 128, 3, 3): (0.31, 0.33),
    Tiling(64, 64, 3, 4): (0.2, 0.16),
    Tiling(128, 32, 3, 3): (0.27, 0.21),
}
# These need Hopper's shared memory.
_ROOMY = {
    Tiling(128, 256, 4, 1): (0.73, 1.75),
    Tiling(128, 192, 5, 1): (0.62, 1.1),
    Tiling(128, 96, 4, 2): (0.44, 0.46),
    Tiling(128, 64, 4, 2): (0.38, 0.32),
    Tiling(64, 128, 4, 2): (0.29, 0.38),
}
# A group that is alone waits for memory instead: in a block, and for each column of its epilogue.
_LEAST_BLOCK, _LEAST_COLUMN = 0.38, 0.005
# What an epilogue gains for each vector that it holds, and for each register that it spills.
_HOLDING, _SPILLING = 0.46, 0.03
_REGISTERS, _MOST_REGISTERS = 1 << 16, 255
_LOOP_REGISTERS, _SPLITTING_REGISTERS, _VECTOR_REGISTERS = 9, 47, 8
# With no more blocks than this, a group that is alone cannot hide the reading of a stream.
_FEW_BLOCKS = 8
_LAUNCH = 3.0
_BYTES_A_MICROSECOND = 2.7e6
_MOST_PARTS = 264
# With fewer multiplications, or fewer rows, cuBLAS's kernels are as fast without tensor cores.
_LEAST_WORTH_SPLITTING, _LEAST_ROWS = 1 << 23, 16


def tilings(sizes: Sizes, units: int, is_hopper: bool) -> list[Tiling]:
    """Each shape of tile with its best number of parts. The likeliest to be fastest comes first."""
    costs = _SPLIT if sizes.item_size == 4 else _DIRECT | _ROOMY if is_hopper else _DIRECT

    def microseconds(tiling: Tiling) -> float:
        block, epilogue = costs[tiling._replace(parts=1)]
        turns, blocks = ceil_div(tiling.tiles(sizes), units), ceil_div(sizes.blocks, tiling.parts)
        weight = _epilogue_weight(sizes, tiling) if tiling.parts == 1 else 1
        busy = turns * (blocks * block + weight * epilogue)
        alone = blocks * _LEAST_BLOCK + weight * tiling.columns * _LEAST_COLUMN
        time: float = (busy**3 + (ceil_div(turns, tiling.residents) * alone) ** 3) ** (1 / 3)
        partials = 2 * 4 * tiling.parts * sizes.batch * sizes.rows * sizes.columns
        return time + (tiling.parts > 1) * (_LAUNCH + partials / _BYTES_A_MICROSECOND)

    def best(shape: Tiling) -> Tiling:
        most = min(ceil_div(4 * units, shape.tiles(sizes)), sizes.blocks, _MOST_PARTS)
        choices = range(1, 2 if sizes.sums else most + 1)
        return min((shape._replace(parts=n) for n in choices), key=microseconds)

    return sorted(map(best, costs), key=microseconds)


def _epilogue_weight(sizes: Sizes, tiling: Tiling) -> float:
    """How many times as long as a bare one the epilogue takes."""
    held = 2 * sizes.streams + sizes.vectors + sizes.sums
    registers = min(_REGISTERS // (2 * tiling.rows * tiling.residents), _MOST_REGISTERS)
    is_split = sizes.item_size == 4
    loop = tiling.columns // 2 + (_SPLITTING_REGISTERS if is_split else _LOOP_REGISTERS)
    spilled = loop + held * _VECTOR_REGISTERS - registers
    is_quick = sizes.blocks <= _FEW_BLOCKS and not is_split
    is_exposed = tiling.residents == 1 and sizes.streams > 0 and is_quick
    return (1 + _HOLDING * held) * (1 + _SPILLING * max(spilled, 0)) * (1 + is_exposed)


def is_worth_splitting(sizes: Sizes) -> bool:
    """Whether float32 is faster here than through cuBLAS."""
    work = sizes.batch * sizes.rows * sizes.columns * sizes.terms
    return work >= _LEAST_WORTH_SPLITTING and sizes.rows >= _LEAST_ROWS
