"""Deciding what each pass computes and keeps, and remembering the plans."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Protocol

from recaffe.backends.base import Compiler
from recaffe.errors import DivergenceError
from recaffe.graph import functions as fn
from recaffe.graph.ops import Shape
from recaffe.graph.tensor import Origin, Tensor
from recaffe.net.blob import WORTH_CHECKING, Blob
from recaffe.net.cache import Pass, PassCache
from recaffe.net.canvas import Canvases
from recaffe.net.cell import Cell
from recaffe.net.memory import check_room, least_bytes
from recaffe.net.plan import Plan
from recaffe.net.segment import Segment
from recaffe.net.site import Site, errors_at
from recaffe.net.trace import Trace, new_fault


class Update(Hashable, Protocol):
    """A solver's rule, written into the graph."""

    # The weights that it changes.
    weights: Sequence[Blob]

    def trace(
        self, trace: Trace, gradients: Sequence[tuple[Blob, Tensor | None]], healthy: Tensor
    ) -> None:
        """Update these weights, unless the scalar `healthy` is 0."""


class Planner:
    def __init__(
        self,
        sites: Sequence[Site],
        compiler: Compiler,
        random_key: Cell,
        training: bool,
        origin: str = "the net",
    ) -> None:
        self.sites, self.compiler, self.random_key = sites, compiler, random_key
        # What passes must leave in cells, beyond what later layers read.
        self.kept: set[Cell] = set()
        self.keeps_everything = False
        self.expects_backward = False
        # Set by a solver that trains in FP16.
        self.loss_scale: Cell | None = None
        self.loss_fault = new_fault(
            random_key, lambda loss: DivergenceError("the loss is not finite")
        )
        self._weights = [weight for site in sites for weight in site.weights]
        self._weights_version = None if training else self._sum_of_versions
        self._last_writers = {top.data_cell: site for site in sites for top in site.written_tops}
        self._last_readers = {blob.data_cell: site for site in sites for blob in site.bottoms}
        self._saved_cells: dict[tuple[Site, int], Cell] = {}
        self._passes = PassCache(len(sites))
        self.canvases = Canvases()
        self._cached = self._passes.get
        self._origin, self._has_planned = origin, False
        # Whether the plans and the blobs' shapes are as the last forward left them.
        self.is_settled = False

    def unsettle(self) -> None:
        self.is_settled = False

    def forget(self) -> None:
        self._passes.clear()
        self.canvases = Canvases()
        self.unsettle()

    def new_trace(self) -> Trace:
        return Trace(self.random_key, self._last_writers, self.loss_scale)

    def forward(self, segment: Segment) -> Pass:
        def build() -> Pass:
            trace = self._trace_forward(segment)
            self._check_memory(trace, segment, self.expects_backward)
            return self._after_forward(trace, segment, self.expects_backward)

        return self._cached(("forward", segment, segment.shapes()), build)

    def training_step(self, segment: Segment, update: Update | None) -> Pass:
        """Forward, backward and perhaps the update of a whole net, as one program."""

        def build() -> Pass:
            trace = self._trace_forward(segment)
            self._check_memory(trace, segment, backward=True)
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
            given = {v: cell for v, cell in trace.lasting().items() if not cell.is_deferred}
            for site, layer in trace.layers.items():
                for place, value in enumerate(layer.values if site.saved else ()):
                    if place in site.saved and site.saved[place].shape == value.shape:
                        given[value] = site.saved[place]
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

    def cells(self) -> list[Cell]:
        """Those that belong to no blob and no layer."""
        return [self.random_key, self.loss_fault.cell, *self._saved_cells.values()]

    def check_before_loading(self, segment: Segment) -> None:
        """A plan waits for its first batch, which may itself be too large to load."""
        # Without inputs, the blobs still have the shapes that they were built with.
        if not self._has_planned and all(s.layer.definition.type != "Input" for s in self.sites):
            self._check_room(segment, {}, self.expects_backward)

    def _check_memory(self, trace: Trace, segment: Segment, backward: bool) -> None:
        if 8 * sum([value.size for value in trace.data.values()]) > WORTH_CHECKING:
            shapes = {blob: value.shape for blob, value in trace.data.items()}
            self._check_room(segment, shapes, backward)
        self._has_planned = True

    def _check_room(self, segment: Segment, shapes: dict[Blob, Shape], backward: bool) -> None:
        keeps_all = self.keeps_everything
        needed = least_bytes(segment.sites, shapes, keeps_all=keeps_all, backward=backward)
        tops = (shapes.get(top, top.shape) for site in self.sites for top in site.tops)
        batch = next((shape[0] for shape in tops if shape), 1)
        with errors_at(self._origin):
            check_room(self.random_key.backend, needed, batch, is_first=not self._has_planned)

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
        only_infers = self._weights_version and not saving and not self.compiler.is_instant
        plan = Plan(
            self.compiler,
            trace,
            outputs | trace.carried,
            weights_version=self._weights_version,
            replayable=True,
            canvases=self.canvases if only_infers else None,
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
                outputs[blob.diff_cell] = trace.unscaled(diff)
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
