"""pycaffe's solvers."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import ClassVar

from caffe._parallel import NCCL
from caffe._process import chosen_device
from caffe.pycaffe import Net
from recaffe.backends.base import Options
from recaffe.formats.caffe.schema import Message
from recaffe.formats.files import PathLike
from recaffe.solver import solver as engine


class Solver:
    """Trains the net that a solver definition names, by the rule that the definition names."""

    _type: ClassVar[str | None] = None

    def __init__(
        self, filename: PathLike, *, device: str | None = None, precision: str = "float32"
    ) -> None:
        self._solver = solver = engine.Solver(
            os.fsdecode(filename),
            device=device or chosen_device(),
            options=Options(precision),
            solver_type=self._type,
        )
        solver.net.is_tied = True
        self.net = Net._over(solver.net)
        self.test_nets = [Net._over(net) for net in solver.test_nets]

    def __repr__(self) -> str:
        return f"<{self.param.type}Solver at iteration {self.iter}: {self.net!r}>"

    @property
    def param(self) -> Message:
        """The settings. A change to `base_lr`, `max_iter` or `display` takes effect at once."""
        return self._solver.settings

    @property
    def iter(self) -> int:
        return self._solver.iteration

    @property
    def lr(self) -> float:
        """The learning rate of the coming update."""
        return self._solver.rate

    def step(self, iters: int) -> None:
        """Train for this many iterations, whatever `max_iter` is."""
        self._solver.step(iters)

    def solve(self, resume_file: PathLike | None = None) -> None:
        """Train up to `max_iter`, from a solverstate if one is given."""
        self._solver.solve(None if resume_file is None else os.fsdecode(resume_file))

    def apply_update(self) -> None:
        """Update the weights from their diffs as they stand, and count an iteration."""
        self._solver.apply_update()

    def restore(self, state_file: PathLike) -> None:
        self._solver.restore(os.fsdecode(state_file))

    def snapshot(self) -> None:
        self._solver.snapshot()

    def share_weights(self, net: Net) -> None:
        """Make `net` use the weights that this solver trains."""
        net.share_with(self.net)

    def add_callback(
        self,
        on_start: Callable[[], None] | NCCL,
        on_gradients_ready: Callable[[], None] | None = None,
    ) -> None:
        """Call these before each iteration's passes, and between them and the update."""
        if isinstance(on_start, NCCL):
            on_start._add_as_callback()
        elif on_gradients_ready is None:
            raise TypeError("add_callback takes two functions, or an NCCL")
        else:
            self._solver.add_callback(on_start, on_gradients_ready)


class SGDSolver(Solver):
    _type = "SGD"


class NesterovSolver(Solver):
    _type = "Nesterov"


class AdaGradSolver(Solver):
    _type = "AdaGrad"


class RMSPropSolver(Solver):
    _type = "RMSProp"


class AdaDeltaSolver(Solver):
    _type = "AdaDelta"


class AdamSolver(Solver):
    _type = "Adam"


def get_solver(
    filename: PathLike, *, device: str | None = None, precision: str = "float32"
) -> Solver:
    """A solver of the class that the file's `type` names."""
    solver = Solver(filename, device=device, precision=precision)
    classes = {cls._type: cls for cls in Solver.__subclasses__() if cls.__module__ == __name__}
    solver.__class__ = classes[solver.param.type]
    return solver
