"""Putting the B of a product into panels."""

from __future__ import annotations

from recaffe.backends.cpu.kernels.copy import copy_launch, zero_launch
from recaffe.backends.cpu.kernels.launch import Launch, Machine, NewScratch, ceil_div
from recaffe.graph.ops import Shape
from recaffe.graph.tensor import ITEM_SIZES
from recaffe.graph.views import View, dense_strides


def per_word(dtype: str) -> int:
    return 4 // ITEM_SIZES[dtype]


def panels_shape(shape: Shape, width: int, dtype: str) -> Shape:
    """The shape of packed weights.

    (groups, columns, outer, inner) gives (groups, panels, outer, words of inner, width).
    """
    groups, columns, outer, inner = shape
    return groups, ceil_div(columns, width), outer, ceil_div(inner, per_word(dtype)), width


def with_spare_lines(panels: Shape, spare: int) -> Shape:
    """(groups, panels, lines, width), for panels that are each followed by lines of zeros."""
    groups, count, outer, words, width = panels
    return groups, count, outer * words + spare, width


def spaced_packing_launches(
    machine: Machine, source: View, lines: View, dtype: str, new_scratch: NewScratch
) -> list[Launch]:
    """Pack weights into panels with zeros between them.

    `lines` has a shape from `with_spare_lines`.
    """
    shape = panels_shape(source.shape, lines.shape[-1], dtype)
    used, (groups, count, total, width) = shape[2] * shape[3], lines.shape
    panels = lines.box((0,) * 4, (groups, count, used, width)).reshape(shape)
    assert panels is not None
    spare = lines.box((0, 0, used, 0), (groups, count, total - used, width))
    zeroing = [zero_launch(machine, spare)] if spare.size else []
    return zeroing + packing_launches(machine, source, panels, dtype, new_scratch)


def packing_launches(
    machine: Machine, source: View, panels: View, dtype: str, new_scratch: NewScratch
) -> list[Launch]:
    """Pack weights into panels.

    The shapes are those of `panels_shape`. What a word or the last panel lacks is zero.
    """
    launches = []
    groups, columns, outer, _ = source.shape
    words, width = panels.shape[3:]
    if dtype != "float32":
        narrow = new_scratch((groups, columns, outer, words * per_word(dtype)), dtype)
        if narrow.shape != source.shape:
            launches.append(zero_launch(machine, narrow))
        launches.append(copy_launch(machine, source, narrow.box((0,) * 4, source.shape)))
        in_words = (groups, columns, outer, words)
        source = View(narrow.memory, 0, in_words, dense_strides(in_words))

    whole, rest = divmod(columns, width)
    group_step, column_step, *depth_steps = source.strides
    shape = (groups, whole + 1, outer, words, width)
    split = source._replace(
        shape=shape, strides=(group_step, column_step * width, *depth_steps, column_step)
    )
    if rest:
        launches.append(
            zero_launch(machine, panels.box((0, whole, 0, 0, 0), (groups, 1, *shape[2:])))
        )
    for first, count, used in ((0, whole, width), (whole, 1, rest)):
        if count and used:
            box = (0, first, 0, 0, 0), (groups, count, outer, words, used)
            launches.append(copy_launch(machine, split.box(*box), panels.box(*box)))
    return [launch._replace(name="pack") for launch in launches]
