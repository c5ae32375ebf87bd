"""An iteration shared among processes: each has its own batch, and all take the same step."""

from __future__ import annotations

import dataclasses
import functools
import logging
import operator
from collections.abc import Callable, Sequence

import numpy as np

from recaffe.errors import UsageError
from recaffe.formats.caffe.solver_state import SolverState
from recaffe.layers.base import BlobLayer, HostLayer
from recaffe.net.net import Net
from recaffe.solver.nets import sources
from recaffe.solver.parallel.buckets import Bucket, make_buckets
from recaffe.solver.parallel.team import Team
from recaffe.solver.scores import Score
from recaffe.solver.solver import Solver
from recaffe.solver.trainer import Trainer

logger = logging.getLogger(__name__)

# Pooling requests would make an asynchronous device wait, so there it is done less often.
_ITERATIONS_BETWEEN_POLLS = 10
# The settings that decide when the ranks meet.
_TIMETABLE = ("max_iter", "iter_size", "snapshot", "test_interval", "test_initialization")


class ParallelTrainer(Trainer):
    """Takes over `solver`'s passes. `solver.synchronize()` then gives it rank 0's weights."""

    def __init__(self, solver: Solver, team: Team, bf16: bool = False) -> None:
        super().__init__(solver.net, solver.optimizer, solver.settings)
        if (solver.rank, solver.world) != (team.rank, team.size):
            raise UsageError(
                f"the solver reads the data of rank {solver.rank} of {solver.world}, but this is "
                f"rank {team.rank} of {team.size}; set the rank and the count before making it"
            )
        self._team, self._bf16, self._polls = team, bf16, 0
        self._check_alike()
        self.buckets = make_buckets(
            self.net, self.optimizer.weights, self.settings.layer_wise_reduce
        )
        self._statistics = [
            weight
            for wired in self.net.layers
            for weight, is_learned in zip(wired.weights, wired.learned, strict=True)
            if not is_learned
        ]
        self._is_settled = True
        solver.trainer = self
        sent = sum(bucket.view.size for bucket in self.buckets) * (2 if bf16 else 4)
        logger.info(
            "Training on %d rank(s), which average %d bytes of gradients in %d bucket(s).",
            *(team.size, sent, len(self.buckets)),
        )

    def exchange(self) -> None:
        """Average the gradients. As a callback, it marks which others see them unaveraged."""
        for bucket in self.buckets:
            self._send(bucket)

    def train(self, callbacks: Sequence[Callable[[], None]], measured: bool) -> float:
        net, count = self.net, int(self.settings.iter_size)
        self._is_settled = False
        if self.exchange not in callbacks:
            callbacks = [self.exchange, *callbacks]
        if len(self.buckets) == 1 or callbacks[0] != self.exchange:
            return super().train(callbacks, measured)
        loss = self.accumulate(count - 1, measured)
        self.forward()
        loss += self.read_loss() if measured else 0.0
        for bucket in self.buckets:
            net.backward(bucket.last, bucket.first)
            self._send(bucket)
        for callback in callbacks[1:]:
            callback()
        net.runner.apply(self.optimizer)
        return loss / count

    def forward(self) -> None:
        self._is_settled = False
        super().forward()

    def score(self, net: Net, batches: int, interrupted: Callable[[], bool]) -> Score | None:
        """Test on all ranks: each takes a run of the batches that one process would have read."""
        rank, size = self._team.rank, self._team.size
        if _can_skip(net):
            start, end = batches * rank // size, batches * (rank + 1) // size
            _skip(net, start)
            own = super().score(net, end - start, lambda: False)
            _skip(net, batches - end)
        else:
            own = super().score(net, 0 if rank else batches, lambda: False)
        total = Score()
        for part in self._team.gather(own):
            assert part is not None
            total.add(part)
        return total

    def agree(self, requests: int) -> int:
        self._polls += 1
        if self.net.backend.asynchronous and self._polls % _ITERATIONS_BETWEEN_POLLS:
            return 0
        return functools.reduce(operator.or_, self._team.gather(requests))

    def shared_loss(self, loss: float) -> float:
        return float(np.mean(self._team.gather(loss)))

    def settle(self) -> None:
        """Average BatchNorm's statistics. Meeting also shows that no rank has just failed."""
        if self._is_settled:
            return
        self._is_settled = True
        own = [blob.read() for blob in self._statistics]
        for blob, *arrays in zip(self._statistics, *self._team.gather(own), strict=True):
            blob.assign(np.mean(arrays, 0, np.float64).astype(np.float32))

    def meet(self) -> None:
        self._team.gather(None)

    def share(self, state: Callable[[], SolverState]) -> SolverState | None:
        team = self._team
        is_leader = team.rank == 0
        for blob, _, _ in self.net.learnables:
            array = team.broadcast(blob.read() if is_leader else None)
            if array is not None and not is_leader:
                blob.assign(array)
        # An array at a time, since one message holds at most 2 GiB.
        own = state()
        shared = team.broadcast(dataclasses.replace(own, history=[]))
        history = [team.broadcast(array) for array in own.history]
        return None if is_leader else dataclasses.replace(shared, history=history)

    def _send(self, bucket: Bucket) -> None:
        for weight, window in bucket.windows.items():
            # A Python layer leaves its diffs on the host, and a layer that feeds no loss has none.
            if weight.diff_memory.in_own_storage(weight.shape) is not window:
                raise UsageError(f"{weight.name} changed size during data-parallel training")
        is_last = bucket is self.buckets[-1]
        self._team.average(self.net.backend, bucket.view, self._bf16, is_last)
        if is_last:
            for weight in self.optimizer.weights:
                weight.diff_memory.written()

    def _check_alike(self) -> None:
        """Refuse ranks whose nets or settings differ, which would wait for each other for ever."""
        settings = self.settings
        own = {name: getattr(settings, name) for name in (*_TIMETABLE, "layer_wise_reduce", "type")}
        own["test_iter"], own["gradient precision"] = list(settings.test_iter), self._bf16
        own["net"] = [(blob.shape, lr_mult) for blob, lr_mult, _ in self.net.learnables]
        first, *others = self._team.gather(own)
        for rank, other in enumerate(others, 1):
            if names := [name for name in first if first[name] != other[name]]:
                raise UsageError(
                    f"Ranks 0 and {rank} differ in their {' and '.join(names)}. Give every rank "
                    "the same files and flags."
                )


def _can_skip(net: Net) -> bool:
    """Whether a batch's result depends on nothing but its place in the data."""
    hosts = [wired for wired in net.layers if isinstance(wired.layer, HostLayer | BlobLayer)]
    return len(hosts) == len(sources(net)) and not any(wired.states for wired in net.layers)


def _skip(net: Net, batches: int) -> None:
    if batches:
        net.runner.forward_count += batches
        for layer in sources(net):
            position = layer.position()
            layer.seek(position | {"consumed": position["consumed"] + batches * layer.batch_size})
