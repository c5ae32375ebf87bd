"""The passes of one iteration, for a process that trains alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from recaffe.formats.caffe.schema import Message
from recaffe.formats.caffe.solver_state import SolverState
from recaffe.net.net import Net
from recaffe.solver.optimizer import Optimizer
from recaffe.solver.scores import Score


class Trainer:
    """Runs a solver's passes in one process.

    Data-parallel training overrides each point at which processes must meet.
    """

    def __init__(self, net: Net, optimizer: Optimizer, settings: Message) -> None:
        self.net, self.optimizer, self.settings = net, optimizer, settings

    def train(self, callbacks: Sequence[Callable[[], None]], measured: bool) -> float:
        """Passes, callbacks and the update. If `measured`, waits, and returns the mean loss."""
        net, count = self.net, int(self.settings.iter_size)
        if count == 1 and self.optimizer.fusable and not callbacks:
            net.runner.forward_backward(self.optimizer)
            return self.read_loss() if measured else 0.0
        loss = self.accumulate(count, measured)
        for callback in callbacks:
            callback()
        net.runner.apply(self.optimizer)
        return loss / count

    def forward(self) -> None:
        """A training forward alone, whose loss is checked."""
        self.net.forward()
        self.net.runner.check_loss()

    def accumulate(self, count: int, measured: bool) -> float:
        """Add the gradients of `count` batches to the weights' diffs, and sum their losses."""
        total = 0.0
        for _ in range(count):
            self.net.runner.forward_backward()
            total += self.read_loss() if measured else 0.0
        return total

    def score(self, net: Net, batches: int, interrupted: Callable[[], bool]) -> Score | None:
        total = Score()
        for _ in range(batches):
            if interrupted():
                return None
            total.add(Score.of_next_batch(net))
        return total

    def agree(self, requests: int) -> int:
        """Which requests to act on, now that an iteration is over."""
        return requests

    def shared_loss(self, loss: float) -> float:
        """The mean over all processes, for a decision that each must take alike."""
        return loss

    def settle(self) -> None:
        """Make the weights fit to be tested or saved."""

    def meet(self) -> None:
        """Wait until the other processes have come this far."""

    def share(self, state: Callable[[], SolverState]) -> SolverState | None:
        """Start from the leader's weights. Returns its state, unless that is our own."""
        return None

    def read_loss(self) -> float:
        self.net.raise_faults()
        return self.net.loss()
