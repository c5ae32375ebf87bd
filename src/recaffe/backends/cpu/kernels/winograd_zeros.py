"""Exact zeros for the outputs of a Winograd tile whose windows see only zeros.

The transforms leave them the rounding noise of their neighbours. Under a bias of zero that would
open a ReLU, and pass gradients that a direct convolution does not.
"""

from __future__ import annotations

from recaffe.codegen.access import Access, first_lanes, read
from recaffe.codegen.builder import Builder, Value


def zeros_kernel(k: Builder, dtype: str) -> None:
    """Make exact the outputs of a tile whose windows hold only zeros.

    Takes the tile's image, the place of its first input, and its outputs.
    """
    image, z, y, x, pixels = k.parameters(5)
    access, taps, side = Access(dtype), k.argument("taps"), k.argument("outputs")

    def has_value(place: tuple[Value, Value, Value], channel: Value) -> Value:
        """Whether one vector of an input pixel is other than zero."""
        address, found = k.argument("x") + image * k.argument("image_step"), k.constant("i1", 1)
        for axis, at in enumerate(place):
            found = found & at.within(k.argument(f"limit{axis}"))
            address = address + at * k.argument(f"step{axis}")
        values = read(k, access, k.select(found, address + channel * access.size, k.argument("x")))
        lanes = values.differs(0) & first_lanes(k, k.min(k.argument("channels") - channel, k.lanes))
        return found & k.emit(f"i{k.lanes}", f"bitcast {lanes} to i{k.lanes}").differs(0)

    # Every window holds a point of this lattice, so a few loads clear most tiles.
    is_clear, middle = k.variable(k.constant("i1", 1)), z + k.argument("layers") // 2
    with k.loop(taps - 1, side + taps - 1, taps) as i, k.loop(taps - 1, side + taps - 1, taps) as j:
        is_clear.set(is_clear.get() & has_value((middle, y + i, x + j), k.integer(0)))

    with k.when(is_clear.get() ^ 1), k.loop(0, side) as row, k.loop(0, side) as column:
        is_blank = k.variable(has_value((middle, y + row + 1, x + column + 1), k.integer(0)) ^ 1)
        with (
            k.when(is_blank.get()),
            k.loop(z, z + k.argument("layers")) as depth,
            k.loop(y + row, y + row + taps) as i,
            k.loop(x + column, x + column + taps) as j,
            k.when(is_blank.get()),
            k.loop(0, k.argument("channels"), k.lanes) as channel,
        ):
            is_blank.set(is_blank.get() & (has_value((depth, i, j), channel) ^ 1))
        with k.when(is_blank.get()), k.loop(0, k.argument("row_bytes"), k.lanes * 4) as at:
            k.store(k.floats(0), pixels + (row * side + column) * k.argument("row_bytes"), at)
