"""A product's left operand, and how a matrix multiplier can read it without gathering.

Such a register is loaded from 16 evenly spaced rows, of up to 16 adjacent words. Multiplying a
few rows that nobody wants can make them so.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from recaffe.backends.cpu.instruction_sets.amx import SIDE, MatrixMultiplier
from recaffe.backends.cpu.instruction_sets.base import Multiplier
from recaffe.backends.cpu.kernels.launch import ceil_div, round_up
from recaffe.graph.ops import Shape
from recaffe.graph.views import View, merge_axes

# In cycles: multiplying two registers, and gathering one.
_MULTIPLY, _GATHER = 24, 96
# A task seldom multiplies what it has gathered by more registers than this.
_MOST_REUSES = 8


class Run(NamedTuple):
    """A stretch of the depth.

    So many steps, from this many bytes into a row of A and from this line of a panel.
    """

    offset: int
    line: int
    steps: int


class Rows(NamedTuple):
    """The left operand, A, read in place. `starts` has its rows; all else is in bytes."""

    starts: View
    runs: Sequence[Run]
    step: int
    group_step: int = 0


class Spacing(NamedTuple):
    """The rows to multiply: the first so many of `starts`."""

    starts: View
    rows: int
    # The height and width of images that have a row for every pixel, if not all are wanted.
    grid: Shape | None = None
    # The words in a row of a matrix register that is loaded in place, or else 0.
    words: int = 0


def spacing(multiplier: Multiplier, a: Rows, panels: View, columns: int) -> Spacing:
    """The quickest way to read A."""
    plain = Spacing(a.starts, a.starts.size)
    if not isinstance(multiplier, MatrixMultiplier) or not a.runs:
        return plain
    words, reuses = _words(multiplier, a.runs, panels), min(ceil_div(columns, SIDE), _MOST_REUSES)

    def cycles(choice: Spacing) -> int:
        pieces = sum(ceil_div(run.steps, choice.words or SIDE) for run in a.runs)
        steps = pieces if choice.words else ceil_div(sum(run.steps for run in a.runs), SIDE)
        gathering = 0 if choice.words else pieces * _GATHER
        return ceil_div(choice.rows, SIDE) * (steps * reuses * _MULTIPLY + gathering)

    return min([*(each._replace(words=words) for each in _even(a.starts)), plain], key=cycles)


def _words(multiplier: Multiplier, runs: Sequence[Run], panels: View) -> int:
    """The most words of which every run has a multiple."""
    *others, last = runs
    # Any bytes may meet the zeros that follow a panel, but a NaN may not.
    may_overrun = multiplier.is_integer and last.line + last.steps == math.prod(panels.shape[2:4])
    if may_overrun and not any(run.steps % SIDE for run in others):
        return SIDE
    return even_part(math.gcd(*(run.steps for run in runs)))


def even_part(words: int) -> int:
    """The longest row of a register into which so many words can be cut."""
    return max(part for part in range(1, SIDE + 1) if words % part == 0)


def _even(starts: View) -> Iterator[Spacing]:
    """Supersets of these rows in which each register's are evenly spaced."""
    loops = merge_axes(starts.shape, [starts.strides])
    if len(loops) == 1 or (loops and loops[-1][0] % SIDE == 0):
        yield Spacing(starts, starts.size)
        return
    if len(starts.shape) < 2 or not all(starts.strides):
        return
    *outer, height, width = starts.shape
    *outer_steps, line_step, step = starts.strides
    lines = math.prod(outer) * height

    # Each line goes on to a whole number of registers, and reads no further than the next does.
    wide = round_up(width, SIDE)
    is_ordered = all(
        size == 1 or a >= b * n
        for size, a, b, n in zip(
            outer, outer_steps, starts.strides[1:], starts.shape[1:], strict=False
        )
    )
    if is_ordered and (wide - width) * step <= line_step:
        longer = starts._replace(shape=(*outer, height, wide))
        yield Spacing(longer, (lines - 1) * wide + width, (height, wide))

    # Or there is a row at each pixel of the padding too.
    if len(outer) != 1 or line_step % step or (outer[0] > 1 and outer_steps[0] % line_step):
        return
    grid = outer_steps[0] // line_step if outer[0] > 1 else height, line_step // step
    count = ((outer[0] - 1) * grid[0] + height - 1) * grid[1] + width
    if grid[0] >= height and grid[1] >= width:
        yield Spacing(starts._replace(shape=(count,), strides=(step,)), count, grid)
