"""Matrix products, by whichever kernel leaves the larger operand where it is."""

from __future__ import annotations

from recaffe.backends.cpu.kernels import gemv
from recaffe.backends.cpu.kernels.contraction import contraction_launch, split_run
from recaffe.backends.cpu.kernels.copy import copy_launch
from recaffe.backends.cpu.kernels.epilogue import Epilogue
from recaffe.backends.cpu.kernels.launch import Launch, Machine, NewScratch
from recaffe.backends.cpu.kernels.outer import Factor, outer_launches
from recaffe.backends.cpu.kernels.packing import packing_launches, panels_shape
from recaffe.backends.cpu.kernels.rows import Rows
from recaffe.graph.views import View

_SWAP = (1, 0)
_NAME = "product"
# The depth, for each column, that repays the streamed product's sum across a vector.
_LEAST_STREAMED = 32


def product_launches(
    machine: Machine, a: View, b: View, epilogue: Epilogue, new_scratch: NewScratch
) -> list[Launch]:
    (rows, depth), columns = a.shape, b.shape[1]
    launches = []

    def dense_rows(view: View, dtype: str | None = None) -> View:
        if view.strides[1] == 1 and dtype in (None, view.dtype):
            return view
        spare = new_scratch(view.shape, dtype or view.dtype)
        launches.append(copy_launch(machine, view, spare))
        return spare

    if b.strides[0] == 1 and rows <= gemv.MOST_ROWS:
        x = dense_rows(a, "float32")
        return [*launches, gemv.gemv_launch(machine, x, b.permute(_SWAP), epilogue)]
    if a.strides[1] == 1 and columns <= gemv.MOST_ROWS and depth >= _LEAST_STREAMED * columns:
        # So few columns would leave a tile's vectors empty.
        x, swapped = dense_rows(b.permute(_SWAP), "float32"), _transposed(epilogue)
        return [*launches, gemv.gemv_launch(machine, x, a, swapped)]
    if b.strides[1] == 1 and (a.strides[0] == 1 or rows < min(columns, 128)):
        factors = [
            Factor(view._replace(shape=(depth,), strides=view.strides[:1]), [0], view.shape[1])
            for view in (dense_rows(a.permute(_SWAP)), b)
        ]
        first, second = factors
        rest = outer_launches(machine, first, second, 1, "float32", epilogue, new_scratch, _NAME)
        return launches + rest
    if b.strides[0] == 1 and rows < min(columns, depth):
        a, b = b.permute(_SWAP), a.permute(_SWAP)
        epilogue = _transposed(epilogue)
        rows, columns = columns, rows

    a = a if a.dtype == "float32" else dense_rows(a, "float32")
    source = b._replace(shape=(1, columns, 1, depth), strides=(0, b.strides[1], 0, b.strides[0]))
    width = machine.multiplier().best_tile(columns).width
    panels = new_scratch(panels_shape(source.shape, width, "float32"))
    launches += packing_launches(machine, source, panels, "float32", new_scratch)
    step = a.strides[1] * 4
    left = Rows(a._replace(shape=(rows,), strides=a.strides[:1]), split_run(depth, step), step)
    return [*launches, contraction_launch(machine, left, panels, epilogue, _NAME)]


def _transposed(epilogue: Epilogue) -> Epilogue:
    return epilogue.viewed(lambda view: view.permute(_SWAP))
