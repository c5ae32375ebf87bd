"""What the templates share: their text, their epilogues, and views of their operands."""

from __future__ import annotations

from collections.abc import Callable

from recaffe.backends.gpu.dialect import source_file
from recaffe.backends.gpu.walk import Epilogue, Walk
from recaffe.graph.scalar import COPY
from recaffe.graph.views import View


def template(name: str, package: str = __package__) -> str:
    return source_file(package, f"{name}.cl")


def epilogue_macros(walk: Walk, epilogue: Epilogue, holds_all: bool = False) -> dict[str, object]:
    """The macros through which a template applies its epilogue.

    PRELOAD fills `float held[HELD][WIDTH]`, and EPILOGUE stores what becomes of WIDTH values. A
    store may lie over an operand, so no compiler moves a load above one. Preloading for several
    places before finishing any lets the loads overlap. It takes the operands of full size, or with
    `holds_all` the others too. The last SUMS results are added to `float totals[SUMS][WIDTH]`.
    """
    shape = epilogue.outputs[0].shape
    streams = [
        view for view in epilogue.operands if view.shape == shape and (holds_all or is_stream(view))
    ]
    loads = [
        f"{{ {walk.load(view, 'loaded')} {walk.lanewise(f'(held)[{n}][l] = loaded[l];')} }}"
        for n, view in enumerate(streams)
    ]
    operands = [f"(held)[{streams.index(x)}][l]" if x in streams else x for x in epilogue.operands]
    stores = walk.map(epilogue.expression, ["(values)[l]", *operands], epilogue.outputs)
    return {
        "WIDTH": walk.width,
        "SUMS": epilogue.sums,
        "HELD": max(len(streams), 1),
        "PRELOAD(held)": f"{{ {' '.join(loads)} }}",
        "EPILOGUE(values, held)": stores,
    }


def storing(view: View) -> Epilogue:
    return Epilogue(COPY, (), [view])


def seen_through(epilogue: Epilogue, change: Callable[[View], View]) -> Epilogue:
    """Broadcast every operand to the outputs' shape, and change the view of each alike."""
    shape = epilogue.outputs[0].shape
    operands = [
        change(view._replace(shape=shape, strides=view.broadcast_strides(len(shape))))
        for view in epilogue.operands
    ]
    return Epilogue(epilogue.expression, operands, [change(view) for view in epilogue.outputs])


def batched(view: View) -> View:
    """A matrix as a batch of one, or a batch of matrices as it is."""
    if len(view.shape) == 3:
        return view
    return view._replace(shape=(1, *view.shape), strides=(0, *view.strides))


def grouped(view: View, axis: int, groups: int) -> View:
    """The view with `axis` split in two: the group, and the place within it."""
    size, stride = view.shape[axis] // groups, view.strides[axis]
    return view._replace(
        shape=(*view.shape[:axis], groups, size, *view.shape[axis + 1 :]),
        strides=(*view.strides[:axis], size * stride, stride, *view.strides[axis + 1 :]),
    )


def is_stream(view: View) -> bool:
    """Whether an operand is of full size, and not broadcast."""
    return all(stride or size == 1 for size, stride in zip(view.shape, view.strides, strict=True))
