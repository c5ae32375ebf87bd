"""pycaffe's data-parallel training: a process for each GPU, joined by NCCL."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

from recaffe.errors import UsageError
from recaffe.solver.parallel import nccl
from recaffe.solver.place import PLACE

if TYPE_CHECKING:
    from recaffe.solver import solver as engine


class _Solver(Protocol):
    """One of pycaffe's solvers."""

    _solver: engine.Solver


def solver_count() -> int:
    return PLACE.size


def set_solver_count(count: int) -> None:
    """Say how many processes train together, before making the solver."""
    if count < 1:
        raise UsageError(f"the solver count must be 1 or more, not {count}")
    PLACE.size = count


def solver_rank() -> int:
    return PLACE.rank


def set_solver_rank(rank: int) -> None:
    """Say which of them this is, from 0, before making the solver."""
    if rank < 0:
        raise UsageError(f"the solver rank must be 0 or more, not {rank}")
    PLACE.rank = rank


def set_multiprocess(multiprocess: bool) -> None:
    """Accept pycaffe's switch, which changes nothing: ranks are always processes."""


def has_nccl() -> bool:
    return nccl.is_available()


class NCCL:
    """Joins `solver` to those of the other processes that were given the same `uid`."""

    def __init__(self, solver: _Solver, uid: Any, *, bf16: bool = False) -> None:
        from recaffe.solver.parallel.trainer import ParallelTrainer

        self._solver = solver._solver
        team = nccl.NcclTeam(self._solver.net.backend, uid, PLACE.rank, PLACE.size)
        self._trainer = ParallelTrainer(self._solver, team, bf16)

    @staticmethod
    def new_uid() -> Any:
        return nccl.new_id()

    def bcast(self) -> None:
        """Give every solver the weights and the state of rank 0's."""
        self._solver.synchronize()

    def _add_as_callback(self) -> None:
        self._solver.on_gradients_ready.append(self._trainer.exchange)
