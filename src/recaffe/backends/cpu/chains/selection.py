"""Choosing which steps to chain, and how high their bands are, by an estimate of the time.

A chain saves the traffic of the values inside it, and the wait for all threads after each step.
It pays by computing the rows between bands twice, and by reading all its weights on every thread.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from recaffe.backends.cpu import ops as cpu
from recaffe.backends.cpu.chains.bands import Band, Chain, Link, link_of
from recaffe.backends.cpu.kernels.launch import CACHE_LINE, Machine, ceil_div, round_up
from recaffe.backends.cpu.rules import core_of
from recaffe.graph import ops
from recaffe.graph.passes.layout import Buffer, Layout, Step
from recaffe.graph.views import View

_MOST_LINKS = 16
# In cycles. A cache line that is written and then read: through memory, by another core, and what
# a large chip adds to either.
_THROUGH_MEMORY, _BETWEEN_CORES, _REMOTE = 32, 10, 24
_LINE_OF_WEIGHTS = 8
# Starting a step in a band; and a wait for all threads, with what a large chip adds to it.
_STEP, _BARRIER, _REMOTE_BARRIER = 700, 1700, 9000
# A vector's multiply-add in a product and in a window, and its trip through a map or an epilogue.
_PRODUCT, _TAP, _VECTOR = 0.65, 1.2, 6
# A gain smaller than this is within the estimate's error.
_MARGIN = 1.04


class _Costs(NamedTuple):
    """The arithmetic and the traffic of one step, for one image."""

    cycles_a_row: float
    # What a product wastes in its last tile.
    wasted_cycles: float
    weight_bytes: int
    # In a row of its output, and of its image operands together.
    written_bytes: int
    read_bytes: int


class _Estimate(NamedTuple):
    cycles: float
    height: int


def chain_steps(layout: Layout, machine: Machine) -> Layout:
    """Replace runs of steps by `Chain`s, wherever that should be faster."""
    steps = layout.steps
    largest = max((view.memory.nbytes for step in steps for view in step.outputs), default=0)
    if largest < machine.cache_bytes // 2 and machine.threads <= 2:
        return layout
    links = [link_of(step) for step in steps]
    costs = [link and _costs(machine, link) for link in links]
    uses = _Uses(layout, links)
    # For the first so many steps: their least time, and where their last chain begins.
    best = [(0.0, 0)]
    for end, (link, cost) in enumerate(zip(links, costs, strict=True), 1):
        choices = [(best[-1][0] + (_alone(machine, link, cost) if link and cost else 0), end - 1)]
        if starts := list(uses.starts(end)):
            run = slice(starts[-1], end)
            found = _estimates(machine, [*filter(None, links[run])], [*filter(None, costs[run])])
            choices += [(best[n][0] + found[end - 1 - n].cycles * _MARGIN, n) for n in starts]
        best.append(min(choices))
    chained, end = list[Step](), len(steps)
    while end:
        start = best[end][1]
        chained.append(
            _joined([*filter(None, links[start:end])]) if end - start > 1 else steps[start]
        )
        end = start
    return layout._replace(steps=chained[::-1])


def band_height(machine: Machine, links: Sequence[Link]) -> int:
    return _estimates(machine, links, [_costs(machine, link) for link in links])[-1].height


class _Uses:
    """Where each buffer is used, and so which runs of steps can keep theirs to themselves."""

    def __init__(self, layout: Layout, links: Sequence[Link | None]) -> None:
        self._links = links
        self._spans: dict[Buffer, tuple[int, int]] = {}
        # Those that are seen from outside, or in any other way than as one image.
        self._shared = {view.memory for view in layout.outputs}
        forms: dict[Buffer, object] = {}
        for number, (step, link) in enumerate(zip(layout.steps, links, strict=True)):
            for position, view in enumerate([*step.inputs, *step.outputs]):
                buffer, place = view.memory, link and link.places[position]
                self._spans[buffer] = self._spans.get(buffer, (number,))[0], number
                if not place or forms.setdefault(buffer, place[:2]) != place[:2]:
                    self._shared.add(buffer)

    def starts(self, end: int) -> Iterator[int]:
        """From the nearest on, the steps at which a chain that stops before `end` can begin."""
        last, earliest = self._links[end - 1], end
        if last is None or any(view.memory.input is not None for view in last.step.outputs):
            return
        outputs = {view.memory for view in last.step.outputs}
        for number in reversed(range(max(end - _MOST_LINKS, 0), end - 1)):
            link = self._links[number]
            if link is None or link.step.outputs[0].shape[0] != last.step.outputs[0].shape[0]:
                return
            for buffer in [view.memory for view in link.step.outputs]:
                if buffer in self._shared or buffer in outputs or self._spans[buffer][1] >= end:
                    return
                earliest = min(earliest, self._spans[buffer][0])
            if earliest >= number:
                yield number


def _joined(links: Sequence[Link]) -> Step:
    steps = [link.step for link in links]
    inner = {view.memory for step in steps[:-1] for view in step.outputs}
    inputs = [view for step in steps for view in step.inputs if view.memory not in inner]
    origins = dict.fromkeys(origin for step in steps for origin in step.origins)
    return Step(Chain(links), inputs, steps[-1].outputs, tuple(origins))


def _row_bytes(view: View) -> int:
    return view.shape[1] * view.shape[3] * view.item_size


def _costs(machine: Machine, link: Link) -> _Costs:
    step, op = link.step, core_of(link.step.op)
    batch, channels, height, width = step.outputs[0].shape
    pixel, spare_pixels, weights = float(_VECTOR), 0.0, 0
    if isinstance(op, cpu.Direct | cpu.Winograd):
        weights = step.inputs[1].size * 4
        multiplier = machine.multiplier("float32" if link.multiple > 1 else step.inputs[0].dtype)
        terms = op.flops / (2 * batch * channels * height * width * multiplier.per_word)
        if isinstance(op, cpu.Winograd):
            side = op.outputs + link.span - 1
            terms = (terms / link.span**2 + 40) * (side / op.outputs) ** 2
        pixel += terms * multiplier.cost * _PRODUCT
        spare_pixels = multiplier.rows(2) / 2 * link.multiple**2
    elif isinstance(op, cpu.Depthwise):
        weights = step.inputs[1].size * 4
        pixel += step.inputs[1].shape[0] * _TAP
        spare_pixels = width / 2
    elif isinstance(op, ops.MaxPool | ops.SumPool):
        pixel += math.prod(op.window.kernel) * _TAP
    pixel *= ceil_div(channels, machine.lanes)
    read = [_row_bytes(step.inputs[n]) * (1 if n else link.stride) for n in link.images]
    written = sum(map(_row_bytes, step.outputs))
    return _Costs(pixel * width, pixel * spare_pixels, weights, written, sum(read))


def _traffic(machine: Machine, size: int, threads: int) -> float:
    """The cycles that each thread spends on passing a value of this size to the next step."""
    line = _BETWEEN_CORES if threads > 1 else 0
    if size > machine.cache_bytes // 2 * threads:
        line = _THROUGH_MEMORY
    return size / CACHE_LINE * (line + _REMOTE * machine.remoteness) / threads


def _barrier(machine: Machine, threads: int) -> float:
    return _BARRIER + _REMOTE_BARRIER * machine.remoteness if threads > 1 else 0


def _alone(machine: Machine, link: Link, costs: _Costs) -> float:
    rows = link.step.outputs[0].shape[0] * link.height
    cycles = rows * costs.cycles_a_row + costs.weight_bytes / CACHE_LINE * _LINE_OF_WEIGHTS
    threads = min(machine.tasks_for(cycles), machine.threads)
    passing = _traffic(machine, rows * costs.written_bytes, threads)
    return cycles / threads + costs.wasted_cycles + _STEP + passing + _barrier(machine, threads)


def _estimates(machine: Machine, links: Sequence[Link], costs: Sequence[_Costs]) -> list[_Estimate]:
    """The best band height and its time, for chains of the last link, the last two, and so on."""
    last = links[-1]
    fewest = ceil_div(machine.threads, last.step.outputs[0].shape[0])
    heights = {ceil_div(last.height, fewest << n) for n in range(6)}
    # Bands should begin where Winograd's tiles do, even those of a layer that is then pooled.
    before = links[-2].multiple // math.gcd(links[-2].multiple, last.stride)
    heights |= {round_up(height, before) for height in heights}
    heights = {min(round_up(height, last.multiple), last.height) for height in heights}
    by_height = [list(_with_height(machine, links, costs, height)) for height in heights]
    return [min(choices) for choices in zip(*by_height, strict=True)]


def _with_height(
    machine: Machine, links: Sequence[Link], costs: Sequence[_Costs], height: int
) -> Iterator[_Estimate]:
    batch, _, whole, _ = links[-1].step.outputs[0].shape
    bands = ceil_div(whole, height)
    threads, rounds = min(machine.threads, batch * bands), ceil_div(batch * bands, machine.threads)
    first = height if bands > 2 else 0
    band = Band((first, first + height))
    fixed = _barrier(machine, threads) + _traffic(
        machine, batch * whole * costs[-1].written_bytes, threads
    )
    cycles, weights, passed, footprint = 0.0, 0, 0, 0
    for link, cost in zip(reversed(links), reversed(costs), strict=True):
        if rows := band.extend(link):
            count = rows[1] - rows[0]
            cycles += count * cost.cycles_a_row + cost.wasted_cycles + _STEP
            weights += cost.weight_bytes
            passed += count * cost.written_bytes * (link is not links[-1])
            footprint = max(footprint, count * (cost.written_bytes + cost.read_bytes))
        spilled = passed if footprint > machine.cache_bytes * 5 // 8 else 0
        readings = rounds if footprint + weights > machine.cache_bytes * 7 // 8 else 1
        memory = rounds * spilled * _THROUGH_MEMORY + readings * weights * _LINE_OF_WEIGHTS
        # Some thread is always late, by a part of its last band.
        late = 0.1 * cycles if threads > 1 else 0
        yield _Estimate(rounds * cycles + late + memory / CACHE_LINE + fixed, height)
