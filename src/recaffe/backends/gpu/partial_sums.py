"""Sums by channel that a heavy kernel takes of its epilogue's last results, as BatchNorm needs.

Each worker of the kernel writes its own row of them, and a reduction adds the rows in order.
"""

from __future__ import annotations

from collections.abc import Sequence

from recaffe.backends.gpu.kernel import Launch, Target
from recaffe.backends.gpu.reductions import total_launches
from recaffe.graph import ops
from recaffe.graph.passes.layout import Step
from recaffe.graph.views import View


def sums_of(step: Step) -> list[View]:
    """The step's outputs that are sums, each as one row of channels."""
    count = step.op.sums if isinstance(step.op, ops.Fused) else 0
    sums = step.outputs[len(step.outputs) - count :]
    return [view._replace(shape=view.shape[:2], strides=view.strides[:2]) for view in sums]


def new_partials(step: Step, workers: int) -> list[View]:
    """For each of the step's sums, scratch of (workers, channels)."""
    return [step.new_scratch((workers, view.size)) for view in sums_of(step)]


def adding_launches(target: Target, step: Step, partials: Sequence[View]) -> list[Launch]:
    return total_launches(target, step, partials, sums_of(step)) if partials else []
