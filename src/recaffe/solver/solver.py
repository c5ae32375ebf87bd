"""Caffe's training loop."""

from __future__ import annotations

import functools
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from recaffe.backends.base import Options
from recaffe.errors import DivergenceError, FileError, UsageError
from recaffe.formats.caffe.schema import Message
from recaffe.formats.caffe.solver_state import SolverState
from recaffe.formats.files import PathLike
from recaffe.net.net import Net
from recaffe.solver import positions, snapshots
from recaffe.solver.display import Display
from recaffe.solver.nets import build_nets, warn_of_zero_weights
from recaffe.solver.optimizer import Optimizer
from recaffe.solver.place import PLACE, Place
from recaffe.solver.rates import Schedule
from recaffe.solver.scores import Outputs, log_outputs
from recaffe.solver.settings import load_settings
from recaffe.solver.signals import SNAPSHOT, STOP, Hold
from recaffe.solver.symptoms import Symptoms
from recaffe.solver.trainer import Trainer

logger = logging.getLogger(__name__)

# How often an asynchronous device is waited for, to give observers a fresh loss.
_SECONDS_BETWEEN_LOOKS = 0.25


class Progress(NamedTuple):
    # How many iterations are done.
    iteration: int
    # The smoothed training loss as last read, or NaN if none has been.
    loss: float
    # The latest outputs of each test net; empty until it has been tested.
    tests: Sequence[Outputs]


class Solver:
    """Trains the net that `definition`, a file or a SolverParameter called `origin`, names.

    `solver_type` overrides the definition's `type`; `level` and `stages` add to its
    `train_state`. `place` is its rank among data-parallel solvers, by default the process's.
    """

    def __init__(
        self,
        definition: PathLike | Message,
        *,
        device: str | None = None,
        options: Options | None = None,
        exposes_blobs: bool = True,
        solver_type: str | None = None,
        level: int | None = None,
        stages: Sequence[str] = (),
        origin: PathLike = "solver",
        place: Place = PLACE,
    ) -> None:
        self.origin = os.fspath(definition if isinstance(definition, str | os.PathLike) else origin)
        self.settings = settings = load_settings(definition, self.origin, solver_type)
        self.rank, self.world = rank, world = place.rank, place.size
        if rank >= world:
            raise UsageError(f"there is no rank {rank} among {world} solver(s); set their count")
        if level is not None:
            settings.train_state.level = level
        settings.train_state.stage.extend(stages)
        new_net = functools.partial(
            Net, device=device, options=options, exposes_blobs=exposes_blobs, rank=rank, world=world
        )
        self.net, *self.test_nets = build_nets(settings, self.origin, new_net)
        self.optimizer = Optimizer(self.net, settings)
        if settings.snapshot and not rank:
            snapshots.rehearse(settings, self.origin, self.net, self.optimizer)
        self.trainer = Trainer(self.net, self.optimizer, settings)
        self.iteration = 0
        # Called before each iteration's passes, and between them and its update.
        self.on_start: list[Callable[[], None]] = []
        self.on_gradients_ready: list[Callable[[], None]] = []
        # Called after each iteration and each test.
        self.observers: list[Callable[[Progress], None]] = []
        # Whether a request ended the last run before its time.
        self.stopped = False
        self._schedule, self._display = Schedule(settings), Display(settings)
        self._tests: list[Outputs] = [{} for _ in self.test_nets]
        self._requests, self._signals = 0, Hold()
        self._has_trained, self._symptoms = False, Symptoms(self.net)
        self._next_look = 0.0
        # The iteration and the file of the last snapshot written or read.
        self._saved: tuple[int, str] | None = None
        logger.info("Solver scaffolding done.")

    @property
    def rate(self) -> float:
        """The learning rate of the coming update."""
        return self._schedule.rate(self.iteration)

    @property
    def progress(self) -> Progress:
        return Progress(self.iteration, self._display.loss, tuple(self._tests))

    def add_callback(
        self, on_start: Callable[[], None], on_gradients_ready: Callable[[], None]
    ) -> None:
        self.on_start.append(on_start)
        self.on_gradients_ready.append(on_gradients_ready)

    def request(self, effect: int) -> None:
        """Ask for `signals.SNAPSHOT` or `signals.STOP` after the iteration that is under way."""
        self._requests |= effect

    def step(self, count: int) -> None:
        """Train for `count` iterations, whatever `max_iter` is, testing and saving when due."""
        with self._signals.holding():
            for _ in self._run(count, bool(self.observers)):
                pass

    def iterate(self, count: int) -> Iterator[Progress]:
        """As `step`, pausing after each iteration."""
        return (self.progress for _ in self._run(count, watched=True))

    def solve(self, resume: PathLike | None = None) -> None:
        """Train up to `max_iter`, then take the last snapshot and run the last test."""
        with self._signals.holding():
            for _ in self.solving(resume):
                pass

    def solving(self, resume: PathLike | None = None) -> Iterator[None]:
        """As `solve`, pausing after each iteration."""
        settings = self.settings
        if settings.snapshot_after_train and not (settings.snapshot or self.rank):
            snapshots.rehearse(settings, self.origin, self.net, self.optimizer)
        logger.info("Solving %s", self.net.name)
        logger.info("Learning Rate Policy: %s", settings.lr_policy)
        if resume is not None:
            logger.info("Restoring previous solver status from %s", resume)
            self.restore(resume)
        if self.iteration >= settings.max_iter:
            logger.warning(
                "There is nothing to train: %d iterations are done and max_iter is %d. "
                "Raise max_iter in %s to go on.",
                *(self.iteration, settings.max_iter, self.origin),
            )
        yield from self._run(settings.max_iter - self.iteration, bool(self.observers))
        if settings.snapshot_after_train:
            self._snapshot_together()
        if self.stopped:
            logger.info("Optimization stopped early.")
            return
        if self._display.is_due(self.iteration):
            self.trainer.forward()
            self._wait()
            self._display.record(self.iteration, self.net.loss())
            logger.info("Iteration %d, loss = %g", self.iteration, self._display.loss)
        if self._is_multiple(settings.test_interval):
            self._test_all()
        logger.info("Optimization Done.")

    def apply_update(self) -> None:
        """Update the weights from their diffs as they stand, and count an iteration."""
        rate = self.rate
        with self._signals.holding():
            self.optimizer.set_rate(rate, self.iteration)
            self.net.runner.apply(self.optimizer)
            self._count_iteration(rate)

    def test(self, index: int = 0) -> Outputs:
        """Log and return a test net's mean outputs; none, if a request to stop cut it short."""
        if not 0 <= index < len(self.test_nets):
            raise UsageError(f"{self.origin} has {len(self.test_nets)} test net(s): no #{index}")
        net = self.test_nets[index]
        self._settle()
        logger.info("Iteration %d, Testing net (#%d)", self.iteration, index)
        batches = self.settings.test_iter[index]
        score = self.trainer.score(net, batches, self._is_told_to_stop)
        if score is None:
            logger.info("Test interrupted.")
            self.stopped = True
            return {}
        if self.settings.test_compute_loss:
            logger.info("Test loss: %g", score.loss)
        score.ap_version = self.settings.ap_version
        if self.settings.show_per_class_result:
            for by_class in score.precisions.values():
                for label, precision in by_class.items():
                    logger.info("class%d: %g", label, precision)
        self._tests[index] = outputs = score.outputs
        log_outputs("Test", net, outputs)
        self._notify()
        return outputs

    def snapshot(self) -> None:
        """Save the weights and the state. Of data-parallel solvers, only rank 0 does."""
        self._wait()
        if not self.rank:
            snapshots.check_finite(self.net, self.iteration)
            self._saved = self.iteration, snapshots.write(self.settings, self.net, self._state())

    def restore(self, path: PathLike) -> None:
        """Continue from a solverstate. Settings still come from this solver's definition."""
        state = snapshots.read(path, self.settings, self.net, self.optimizer)
        try:
            self._adopt(state)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise FileError(f"{path}: its data positions and random state are damaged.") from None
        if "nets" not in state.extra:
            logger.warning("%s holds no place in the data, so reading starts afresh.", path)
        self._saved = self.iteration, os.fspath(path)

    def synchronize(self) -> None:
        """Take the weights and state of rank 0, if `trainer` joins this process to others."""
        if state := self.trainer.share(self._state):
            self._adopt(state)

    def _run(self, count: int, watched: bool) -> Iterator[None]:
        settings, end = self.settings, self.iteration + count
        self.stopped = False
        if count > 0 and not self._has_trained:
            self._has_trained = True
            warn_of_zero_weights(self.net)
        self._display.start_clock(self.iteration)
        while self.iteration < end and not self.stopped:
            is_test_due = self._is_multiple(settings.test_interval)
            if is_test_due and (self.iteration or settings.test_initialization):
                self._test_all()
            if self.stopped:
                requests = self._requests
            else:
                self._train(self.iteration + 1 == end, watched)
                if self._is_multiple(settings.snapshot):
                    self._snapshot_together(even_if_saved=True)
                self._signals.deliver()
                requests = self.trainer.agree(self._requests)
            if requests:
                self.stopped = bool(requests & STOP)
                if requests & SNAPSHOT:
                    self._snapshot_together()
                self._requests &= ~requests
            self._notify()
            yield
        if self.stopped:
            self._wait()
        self.trainer.settle()

    def _train(self, is_last: bool, watched: bool) -> None:
        net, display, iteration = self.net, self._display, self.iteration
        net.clear_weight_diffs()
        for callback in self.on_start:
            callback()
        measured = is_last or not net.backend.asynchronous or display.needs_loss(iteration)
        measured = measured or self._schedule.needs_loss
        if watched and not measured and time.perf_counter() > self._next_look:
            measured, self._next_look = True, time.perf_counter() + _SECONDS_BETWEEN_LOOKS
        rate = self.rate
        self.optimizer.set_rate(rate, iteration)
        net.runner.debug_info = self.settings.debug_info and display.is_due(iteration)
        try:
            loss = self.trainer.train(self.on_gradients_ready, measured)
            if measured and self.optimizer.loss_scale:
                self.optimizer.loss_scale.report()
        except DivergenceError as error:
            raise self._explained(error) from None
        if measured:
            display.record(iteration, loss)
        self._symptoms.look(iteration, measured)
        if self._schedule.needs_loss:
            self._schedule.observe(iteration, self.trainer.shared_loss(loss))
        if display.is_due(iteration):
            display.show(iteration, net)
        self._count_iteration(rate)
        if measured:
            self.optimizer.log_clipping()

    def _count_iteration(self, rate: float) -> None:
        self._schedule.advance(self.iteration)
        if self._display.is_due(self.iteration):
            logger.info("Iteration %d, lr = %g", self.iteration, rate)
        self.iteration += 1

    def _test_all(self) -> None:
        before = [positions.position(net) for net in self.test_nets]
        is_done = False
        try:
            for index in range(len(self.test_nets)):
                self.test(index)
                if self.stopped:
                    return
            is_done = True
        finally:
            if not is_done:
                # A run that goes on does these tests again, and must see the same records.
                for net, position in zip(self.test_nets, before, strict=True):
                    positions.seek(net, position)

    def _is_told_to_stop(self) -> bool:
        self._signals.deliver()
        return bool(self._requests & STOP)

    def _snapshot_together(self, even_if_saved: bool = False) -> None:
        self._settle()
        if even_if_saved or self._saved is None or self._saved[0] != self.iteration:
            self.snapshot()
        # A rank that went ahead could fail, and end the job while rank 0 is still writing.
        self.trainer.meet()

    def _state(self) -> SolverState:
        history = [memory.copy(blob.shape) for blob, memory in self.optimizer.history]
        extra = {
            "type": self.settings.type,
            "nets": [positions.position(net) for net in (self.net, *self.test_nets)],
            "losses": self._display.window(self.iteration),
        }
        if self._schedule.needs_loss:
            extra["plateau"] = self._schedule.plateau()
        if self.optimizer.loss_scale:
            extra["loss_scale"] = self.optimizer.loss_scale.state()
        return SolverState(self.iteration, "", self._schedule.drops, history, extra)

    def _adopt(self, state: SolverState) -> None:
        # The definition may have gained or lost test nets since.
        nets = zip((self.net, *self.test_nets), state.extra.get("nets", ()), strict=False)
        for net, position in nets:
            positions.seek(net, position, self.rank)
        if self.optimizer.loss_scale and "loss_scale" in state.extra:
            self.optimizer.loss_scale.restore(state.extra["loss_scale"])
        self._schedule.resume(
            *state.extra.get("plateau", (sys.float_info.max, state.iteration, ()))
        )
        self._display.resume(state.extra.get("losses", ()))
        for array, (blob, memory) in zip(state.history, self.optimizer.history, strict=True):
            memory.assign(array.reshape(blob.shape))
        self.iteration, self._schedule.drops = state.iteration, state.current_step

    def _is_multiple(self, interval: int) -> bool:
        return bool(interval) and self.iteration % interval == 0

    def _notify(self) -> None:
        for observer in self.observers:
            observer(self.progress)

    def _settle(self) -> None:
        self._wait()
        self.trainer.settle()

    def _wait(self) -> None:
        try:
            self.net.raise_faults()
        except DivergenceError as error:
            raise self._explained(error) from None

    def _explained(self, error: DivergenceError) -> DivergenceError:
        kept = f" The last snapshot is {self._saved[1]}." if self._saved else ""
        return DivergenceError(
            f"{error}. Training stopped at iteration {self.iteration}. Lower base_lr, set "
            f"clip_gradients, or scale the input.{kept}"
        )
