"""Reductions, in an order that depends on the shape and the device alone.

A group is a rectangle of threads: results one way, and the terms of each the other. When there
are too few results to fill the device, several groups share each, and a second launch ends it.
"""

from __future__ import annotations

from collections.abc import Sequence

from recaffe.backends.gpu.kernel import Kernel, Launch, Target, ceil_div, power_of_two
from recaffe.backends.gpu.walk import Walk, extent, widest
from recaffe.graph import ops
from recaffe.graph.passes.layout import Step
from recaffe.graph.scalar import Expression, Instruction
from recaffe.graph.views import View, dense_strides

_GROUPS_PER_UNIT = 4
# A second launch is not worth it for fewer terms a thread.
_LEAST_TERMS_TO_SPLIT = 32
_LEAST_TERMS = 8
# How many of a thread's totals pass through local memory together.
_MOST_SHARED_TOTALS = 16


def reduce_launches(target: Target, step: Step, op: ops.Reduce) -> list[Launch]:
    first = _Reduction(target, op, step.inputs, step.outputs[0].shape)
    splits = first.splits()
    if splits == 1:
        return [first.launch([_stacked(view) for view in step.outputs])]
    shape = (splits, *step.outputs[0].shape)
    strides = dense_strides(shape, (0, *[axis + 1 for axis in first.order]))
    partials = [step.new_scratch(shape)._replace(strides=strides) for _ in step.outputs]
    each = _loads(len(partials))
    second = _Reduction(target, ops.Reduce(op.kind, shape, each), partials, (1, *shape[1:]))
    return [first.launch(partials), second.launch([_stacked(_stacked(v)) for v in step.outputs])]


def total_launches(
    target: Target, step: Step, terms: Sequence[View], totals: Sequence[View]
) -> list[Launch]:
    """Add up each of `terms`, which are all of one shape. It may add scratch to the step."""
    op = ops.Reduce("sum", terms[0].shape, _loads(len(terms)))
    return reduce_launches(target, Step(op, [*terms], [*totals], (), step.scratch), op)


def _loads(count: int) -> Expression:
    return Expression(tuple([Instruction("load", (), n) for n in range(count)]), (*range(count),))


def _stacked(view: View) -> View:
    return view._replace(shape=(1, *view.shape), strides=(0, *view.strides))


class _Reduction:
    def __init__(
        self, target: Target, op: ops.Reduce, inputs: Sequence[View], result: ops.Shape
    ) -> None:
        self._target, self._op, self._inputs = target, op, inputs
        shape = op.shape
        full = [view for view in inputs if view.shape == shape]
        self.order = full[0].order if full else tuple(range(len(shape)))
        axes = [axis for axis in self.order if shape[axis] != 1]
        self._kept = [axis for axis in axes if result[axis] != 1]
        self._reduced = [axis for axis in axes if result[axis] == 1]
        # Neighbouring threads, and a thread's lanes, go along the innermost axis.
        self._along_terms = not axes or axes[-1] in self._reduced
        inner = self._reduced if self._along_terms else self._kept
        self._width = widest(inputs, shape, inner) if 0 not in shape else 1
        self._result_width = 1 if self._along_terms else self._width
        self._results = extent(shape, self._kept) // self._result_width
        self._terms = extent(shape, self._reduced) * self._result_width // self._width

        size = target.group_size
        if self._along_terms:
            self._sharers = min(size, power_of_two(max(self._terms / 4, min(self._terms, 8))))
        else:
            most = min(size, power_of_two(self._terms / 4))
            self._sharers = min(most, size // min(32, power_of_two(self._results)))
            # Narrower groups make more of them, down to one memory transaction a row.
            most = min(most, size * self._width // 8)
            is_short = self._terms <= most * _LEAST_TERMS_TO_SPLIT
            while is_short and self._sharers < most and self._groups < target.units:
                self._sharers *= 2

    @property
    def _groups(self) -> int:
        return ceil_div(self._results * self._sharers, self._target.group_size)

    def splits(self) -> int:
        each = self._terms // self._sharers
        if each <= _LEAST_TERMS_TO_SPLIT:
            return 1
        wanted = self._target.units * _GROUPS_PER_UNIT // self._groups
        # Long runs of additions also lose accuracy.
        return max(min(wanted, each // _LEAST_TERMS), min(ceil_div(each, 2048), 1024))

    def launch(self, outputs: Sequence[View]) -> Launch:
        """The reduction's kernel. The first axis of `outputs` has an entry for each split."""
        op, width, lanes = self._op, self._width, self._result_width
        splits, size = outputs[0].shape[0], self._target.group_size
        kernel = Kernel(
            self._target, op.kind, [*self._inputs, *outputs], self._results * self._terms * width
        )
        counters = [("term", self._reduced), ("result", self._kept)]
        walk = Walk(kernel, op.shape, dict(counters[:: -1 if self._along_terms else 1]), width)
        kept = [axis + 1 for axis in self._kept]
        stores = Walk(kernel, outputs[0].shape, {"GROUP_Y": [0], "result": kept}, lanes)

        owners = size // self._sharers
        sharers, results = kernel.word(self._sharers), kernel.index(self._results * lanes)
        shift = kernel.word((self._sharers if self._along_terms else owners).bit_length() - 1)
        fast, slow = f"THREAD & ((1u << {shift}) - 1)", f"THREAD >> {shift}"
        sharer, owner = (fast, slow) if self._along_terms else (slow, fast)
        neighbour = "THREAD + distance" if self._along_terms else f"THREAD + (distance << {shift})"
        step = width // lanes

        count = len(outputs) * lanes
        shared = min(count, _MOST_SHARED_TOTALS)
        additions = [
            f"ADD(totals[{n * lanes} + l % {lanes}], y{n}[l]);" for n in range(len(outputs))
        ]
        writes = [stores.store(view, f"(totals + {n * lanes})") for n, view in enumerate(outputs)]
        body = f"""
LOCAL float shared[{shared}][GROUP_SIZE];
const uint sharer = {sharer};
const index_t result = ((index_t)GROUP_X * {kernel.word(owners)} + ({owner})) * {lanes};
float totals[{count}];
EACH(n, {count}) totals[n] = {"0.0f" if op.kind == "sum" else "as_float(0xFF800000u)"};
if (result < {results}) {{
    _Pragma("unroll 4")
    for (index_t turn = ((index_t)GROUP_Y * {sharers} + sharer) * {step};
         turn < {kernel.index(self._terms * step)};
         turn += {kernel.index(splits * self._sharers * step)}) {{
        const index_t term = {kernel.in_turn("turn", (self._terms - 1) * step)};
        {walk.evaluate(op.expression, self._inputs)}
        {walk.lanewise(" ".join(additions))}
    }}
}}"""
        for first in range(0, count, shared):
            each = f"EACH(n, {min(shared, count - first)})"
            body += f"""
for (uint distance = {sharers} / 2; distance; distance /= 2) {{
    if (sharer >= distance && sharer < 2 * distance) {each} shared[n][THREAD] = totals[{first} + n];
    BARRIER;
    if (sharer < distance) {each} ADD(totals[{first} + n], shared[n][{neighbour}]);
}}
BARRIER;"""
        body += f"\nif (result < {results} && sharer == 0) {{ {' '.join(writes)} }}"
        add = "a += b" if op.kind == "sum" else "a = larger(a, b)"
        return kernel.launch(body, (self._groups, splits), macros={"ADD(a, b)": add})
