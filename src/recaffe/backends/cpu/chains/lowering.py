"""A chain as one launch, with a task for each band of each image.

Bands that differ only in where they lie share one table of launches. A task copies that table
into its scratch, and points it at its own rows and its own memory for the values in between.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from recaffe.backends.cpu import ops as cpu
from recaffe.backends.cpu.chains.bands import ROW_AXIS, Band, Link, Rows
from recaffe.backends.cpu.chains.selection import band_height
from recaffe.backends.cpu.kernels.launch import Call, Launch, Machine, Relocatable, apart
from recaffe.backends.cpu.lower import lower
from recaffe.backends.cpu.rules import core_of
from recaffe.codegen.builder import Builder
from recaffe.codegen.jit import Kernel
from recaffe.graph import ops
from recaffe.graph.passes.layout import Buffer, Layout, Step
from recaffe.graph.passes.memory import plan_memory
from recaffe.graph.tensor import replaced
from recaffe.graph.views import View, dense_strides


class _Variant(NamedTuple):
    table: Relocatable
    arena_bytes: int


def chain_launch(machine: Machine, links: Sequence[Link]) -> Launch:
    inner = {view.memory for link in links[:-1] for view in link.step.outputs}
    operands = [view for link in links for view in _operands(link) if view.memory not in inner]
    (batch, _, whole, _), height = links[-1].step.outputs[0].shape, band_height(machine, links)
    variants: dict[Hashable, _Variant] = {}
    bands: list[list[Any]] = []
    for first in range(0, whole, height):
        cut = _Cut(links, inner, (first, min(first + height, whole)))
        if cut.form not in variants:
            variants[cut.form] = _lowered(machine._replace(threads=1), cut.steps(), len(operands))
        bands.append([variants[cut.form].table, *cut.offsets])
    launches = [launch for variant in variants.values() for launch in variant.table.launches]
    arena_bytes = apart(max(variant.arena_bytes for variant in variants.values()))
    inner_bytes = apart(max(launch.scratch_bytes for launch in launches))
    arguments = {
        "bands": bands,
        "band_count": len(bands),
        "operands": operands,
        "image_steps": [view.strides[0] * view.item_size for view in operands],
        "operand_count": len(operands),
        "arena_start": inner_bytes,
        "bases_start": inner_bytes + arena_bytes,
    }
    scratch_bytes = inner_bytes + arena_bytes + 8 * (len(operands) + 2)
    name = "bands of " + ", ".join(dict.fromkeys(launch.name for launch in launches))
    return Launch(Call(Kernel(chain_kernel), arguments), batch * len(bands), name, scratch_bytes)


def _operands(link: Link) -> list[View]:
    """The inputs and outputs, each with the batch as its first axis, even if it ignores it."""
    step, shape = link.step, link.step.outputs[0].shape
    arity = step.op.arity if isinstance(step.op, ops.Fused) else 0
    if not isinstance(step.op, ops.Fused | ops.Map):
        arity = len(step.inputs)
    views = []
    for position, view in enumerate(step.inputs):
        if position in link.images:
            views.append(view)
        elif position < arity:
            views.append(view._replace(shape=(1, *view.shape), strides=(0, *view.strides)))
        else:
            views.append(view._replace(shape=shape, strides=view.broadcast_strides(len(shape))))
    return views + step.outputs


class _Cut:
    """One band of a chain. Bands of equal `form` differ only in the `offsets` of their operands."""

    def __init__(self, links: Sequence[Link], inner: set[Buffer], rows: Rows) -> None:
        band = Band(rows)
        self._links, self._inner, self._held = links, inner, band.held
        self._rows = [band.extend(link) for link in reversed(links)][::-1]
        self.offsets: list[int] = []
        form: list[Hashable] = []
        for link, own in zip(links, self._rows, strict=True):
            form.append(own and self._pad(link, own))
            for position, view in enumerate(_operands(link)):
                first, end = self._span(link, position, own) if own else (0, 0)
                if view.memory not in inner:
                    self.offsets.append(first * view.strides[ROW_AXIS] * view.item_size)
                    form.append(end - first)
                elif own:
                    low, high = band.held[view.memory]
                    form.append((first - low, end - low, high - low))
        self.form = tuple(form)

    def steps(self) -> list[Step]:
        """The steps on this band of one image. Operand n of the chain is input n."""
        steps, count, buffers = [], 0, dict[Buffer, Buffer]()
        for link, own in zip(self._links, self._rows, strict=True):
            views = []
            for position, view in enumerate(_operands(link)):
                count += view.memory not in self._inner
                if own is None:
                    continue
                first, end = self._span(link, position, own)
                shape = (1, *replaced(view.shape, ROW_AXIS, end - first)[1:])
                if view.memory in self._inner:
                    views.append(self._private(link, position, view, first, buffers, shape))
                    continue
                if first == end:
                    view = link.step.inputs[position]
                    shape = view.shape
                views.append(view._replace(memory=Buffer(0, count - 1), offset=0, shape=shape))
            if own:
                arity, op = len(link.step.inputs), _with_pad(link.step.op, self._pad(link, own))
                steps.append(Step(op, views[:arity], views[arity:], ()))
        return steps

    def _private(
        self,
        link: Link,
        position: int,
        view: View,
        first: int,
        buffers: dict[Buffer, Buffer],
        shape: ops.Shape,
    ) -> View:
        place, (low, high) = link.places[position], self._held[view.memory]
        assert place is not None
        whole = (1, *replaced(place.whole, ROW_AXIS, high - low)[1:])
        buffer = buffers.setdefault(view.memory, Buffer(math.prod(whole) * view.item_size))
        image = View(buffer, 0, whole, dense_strides(whole, place.order), view.dtype)
        return image.box(replaced(place.start, ROW_AXIS, link.top(position) + first - low), shape)

    @staticmethod
    def _span(link: Link, position: int, own: Rows) -> Rows:
        """The rows of an operand. Weights have none."""
        if position == 1 and isinstance(core_of(link.step.op), cpu.Convolving):
            return 0, 0
        return link.reads(position, own) if position in link.images else own

    @staticmethod
    def _pad(link: Link, own: Rows) -> int:
        return max(link.pad - own[0] * link.stride, 0)


def _with_pad(op: Any, pad: int) -> Any:
    """The op, with so many rows of padding above its input."""
    if isinstance(op, ops.Fused):
        return replace(op, core=_with_pad(op.core, pad))
    if isinstance(op, ops.Map | cpu.Interleave):
        return op
    return replace(op, window=op.window._replace(pad=(pad, op.window.pad[1])))


def _lowered(machine: Machine, steps: list[Step], operands: int) -> _Variant:
    launches = [launch for step in steps for launch in lower(machine, step)]
    return _Variant(
        Relocatable(launches), sum(plan_memory(Layout(steps, []), operands).arena_bytes)
    )


def chain_kernel(k: Builder) -> None:
    task, scratch = k.parameters(2)
    image, count = task // k.argument("band_count"), k.argument("operand_count")
    band = k.word(k.argument("bands"), task % k.argument("band_count"))
    # By slot: the table itself, each operand, and then the arena.
    bases = scratch + k.argument("bases_start") + 8
    table = bases + (count + 1) * 8
    k.set_word(bases, -1, table)
    k.set_word(bases, count, scratch + k.argument("arena_start"))
    with k.loop(0, count) as slot:
        start = k.word(k.argument("operands"), slot) + k.word(band, slot + 1)
        k.set_word(bases, slot, start + image * k.word(k.argument("image_steps"), slot))

    source = k.word(band, 0)
    launches, words, addresses = (k.word(source, index) for index in range(3))
    with k.loop(0, words * 8, k.lanes * 4) as offset:
        k.store(k.load(k.vector("i32"), source + 24, offset), table, offset)
    with k.loop(words + 3, words + 3 + addresses * 2, 2) as entry:
        position, slot = k.word(source, entry), k.word(source, entry + 1)
        k.set_word(table, position, k.word(source, position + 3) + k.word(bases, slot))
    with k.loop(0, launches) as number, k.loop(0, k.word(table, number * 2 + 1)) as each:
        k.call(k.word(table, number * 2), each, scratch)
