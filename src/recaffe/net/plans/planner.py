"""Deciding what each pass computes and keeps, and remembering the plans."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

from recaffe.backends.base import Compiler
from recaffe.errors import DivergenceError
from recaffe.graph import functions as fn
from recaffe.graph.ops import Map, Shape
from recaffe.graph.scalar import COPY
from recaffe.graph.tensor import Origin, Tensor
from recaffe.net.blobs.blob import WORTH_CHECKING, Blob
from recaffe.net.blobs.synced_memory import SyncedMemory, WeightStamp
from recaffe.net.plans.cache import Pass, PassCache
from recaffe.net.plans.canvas import Canvases
from recaffe.net.plans.footprint import check_room, least_bytes
from recaffe.net.plans.plan import Plan
from recaffe.net.plans.segment import Segment
from recaffe.net.wiring.trace import Trace, new_fault
from recaffe.net.wiring.wired_layer import WiredLayer, errors_at, losses_of

# A training step whose blobs have fewer values than this stores them all.
LEAST_REPLAYED = 1 << 24


class Update(Hashable, Protocol):
    """A solver's rule, written into the graph."""

    # The weights that it changes.
    weights: Sequence[Blob]

    def trace(
        self, trace: Trace, gradients: Sequence[tuple[Blob, Tensor | None]], healthy: Tensor
    ) -> None:
        """Update these weights, unless the scalar `healthy` is 0."""


@dataclass(frozen=True)
class PlanSettings:
    """All that a plan depends on, besides the layers and their shapes."""

    compiler: Compiler
    # What passes must store, beyond what later layers read.
    kept: frozenset[SyncedMemory]
    keeps_everything: bool = False
    # Whether a training step may skip what `keeps_everything` asks for, to be replayed if read.
    replays_steps: bool = True
    expects_backward: bool = False
    # Of a solver that trains in FP16.
    loss_scale: SyncedMemory | None = None


class Planner:
    """Makes the plan of each pass. It runs nothing, and only its Runner changes its settings."""

    def __init__(
        self,
        layers: Sequence[WiredLayer],
        settings: PlanSettings,
        random_key: SyncedMemory,
        stamp: WeightStamp,
        training: bool,
        origin: str,
    ) -> None:
        self.layers, self.settings, self.random_key = layers, settings, random_key
        self._stamp, self.losses = stamp, losses_of(layers)
        self.loss_fault = new_fault(
            random_key, lambda loss: DivergenceError("the loss is not finite")
        )
        self._weights = [weight for wired in layers for weight in wired.weights]
        self._weights_version = None if training else self._sum_of_versions
        self._last_writers = {
            top.data_memory: wired for wired in layers for top in wired.written_tops
        }
        self._last_readers = {blob.data_memory: wired for wired in layers for blob in wired.bottoms}
        self._saved_memories: dict[tuple[WiredLayer, int], SyncedMemory] = {}
        self._passes = PassCache(len(layers))
        self.canvases = Canvases()
        self._cached = self._passes.get
        self._origin, self._has_planned = origin, False

    def start_afresh(self, settings: PlanSettings) -> None:
        self.settings = settings
        self._passes.clear()
        self.canvases = Canvases()

    def new_trace(self) -> Trace:
        return Trace(self.random_key, self._last_writers, self.settings.loss_scale)

    def forward(self, segment: Segment) -> Pass:
        def build() -> Pass:
            trace = self._trace_forward(segment)
            keeps_all, saving = self.settings.keeps_everything, self.settings.expects_backward
            self._check_memory(trace, segment, keeps_all, backward=saving)
            return self._after_forward(trace, segment, keeps_all, saving)

        return self._cached(("forward", segment, segment.shapes()), build)

    def training_step(self, segment: Segment, update: Update | None) -> Pass:
        """Forward, backward and perhaps the update of a whole net, as one program."""

        def build() -> Pass:
            trace = self._trace_forward(segment)
            copies = self._weights_to_replay_from(trace)
            keeps_all = self.settings.keeps_everything and copies is None
            self._check_memory(trace, segment, keeps_all, backward=True)
            self._check_loss(trace)
            healthy = self._healthy(trace)
            waiting = {weight.diff_memory: weight for weight in update.weights} if update else {}
            first_users = {
                w.diff_memory: wired for wired in self.layers[::-1] for w in wired.weights
            }
            for wired in reversed(self.layers):
                trace.backward(wired)
                # Updating at once lets the update fuse with the gradient, while it is in cache.
                done = [w.diff_memory for w in wired.weights if first_users[w.diff_memory] is wired]
                ready = [waiting.pop(memory) for memory in done if memory in waiting]
                if update and ready:
                    self._trace_update(trace, update, ready, healthy, wired.name)
            if copies is not None:
                diffs = ((blob, diff) for blob, diff in trace.diffs.items() if diff is not None)
                trace.written.update({b.diff_memory: trace.unscaled(diff) for b, diff in diffs})
            return self._after_forward(trace, segment, keeps_all, keeps_all, copies)

        return self._cached(("step", segment, segment.shapes(), update), build)

    def backward(self, traced: Segment, first: int) -> Pass:
        """Backward to layer `first`. `traced` may begin earlier, where its in-place chain does."""

        def build() -> Pass:
            trace = self._trace_forward(traced)
            trace.updates.clear()
            trace.mirrors.clear()
            given = {v: memory for v, memory in trace.lasting().items() if not memory.is_deferred}
            for wired, layer in trace.layers.items():
                for place, value in enumerate(layer.values if wired.saved else ()):
                    if place in wired.saved and wired.saved[place].shape == value.shape:
                        given[value] = wired.saved[place]
            for wired in reversed(traced.layers):
                if wired.index >= first:
                    trace.backward(wired)
            outputs, zeroed = self._after_backward(trace, traced, self.settings.keeps_everything)
            plan = Plan(
                self.settings.compiler,
                self._stamp,
                trace,
                outputs,
                given,
                weights_version=self._weights_version,
            )
            return Pass(plan, zeroed=zeroed)

        saved = tuple([tuple(wired.saved) for wired in traced.layers])
        return self._cached(("backward", traced, traced.shapes(), first, saved), build)

    def loss_check(self) -> Pass:
        def build() -> Pass:
            trace = self.new_trace()
            self._check_loss(trace)
            return Pass(Plan(self.settings.compiler, self._stamp, trace, {}))

        return self._cached(("loss", *[blob.shape for blob in self.losses]), build)

    def update(self, update: Update) -> Pass:
        def build() -> Pass:
            trace = self.new_trace()
            self._trace_update(trace, update, update.weights, self._healthy(trace), "")
            return Pass(Plan(self.settings.compiler, self._stamp, trace, {}))

        return self._cached(("update", update), build)

    def saved_memory(self, wired: WiredLayer, place: int) -> SyncedMemory:
        return self._saved_memories.setdefault(
            (wired, place), SyncedMemory(self.random_key.backend)
        )

    def memories(self) -> list[SyncedMemory]:
        """The memories that belong to no blob and no layer."""
        return [self.random_key, self.loss_fault.memory, *self._saved_memories.values()]

    def check_before_loading(self, segment: Segment) -> None:
        """Refuse a net that is too large before its first batch is loaded, which may not fit."""
        # Without inputs, the blobs still have the shapes that they were built with.
        if not self._has_planned and all(s.layer.definition.type != "Input" for s in self.layers):
            keeps_all = self.settings.keeps_everything and not self.settings.replays_steps
            self._check_room(segment, {}, keeps_all, self.settings.expects_backward)

    def _weights_to_replay_from(self, trace: Trace) -> dict[Tensor, Tensor] | None:
        """Copies of the weights as this step finds them, if those are much less than its blobs."""
        if not (self.settings.keeps_everything and self.settings.replays_steps):
            return None
        # Statistics that the forward gathers have no effect on it.
        weights = [
            trace.reads[m] for m in trace.reads if m in trace.weights and m not in trace.updates
        ]
        blobs = sum(value.size for value in trace.written.values())
        if blobs < max(LEAST_REPLAYED, 2 * sum(weight.size for weight in weights)):
            return None
        return {weight: trace.graph.apply(Map(COPY), [weight], weight.shape) for weight in weights}

    def _check_memory(
        self, trace: Trace, segment: Segment, keeps_all: bool, backward: bool
    ) -> None:
        if 8 * sum([value.size for value in trace.data.values()]) > WORTH_CHECKING:
            shapes = {blob: value.shape for blob, value in trace.data.items()}
            self._check_room(segment, shapes, keeps_all, backward)
        self._has_planned = True

    def _check_room(
        self, segment: Segment, shapes: dict[Blob, Shape], keeps_all: bool, backward: bool
    ) -> None:
        needed = least_bytes(segment.layers, shapes, keeps_all=keeps_all, backward=backward)
        tops = (shapes.get(top, top.shape) for wired in self.layers for top in wired.tops)
        batch = next((shape[0] for shape in tops if shape), 1)
        with errors_at(self._origin):
            check_room(self.random_key.backend, needed, batch, is_first=not self._has_planned)

    def _trace_forward(self, segment: Segment) -> Trace:
        trace = self.new_trace()
        for wired in segment.layers:
            trace.forward(wired)
        return trace

    def _after_forward(
        self,
        trace: Trace,
        segment: Segment,
        keeps_all: bool,
        saving: bool,
        copies: dict[Tensor, Tensor] | None = None,
    ) -> Pass:
        last = segment.layers[-1]
        kept = {*self.settings.kept, *(top.data_memory for top in last.tops), *trace.reads}
        kept.update(
            memory for memory, wired in self._last_readers.items() if wired.index > last.index
        )
        outputs, zeroed = self._after_backward(trace, segment, keeps_all)
        saved = []
        if saving:
            memories, nameless = trace.needed_by_backward()
            kept |= memories
            for (wired, place), value in nameless.items():
                saved.append((wired, place, self.saved_memory(wired, place)))
                outputs[saved[-1][2]] = value
        skipped = []
        for memory, value in trace.written.items():
            if keeps_all or memory in kept or memory in outputs:
                outputs[memory] = value
            else:
                skipped.append((memory, value.shape))
        only_infers = self._weights_version and not saving and not self.settings.compiler.is_instant
        plan = Plan(
            self.settings.compiler,
            self._stamp,
            trace,
            outputs | trace.carried,
            weights_version=self._weights_version,
            replayable=True,
            canvases=self.canvases if only_infers else None,
            copies=copies,
        )
        shapes = [(blob, value.shape) for blob, value in trace.data.items()]
        return Pass(plan, shapes, skipped, zeroed, saved)

    def _after_backward(
        self, trace: Trace, segment: Segment, keeps_all: bool
    ) -> tuple[dict[SyncedMemory, Tensor], list[SyncedMemory]]:
        for weight in self._weights:
            if weight.diff_memory in trace.weight_gradients:
                total = trace.accumulated_gradient(weight.diff_memory, weight.shape)
                assert total is not None
                trace.updates[weight.diff_memory] = total
        outputs, zeroed = {}, []
        for blob, diff in trace.diffs.items():
            if diff is None:
                zeroed.append(blob.diff_memory)
            elif keeps_all or blob in segment.inputs or blob.diff_memory in self.settings.kept:
                outputs[blob.diff_memory] = trace.unscaled(diff)
        return outputs, zeroed

    def _check_loss(self, trace: Trace) -> None:
        for blob in self.losses:
            loss = trace.value(blob)
            trace.check(self.loss_fault, fn.is_finite(loss), loss)

    def _healthy(self, trace: Trace) -> Tensor:
        worst = trace.current(self.loss_fault.memory, ())
        for wired in self.layers:
            for fault in wired.faults:
                worst = fn.maximum(worst, trace.current(fault.memory, ()))
        return fn.equal(worst, float("-inf"))

    def _trace_update(
        self, trace: Trace, update: Update, weights: Sequence[Blob], healthy: Tensor, layer: str
    ) -> None:
        trace.graph.origins = (Origin(layer, "update"),)
        gradients = [(w, trace.accumulated_gradient(w.diff_memory, w.shape)) for w in weights]
        update.trace(trace, gradients, healthy)

    def _sum_of_versions(self) -> int:
        return sum([weight.data_memory.version for weight in self._weights])
