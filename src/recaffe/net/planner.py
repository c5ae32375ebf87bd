"""Deciding what each pass computes and keeps, and remembering the plans."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Protocol

from recaffe.backends.base import Compiler
from recaffe.errors import DivergenceError
from recaffe.graph import functions as fn
from recaffe.graph.ops import Shape
from recaffe.graph.tensor import Origin, Tensor
from recaffe.net.blob import Blob
from recaffe.net.cell import Cell
from recaffe.net.plan import Plan
from recaffe.net.segment import Segment
from recaffe.net.site import Site
from recaffe.net.trace import Trace, new_fault

# Enough for an image pyramid, without letting large old plans hold on to memory.
_MOST_PLANS = 48
_MOST_IDLE_BYTES = 128 << 20
_ALWAYS_KEPT_PLANS = 4


class Update(Hashable, Protocol):
    """A solver's rule, written into the graph."""

    # The weights that it changes.
    weights: Sequence[Blob]

    def trace(
        self, trace: Trace, gradients: Sequence[tuple[Blob, Tensor | None]], healthy: Tensor
    ) -> None:
        """Update these weights, unless the scalar `healthy` is 0."""


class Pass(NamedTuple):
    """A plan, and what to do to the cells that it does not write."""

    plan: Plan
    shapes: Sequence[tuple[Blob, Shape]] = ()
    # Computed on the way, but stored only if someone asks.
    skipped: Sequence[tuple[Cell, Shape]] = ()
    zeroed: Sequence[Cell] = ()
    saved: Sequence[tuple[Site, int, Cell]] = ()


class Planner:
    def __init__(
        self, sites: Sequence[Site], compiler: Compiler, random_key: Cell, training: bool
    ) -> None:
        self.sites, self.compiler, self.random_key = sites, compiler, random_key
        # What passes must leave in cells, beyond what later layers read.
        self.kept: set[Cell] = set()
        self.keeps_everything = False
        self.expects_backward = False
        self.loss_fault = new_fault(
            random_key, lambda loss: DivergenceError("the loss is not finite")
        )
        self._weights = [weight for site in sites for weight in site.weights]
        self._weights_version = None if training else self._sum_of_versions
        self._last_writers = {top.data_cell: site for site in sites for top in site.written_tops}
        self._last_readers = {blob.data_cell: site for site in sites for blob in site.bottoms}
        self._saved_cells: dict[tuple[Site, int], Cell] = {}
        self._passes: OrderedDict[Hashable, list[Pass]] = OrderedDict()

    def forget(self) -> None:
        self._passes.clear()

    def new_trace(self) -> Trace:
        return Trace(self.random_key, self._last_writers)

    def forward(self, segment: Segment) -> Pass:
        def build() -> Pass:
            return self._after_forward(self._trace_forward(segment), segment, self.expects_backward)

        return self._cached(("forward", segment, segment.shapes()), build)

    def training_step(self, segment: Segment, update: Update | None) -> Pass:
        """Forward, backward and perhaps the update of a whole net, as one program."""

        def build() -> Pass:
            trace = self._trace_forward(segment)
            self._check_loss(trace)
            healthy = self._healthy(trace)
            waiting = {weight.diff_cell: weight for weight in update.weights} if update else {}
            first_users = {w.diff_cell: site for site in self.sites[::-1] for w in site.weights}
            for site in reversed(self.sites):
                trace.backward(site)
                # Updating at once lets the update fuse with the gradient, while it is in cache.
                done = [w.diff_cell for w in site.weights if first_users[w.diff_cell] is site]
                ready = [waiting.pop(cell) for cell in done if cell in waiting]
                if update and ready:
                    self._trace_update(trace, update, ready, healthy, site.name)
            return self._after_forward(trace, segment, self.keeps_everything)

        return self._cached(("step", segment, segment.shapes(), update), build)

    def backward(self, traced: Segment, first: int) -> Pass:
        """Backward to layer `first`. `traced` may begin earlier, where its in-place chain does."""

        def build() -> Pass:
            trace = self._trace_forward(traced)
            trace.updates.clear()
            held = dict(trace.lasting)
            for site, layer in trace.layers.items():
                values = layer.values
                held.update({values[i]: c for i, c in site.saved.items() if i < len(values)})
            given = {v: c for v, c in held.items() if c.shape == v.shape and not c.is_deferred}
            for site in reversed(traced.sites):
                if site.index >= first:
                    trace.backward(site)
            outputs, zeroed = self._after_backward(trace, traced)
            plan = Plan(self.compiler, trace, outputs, given, weights_version=self._weights_version)
            return Pass(plan, zeroed=zeroed)

        saved = tuple([tuple(site.saved) for site in traced.sites])
        return self._cached(("backward", traced, traced.shapes(), first, saved), build)

    def loss_check(self) -> Pass:
        def build() -> Pass:
            trace = self.new_trace()
            self._check_loss(trace)
            return Pass(Plan(self.compiler, trace, {}))

        return self._cached(("loss", *[blob.shape for blob in self.losses]), build)

    def update(self, update: Update) -> Pass:
        def build() -> Pass:
            trace = self.new_trace()
            self._trace_update(trace, update, update.weights, self._healthy(trace), "")
            return Pass(Plan(self.compiler, trace, {}))

        return self._cached(("update", update), build)

    @property
    def losses(self) -> list[Blob]:
        return [
            top
            for site in self.sites
            for top, weight in zip(site.tops, site.loss_weights, strict=True)
            if weight
        ]

    def saved_cell(self, site: Site, place: int) -> Cell:
        return self._saved_cells.setdefault((site, place), Cell(self.random_key.backend))

    def _trace_forward(self, segment: Segment) -> Trace:
        trace = self.new_trace()
        for site in segment.sites:
            trace.forward(site)
        return trace

    def _after_forward(self, trace: Trace, segment: Segment, saving: bool) -> Pass:
        last = segment.sites[-1]
        kept = self.kept | {top.data_cell for top in last.tops} | trace.reads.keys()
        kept.update(cell for cell, site in self._last_readers.items() if site.index > last.index)
        outputs, zeroed = self._after_backward(trace, segment)
        saved = []
        if saving:
            cells, nameless = trace.needed_by_backward()
            kept |= cells
            for (site, place), value in nameless.items():
                saved.append((site, place, self.saved_cell(site, place)))
                outputs[saved[-1][2]] = value
        skipped = []
        for cell, value in trace.written.items():
            if self.keeps_everything or cell in kept:
                outputs[cell] = value
            else:
                skipped.append((cell, value.shape))
        plan = Plan(
            self.compiler,
            trace,
            outputs | trace.carried,
            weights_version=self._weights_version,
            replayable=True,
        )
        shapes = [(blob, value.shape) for blob, value in trace.data.items()]
        return Pass(plan, shapes, skipped, zeroed, saved)

    def _after_backward(
        self, trace: Trace, segment: Segment
    ) -> tuple[dict[Cell, Tensor], list[Cell]]:
        for weight in self._weights:
            if weight.diff_cell in trace.weight_gradients:
                total = trace.accumulated_gradient(weight.diff_cell, weight.shape)
                assert total is not None
                trace.updates[weight.diff_cell] = total
        outputs, zeroed = {}, []
        for blob, diff in trace.diffs.items():
            if diff is None:
                zeroed.append(blob.diff_cell)
            elif self.keeps_everything or blob in segment.inputs or blob.diff_cell in self.kept:
                outputs[blob.diff_cell] = diff
        return outputs, zeroed

    def _check_loss(self, trace: Trace) -> None:
        for blob in self.losses:
            loss = trace.value(blob)
            trace.check(self.loss_fault, fn.is_finite(loss), loss)

    def _healthy(self, trace: Trace) -> Tensor:
        worst = trace.current(self.loss_fault.cell, ())
        for site in self.sites:
            for fault in site.faults:
                worst = fn.maximum(worst, trace.current(fault.cell, ()))
        return fn.equal(worst, float("-inf"))

    def _trace_update(
        self, trace: Trace, update: Update, weights: Sequence[Blob], healthy: Tensor, layer: str
    ) -> None:
        trace.graph.origins = (Origin(layer, "update"),)
        gradients = [(w, trace.accumulated_gradient(w.diff_cell, w.shape)) for w in weights]
        update.trace(trace, gradients, healthy)

    def _sum_of_versions(self) -> int:
        return sum([weight.data_cell.version for weight in self._weights])

    def _cached(self, key: Hashable, build: Callable[[], Pass]) -> Pass:
        for known in self._passes.get(key, ()):
            if known.plan.still_applies():
                self._passes.move_to_end(key)
                return known
        sizes = [sum(p.plan.held_bytes for p in variants) for variants in self._passes.values()]
        del sizes[-_ALWAYS_KEPT_PLANS:]
        while len(self._passes) > _MOST_PLANS or sum(sizes) > _MOST_IDLE_BYTES:
            self._passes.popitem(last=False)
            sizes.pop(0)
        built = build()
        self._passes.setdefault(key, []).append(built)
        return built
