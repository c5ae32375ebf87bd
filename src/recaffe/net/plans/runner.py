"""Running passes, and computing after the fact what a pass did not store."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import numpy as np

from recaffe.backends.base import DirectCall, OutOfMemory, Timing
from recaffe.errors import DeviceError
from recaffe.graph.tensor import Origin
from recaffe.graph.views import View
from recaffe.net.blobs.synced_memory import SyncedMemory
from recaffe.net.plans import debug
from recaffe.net.plans.cache import Pass
from recaffe.net.plans.footprint import what_fits
from recaffe.net.plans.planner import Planner, Update
from recaffe.net.plans.segment import Segment, cut
from recaffe.net.wiring.build import size_tops
from recaffe.net.wiring.wired_layer import errors_at

# Someone who asks for this many missing blobs is probably going through them all.
_REPLAYS_BEFORE_KEEPING_ALL = 3

Event = Literal["before_forward", "after_forward", "before_backward", "after_backward"]


class _Replay:
    """A finished run, from whose own inputs anything that it skipped can still be had."""

    def __init__(self, runner: Runner, done: Pass, inputs: Sequence[View]) -> None:
        self._runner, self.done, self.inputs = runner, done, inputs
        self._count = 0

    def __call__(self, memory: SyncedMemory) -> None:
        self._count += 1
        if self._count < _REPLAYS_BEFORE_KEEPING_ALL:
            self.recover([memory])
        else:
            self.recover([memory, *self.missing()])

    def missing(self) -> list[SyncedMemory]:
        return [memory for memory, _ in self.done.skipped if memory.is_deferred]

    def recover(self, memories: Sequence[SyncedMemory], for_backward: bool = False) -> None:
        planner, plan = self._runner.planner, self.done.plan
        outputs = {memory: plan.trace.written[memory] for memory in memories}
        if for_backward:
            for (wired, place), value in plan.trace.needed_by_backward()[1].items():
                wired.saved[place] = planner.saved_memory(wired, place)
                outputs[wired.saved[place]] = value
        if outputs:
            plan.replay(self.inputs, outputs)
            self._runner.keep(memories)


class Runner:
    """Runs a net's passes, and tells its planner what they must keep. Ranges are inclusive."""

    def __init__(self, planner: Planner, seed: int) -> None:
        self.planner = planner
        self.seed = seed
        self.forward_count = 0
        # When a list, every launch and every layer's work on the host is timed into it.
        self.timings: list[Timing] | None = None
        # Whether to log the size of what each layer writes.
        self.debug_info = False
        self._watchers: dict[Event, list[Callable[[int], object]]] = {}
        self._layers = planner.layers
        self._weighed = {
            top: (weight, top.count)
            for wired in self._layers
            for top, weight in zip(wired.tops, wired.loss_weights, strict=True)
            if weight and top.shape
        }
        self._chain_starts: dict[Segment, int] = {}
        self._draws_random = any(wired.draws_random for wired in self._layers)
        self._segments: dict[tuple[int, int], list[Segment]] = {}
        self._replays: list[_Replay] = []
        self._last_range = (0, -1)
        self._has_saved = False
        # Whether the last pass was a training step that left blobs to be replayed.
        self._is_step_partial = False
        # Whether the plans and the blobs' shapes are as the last forward left them.
        self._is_settled = False

    def unsettle(self) -> None:
        """Note that a shape may have changed, so that the next pass looks for its plan again."""
        self._is_settled = False

    def replan(self, **changes: Any) -> None:
        """Drop every plan, and make later ones with these changes to the `PlanSettings`."""
        self.planner.start_afresh(dataclasses.replace(self.planner.settings, **changes))
        self._is_settled = False

    def keep(self, memories: Iterable[SyncedMemory]) -> None:
        """Store these in every pass from now on."""
        self.replan(kept=self.planner.settings.kept.union(memories))

    def forward(self, first: int, last: int) -> None:
        if self._is_step_partial:
            self._complete_step()
        if self._is_settled and (first, last) == self._last_range and not self.debug_info:
            # The same plan as last time, and the blobs that it skips still wait on its replay.
            replay = self._replays[0]
            self.forward_count += 1
            replay.inputs = replay.done.plan.run(self.timings)
            return
        self._begin_forward(first, last)
        if self._goes_by_layer():
            for index in range(first, last + 1):
                self._tell("before_forward", index)
                self._forward_segment(*self._cut(index, index))
                if self.debug_info:
                    debug.log_forward(self._layers[index])
                self._tell("after_forward", index)
            return
        segments = self._cut(first, last)
        if len(segments) == 1 and not (segments[0].hosts or segments[0].blob_layer):
            # Set first, so that whatever the pass itself changes can take it back.
            self._is_settled = not self._draws_random
        try:
            for segment in segments:
                self._forward_segment(segment)
        except BaseException:
            self.unsettle()
            raise

    def direct_call(self, fed: Sequence[View], fetched: Sequence[View]) -> DirectCall | None:
        """As `Program.direct_call`, if the last forward was one plan with no work on the host."""
        return self._replays[0].done.plan.direct_call(fed, fetched) if self._is_settled else None

    def watch(self, event: Event, callback: Callable[[int], object]) -> None:
        """Call back with each layer's index. From now on the layers run one by one."""
        self._watchers.setdefault(event, []).append(callback)
        self.unsettle()

    def backward(self, last: int, first: int) -> None:
        if self._is_step_partial:
            self._complete_step()
        by_layer = self._goes_by_layer()
        if not self.planner.settings.expects_backward:
            self.replan(expects_backward=True)
            for replay in self._replays:
                replay.recover(replay.missing(), for_backward=True)
        if not by_layer:
            for segment in reversed(self._cut(first, last)):
                self._backward_segment(segment)
            return
        for index in range(last, first - 1, -1):
            self._tell("before_backward", index)
            self._backward_segment(*self._cut(index, index))
            if self.debug_info and self._layers[index].needs_backward:
                debug.log_backward(self._layers[index])
            self._tell("after_backward", index)
        if self.debug_info and (first, last) == (0, len(self._layers) - 1):
            debug.log_norms(self._layers)

    def forward_backward(self, update: Update | None = None) -> None:
        """A whole training pass. A loss that is not finite is a fault, and stops `update`."""
        last = len(self._layers) - 1
        segments = self._cut(0, last)
        if len(segments) == 1 and not segments[0].blob_layer and not self._goes_by_layer():
            self._begin_forward(0, last)
            self._call_hosts(segments[0])
            step = self.planner.training_step(segments[0], update)
            self._run_forward(segments[0], step)
            self._is_step_partial = self.planner.settings.keeps_everything and bool(step.skipped)
            return
        self.forward(0, last)
        self.check_loss()
        self.backward(last, 0)
        if update:
            self.apply(update)

    def check_loss(self) -> None:
        self._run(self.planner.loss_check())

    def apply(self, update: Update) -> None:
        self._run(self.planner.update(update))

    def reshape(self) -> None:
        """Size every blob. The plans that this makes are those that the next forward needs."""
        self.unsettle()
        for segment in self._cut(0, len(self._layers) - 1):
            if segment.hosts or segment.blob_layer:
                for wired in segment.layers:
                    with errors_at(wired.place):
                        size_tops(wired, self.planner.new_trace())
            else:
                for blob, shape in self.planner.forward(segment).shapes:
                    blob.shape = shape

    def store_skipped(self) -> None:
        """Make the blobs independent of the last pass's plans, without keeping them hereafter."""
        kept = self.planner.settings.kept
        for replay in self._replays:
            replay.recover(replay.missing())
        self._replays = []
        self.replan(kept=kept)

    def keep_everything(self) -> None:
        """From now on store every blob's data and diff, beginning with those of the last pass."""
        if not self.planner.settings.keeps_everything:
            for replay in self._replays:
                replay.recover(replay.missing())
            self.replan(keeps_everything=True)

    def _complete_step(self) -> None:
        """Store what the last step skipped, since a script's own passes may build on any blob."""
        self._is_step_partial = False
        for replay in self._replays:
            replay.recover(replay.missing(), for_backward=True)
        self.replan(replays_steps=False)

    def _goes_by_layer(self) -> bool:
        if self._watchers or self.debug_info:
            self.keep_everything()
            return True
        return False

    def _tell(self, event: Event, index: int) -> None:
        for callback in self._watchers.get(event, ()):
            callback(index)

    def _forward_segment(self, segment: Segment) -> None:
        if segment.blob_layer:
            started = time.perf_counter()
            with errors_at(segment.layers[0].place):
                segment.blob_layer.reshape_blobs()
                segment.blob_layer.forward_blobs()
            self._note_host_time(segment.layers[0].name, started)
        else:
            self._call_hosts(segment)
            self._run_forward(segment, self.planner.forward(segment))

    def _backward_segment(self, segment: Segment) -> None:
        wired = segment.layers[0]
        if not any(wired.needs_backward for wired in segment.layers):
            return
        if segment.blob_layer:
            with errors_at(wired.place):
                segment.blob_layer.backward_blobs(list(wired.bottom_gradients))
            return
        if segment not in self._chain_starts:
            self._chain_starts[segment] = self._chain_start(segment)
        (traced,) = self._cut(self._chain_starts[segment], segment.layers[-1].index)
        self._run(self.planner.backward(traced, wired.index))

    def _begin_forward(self, first: int, last: int) -> None:
        self.unsettle()
        if (first, last) != self._last_range:
            # The new pass replaces the inputs from which the old one could be replayed.
            replaced = {
                t.data_memory for s in self._layers[first : last + 1] for t in s.written_tops
            }
            outer = {blob.data_memory for s in self._layers[:first] for blob in s.tops}
            for replay in self._replays:
                replay.recover([c for c in replay.missing() if c not in replaced or c in outer])
            self._last_range = first, last
        self._replays = []
        self.forward_count += 1
        if self._draws_random:
            key = np.array([self.seed, self.forward_count], np.int64).astype(np.int32)
            self.planner.random_key.send(key)

    def _call_hosts(self, segment: Segment) -> None:
        for wired, layer in segment.hosts:
            if not wired.bottoms:
                self.planner.check_before_loading(segment)
            read = [wired.bottoms[index] for index in layer.host_bottoms]
            arrays = [blob.peek() for blob in read]
            started = time.perf_counter()
            with errors_at(wired.place):
                results = layer.call_host(arrays)
            self._note_host_time(wired.name, started)
            for feed, array in zip(wired.feeds, results, strict=True):
                feed.send(array)

    def _note_host_time(self, layer: str, started: float) -> None:
        if self.timings is not None:
            seconds = time.perf_counter() - started
            self.timings.append(Timing((Origin(layer, "forward"),), "host", seconds, 0))

    def _run_forward(self, segment: Segment, chosen: Pass) -> None:
        if self._weighed:
            self._weigh_resized_losses(chosen)
        inputs = self._run(chosen)
        for blob, shape in chosen.shapes:
            blob.shape = shape
        if self._has_saved:
            for wired in segment.layers:
                wired.saved.clear()
        for wired, place, memory in chosen.saved:
            wired.saved[place] = memory
        self._has_saved = (
            self.planner.settings.expects_backward or self.planner.settings.keeps_everything
        )
        replay = _Replay(self, chosen, inputs)
        self._replays.append(replay)
        for memory, shape in chosen.skipped:
            memory.defer(shape, replay)
        for memory, _ in chosen.skipped:
            if memory.is_lent and memory.is_deferred:
                replay(memory)

    def _weigh_resized_losses(self, chosen: Pass) -> None:
        """Refill a resized loss's diff with its weight, which Caffe lets fall to zero."""
        for blob, shape in chosen.shapes:
            if blob in self._weighed and self._weighed[blob][1] != math.prod(shape):
                weight = self._weighed[blob][0]
                self._weighed[blob] = weight, math.prod(shape)
                blob.diff_memory.assign(np.full(shape, weight, np.float32))

    def _run(self, chosen: Pass) -> list[View]:
        try:
            inputs = chosen.plan.run(self.timings)
        except OutOfMemory as error:
            batch = next((top.shape[0] for s in self._layers for top in s.tops if top.shape), 1)
            advice = what_fits(error.needed, error.available, batch)
            raise DeviceError(f"{error}; {advice}") from None
        for memory in chosen.zeroed:
            memory.clear()
        return inputs

    def _cut(self, first: int, last: int) -> list[Segment]:
        if (first, last) not in self._segments:
            self._segments[first, last] = cut(self._layers[first : last + 1])
        return self._segments[first, last]

    def _chain_start(self, segment: Segment) -> int:
        """Where to begin tracing, so as to reach values that in-place layers have replaced."""
        first = segment.layers[0].index
        whole = next(
            s for s in self._cut(0, len(self._layers) - 1) if segment.layers[0] in s.layers
        )
        written = {
            top.data_memory
            for wired in whole.layers
            if wired.index >= first
            for top in wired.written_tops
        }
        replaced = written & {blob.data_memory for blob in segment.inputs}
        for earlier in reversed(whole.layers):
            tops = (top.data_memory for top in earlier.written_tops)
            if earlier.index < first and not replaced.isdisjoint(tops):
                first = earlier.index
        return first
