"""Seeing a step as a product that our kernel can compute."""

from __future__ import annotations

import functools

from recaffe.backends.cuda import own_ops
from recaffe.backends.cuda.tensor_cores.product import Product
from recaffe.backends.gpu.templates import batched, grouped, seen_through
from recaffe.backends.gpu.walk import Epilogue, unfuse
from recaffe.graph.passes.layout import Step
from recaffe.graph.scalar import ExpressionBuilder, Instruction
from recaffe.graph.views import View


def as_product(step: Step) -> Product:
    op, (a, b, *scales), epilogue = unfuse(step)
    if scales:
        epilogue = _after_scaling(epilogue, *scales)
    if not isinstance(op, own_ops.Implicit | own_ops.Pointwise):
        return Product(batched(a), batched(b), seen_through(epilogue, batched))
    by_group = functools.partial(_by_group, groups=b.shape[0])
    image, epilogue = by_group(a), seen_through(epilogue, by_group)
    if isinstance(op, own_ops.Implicit) and op.window.kernel:
        window, size = op.window, epilogue.outputs[0].shape[2:-1]
        if {*window.kernel, *window.stride} != {1} or any(window.pad) or size != a.shape[2:]:
            return Product(image, b, epilogue, window)
    rows = image.reshape((b.shape[0], image.size // (b.shape[0] * b.shape[1]), b.shape[1]))
    if rows is None:
        ones = (1,) * (len(a.shape) - 2)
        return Product(image, b, epilogue, own_ops.dense_window(ones, ones))
    return Product(rows, b, epilogue)


def _by_group(image: View, groups: int) -> View:
    """The image as (groups, images, *size, a group's channels)."""
    return grouped(image, 1, groups).permute((1, 0, *range(3, len(image.shape) + 1), 2))


def _after_scaling(epilogue: Epilogue, scale: View) -> Epilogue:
    builder, count = ExpressionBuilder(), len(epilogue.operands)
    scaled = builder.add(Instruction("mul", (builder.load(0), builder.load(count + 1))))
    others = [builder.load(n + 1) for n in range(count)]
    expression = builder.build(builder.inline(epilogue.expression, [scaled, *others]))
    return Epilogue(expression, [*epilogue.operands, scale], epilogue.outputs)
