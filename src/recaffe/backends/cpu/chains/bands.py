"""Which rows each step of a chain reads and writes, for one band of the chain's output."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from recaffe.backends.cpu import ops as cpu
from recaffe.backends.cpu.kernels.launch import round_up
from recaffe.backends.cpu.rules import core_of
from recaffe.graph import ops
from recaffe.graph.ops import Shape
from recaffe.graph.passes.layout import Buffer, Step
from recaffe.graph.views import Order, View, channels_last, dense_strides, plain_order

# The first row, and the one after the last.
Rows = tuple[int, int]
ROW_AXIS = 2
_WINDOWED = (cpu.Direct, cpu.Depthwise, cpu.Winograd, ops.MaxPool, ops.SumPool)


class Place(NamedTuple):
    """A view as a box in the dense image that fills its buffer."""

    whole: Shape
    order: Order
    start: Shape


class Link(NamedTuple):
    """A step whose output rows depend only on nearby rows of its inputs."""

    step: Step
    # Output row r reads `span` rows of input 0, from r * stride - pad on.
    stride: int
    pad: int
    span: int
    # It computes rows in groups of so many.
    multiple: int
    # The inputs that have a row for each row read or written. The others are read whole.
    images: tuple[int, ...]
    # Those of the inputs and then the outputs, where they have one.
    places: tuple[Place | None, ...]

    @property
    def height(self) -> int:
        return self.step.outputs[0].shape[ROW_AXIS]

    def reads(self, position: int, rows: Rows) -> Rows:
        if position:
            return rows
        first, last = (row * self.stride - self.pad for row in (rows[0], rows[1] - 1))
        height = self.step.inputs[0].shape[ROW_AXIS]
        return max(first, 0), min(last + self.span, height)

    def top(self, operand: int) -> int:
        """The row of its buffer at which an operand begins. Outputs are numbered after inputs."""
        place = self.places[operand]
        return place.start[ROW_AXIS] if place else 0


@dataclass(frozen=True, eq=False)
class Chain(ops.Op):
    """Steps of which all but the last write only what others of them read."""

    links: Sequence[Link]


def link_of(step: Step) -> Link | None:
    op, shape = core_of(step.op), step.outputs[0].shape
    if len(shape) != 4 or shape[ROW_AXIS] < 2:
        return None
    stride, pad, span, arity = 1, 0, 1, 0
    if isinstance(op, _WINDOWED):
        if getattr(op, "transposed", False) or (op is step.op and len(step.outputs) > 1):
            return None
        kernel, stride, pad, dilation = (sizes[0] for sizes in op.window)
        span, arity = (kernel - 1) * dilation + 1, 1 + isinstance(op, cpu.Convolving)
        # A direct convolution's input is padded already.
        pad = 0 if isinstance(op, cpu.Direct) else pad
        has_empty_windows = pad >= span or (shape[2] - 1) * stride - pad >= step.inputs[0].shape[2]
        if has_empty_windows:
            return None
    elif not isinstance(op, ops.Map | cpu.Interleave):
        return None
    others = [n for n in range(arity, len(step.inputs)) if step.inputs[n].shape == shape]
    images = (0, *others) if arity else tuple(others)
    if isinstance(op, cpu.Interleave):
        images = tuple(range(len(step.inputs)))
    places = [_place(v) if n in images else None for n, v in enumerate(step.inputs)]
    multiple = op.outputs if isinstance(op, cpu.Winograd) else 1
    return Link(step, stride, pad, span, multiple, images, (*places, *map(_place, step.outputs)))


def _place(view: View) -> Place | None:
    if view.memory.input is not None or 0 in view.strides:
        return None
    for order in (channels_last(4), plain_order(4)):
        whole, start, outer = [0] * 4, [0] * 4, view.memory.nbytes // view.item_size
        for axis in order:
            whole[axis] = outer // view.strides[axis]
            start[axis], outer = view.offset % outer // view.strides[axis], view.strides[axis]
        is_inside = all(a + n <= m for a, n, m in zip(start, view.shape, whole, strict=True))
        is_box = is_inside and dense_strides(tuple(whole), order) == view.strides
        if is_box and whole[0] == view.shape[0]:
            return Place(tuple(whole), order, tuple(start))
    return None


class Band:
    """Follows a band of the last step's output backwards, a link at a time."""

    def __init__(self, rows: Rows) -> None:
        self._own: Rows | None = rows
        # The rows of each buffer that the links so far read or write.
        self.held: dict[Buffer, Rows] = {}

    def extend(self, link: Link) -> Rows | None:
        """Add the link before the others. Returns the rows that it must compute, if any."""
        step, rows = link.step, self._own or self._wanted(link)
        if rows is None:
            return None
        if self._own is None:
            for number, view in enumerate(step.outputs, len(step.inputs)):
                self._hold(view.memory, link.top(number), rows)
        self._own = None
        for position in link.images:
            self._hold(step.inputs[position].memory, link.top(position), link.reads(position, rows))
        return rows

    def _wanted(self, link: Link) -> Rows | None:
        first, end = link.height, 0
        for number, view in enumerate(link.step.outputs, len(link.step.inputs)):
            if held := self.held.get(view.memory):
                top = link.top(number)
                first, end = min(first, max(held[0] - top, 0)), max(end, held[1] - top)
        if first >= min(end, link.height):
            return None
        return first - first % link.multiple, min(round_up(end, link.multiple), link.height)

    def _hold(self, buffer: Buffer, top: int, rows: Rows) -> None:
        first, end = self.held.get(buffer, (rows[0] + top, rows[1] + top))
        self.held[buffer] = min(first, rows[0] + top), max(end, rows[1] + top)
