"""A block of a product followed by its epilogue, on whichever kind of multiplier."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from recaffe.backends.cpu.instruction_sets.amx import MatrixMultiplier
from recaffe.backends.cpu.instruction_sets.base import Tile
from recaffe.backends.cpu.kernels.epilogue import Epilogue, cropping_call, epilogue_call
from recaffe.backends.cpu.kernels.launch import Call, round_up
from recaffe.backends.cpu.kernels.matrix_tile import InPlace, matrix_multiply_call
from recaffe.backends.cpu.kernels.tile import Block, multiply_call
from recaffe.graph.ops import Shape

# The results that are worth a call of the epilogue. With more, its writes would come in bursts.
_BATCH_BYTES = 3 << 10


def block_call(
    tile: Tile,
    block: Block,
    epilogue: Epilogue,
    *,
    row_counts: Iterable[int],
    columns: int,
    a_step: int,
    panel_bytes: int,
    rows_outer: bool,
    a_ahead_step: int = 0,
    in_place: InPlace | None = None,
    grid: Shape | None = None,
    run_lengths: Collection[int] = (),
) -> tuple[Call, int]:
    """A kernel with the parameters of `multiply_kernel`, and the bytes that it needs at C.

    With a `grid`, A has a row for each of its pixels, and the epilogue's are its top left corner.
    """
    is_matrix, tile_bytes = (
        isinstance(tile.multiplier, MatrixMultiplier),
        tile.rows * tile.line_bytes,
    )
    batch = 0 if block.is_carried else max(_BATCH_BYTES // tile_bytes, 1)
    rows_ahead = tile.rows * (1 if rows_outer else batch or 1)
    fused_map = epilogue_call(
        epilogue, rows_ahead, "int32" if tile.multiplier.is_integer else "float32"
    )
    if grid:
        fused_map = cropping_call(fused_map, grid, epilogue.shape[-3:-1])
    if is_matrix:
        return matrix_multiply_call(
            tile,
            block,
            columns=columns,
            a_step=a_step,
            panel_bytes=panel_bytes,
            in_place=in_place,
            epilogue=fused_map,
        )
    c_steps, c_bytes = (tile.line_bytes, tile_bytes, 0), batch * tile_bytes
    if block.is_carried:
        c_steps = (tile.line_bytes, tile_bytes, round_up(block.rows, tile.rows) * tile.line_bytes)
        c_bytes = c_steps[2] * block.panels
    elif rows_outer:
        c_steps = (batch * tile.line_bytes, 0, tile.line_bytes)
    call = multiply_call(
        tile,
        row_counts=row_counts,
        columns=columns,
        a_step=a_step,
        panel_bytes=panel_bytes,
        c_steps=c_steps,
        epilogue=fused_map,
        rows_outer=rows_outer,
        a_ahead_step=a_ahead_step,
        batch=batch,
        run_lengths=run_lengths,
    )
    return call, c_bytes
