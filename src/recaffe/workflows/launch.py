"""Running `caffe train`'s job: in this process, as one rank of MPI's, or on several GPUs."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from recaffe import backends, glog
from recaffe.backends.base import Options
from recaffe.cores import usable_processors
from recaffe.errors import RecaffeError, UsageError
from recaffe.formats.caffe.prototxt import read_solver
from recaffe.formats.caffe.schema import Message
from recaffe.solver import signals
from recaffe.solver.parallel import cores, mpi, nccl
from recaffe.solver.parallel.team import Team
from recaffe.solver.parallel.trainer import ParallelTrainer
from recaffe.solver.place import PLACE
from recaffe.solver.solver import Solver

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingJob:
    """What to train, and where. It is pickled for the process of each GPU."""

    solver: str
    # A solverstate to resume from, or else caffemodels to fine-tune from, joined by commas.
    snapshot: str | None = None
    weights: str | None = None
    # Empty leaves the choice to the solver's definition.
    devices: Sequence[str] = ()
    options: Options = Options()  # noqa: RUF009 (it is frozen)
    level: int | None = None
    stages: Sequence[str] = ()
    sigint_effect: str = "stop"
    sighup_effect: str = "snapshot"
    # Whether to join the other processes of a launcher such as mpiexec.
    distributed: bool = True
    gradient_precision: str = "float32"
    # Entered around the training, and around the life of a GPU's process, given if it is the first.
    watching: Callable[[Solver], AbstractContextManager[object]] = contextlib.nullcontext
    rank_logging: Callable[[bool], AbstractContextManager[object]] = contextlib.nullcontext

    @property
    def gpu_ids(self) -> str:
        known = backends.gpu_names()
        return ",".join(str(known.index(name)) for name in self.devices if name in known)


def launch(job: TrainingJob) -> int:
    """Train to the end, and return the exit status."""
    if job.snapshot and job.weights:
        raise UsageError("Give -snapshot to resume or -weights to fine-tune, but not both.")
    if job.distributed and mpi.launched_count() > 1:
        return _run_mpi_rank(job)
    if len(job.devices) > 1:
        return _run_on_gpus(job)
    _train(_new_solver(job), job)
    return 0


def _run_mpi_rank(job: TrainingJob) -> int:
    team = mpi.MpiTeam()
    _take_place(team.rank, team.size)
    with _ending_on_failure(team.rank, team.abort):
        failure = None
        try:
            solver = _new_solver(job, team.local_rank)
        except RecaffeError as error:
            failure = str(error)
        # A mistake in the files stops every rank, and should be told once.
        failures = team.gather(failure)
        if not any(failures):
            _train(solver, job, team)
            return 0
    if failure and failures.index(failure) == team.rank:
        print(failure if all(failures) else f"Rank {team.rank}: {failure}", file=sys.stderr)
    team.gather(None)  # A launcher ends the others as soon as one has failed.
    return 1


def _run_on_gpus(job: TrainingJob) -> int:
    from recaffe.solver.parallel.supervisor import supervise

    gpus = job.devices
    if len(set(gpus)) < len(gpus):
        raise UsageError(f"-gpu {job.gpu_ids} repeats a GPU. To share one, use mpiexec.")
    for name in gpus:
        nccl.check_device(name)
    log.info("Using GPUs %s", job.gpu_ids)
    return supervise(functools.partial(_run_gpu_rank, job, len(gpus), nccl.new_id()), len(gpus))


def _run_gpu_rank(job: TrainingJob, count: int, team_id: Any, rank: int) -> None:
    # An orderly exit would wait for exchanges that will never finish.
    leave = functools.partial(os._exit, 1)
    with job.rank_logging(not rank), _ending_on_failure(rank, leave):
        _take_place(rank, count)
        cores.claim(cores.share([usable_processors()] * count, rank), count)
        solver = _new_solver(job, rank)
        _train(solver, job, nccl.NcclTeam(solver.net.backend, team_id, rank, count))


def _take_place(rank: int, size: int) -> None:
    PLACE.rank, PLACE.size = rank, size
    if rank:
        glog.LOGGER.setLevel(logging.ERROR)


@contextlib.contextmanager
def _ending_on_failure(rank: int, end_job: Callable[[], object]) -> Iterator[None]:
    """End the whole job if the block fails, since the other ranks would wait for this one."""
    try:
        yield
    except BaseException as error:
        cause = error if isinstance(error, RecaffeError) else traceback.format_exc()
        cause = "interrupted." if isinstance(error, KeyboardInterrupt) else cause
        # In one write, so that the ranks' messages do not mingle.
        sys.stderr.write(f"Rank {rank}: {cause}\n")
        sys.stderr.flush()
        end_job()
        raise


def _new_solver(job: TrainingJob, local_rank: int = 0) -> Solver:
    settings = read_solver(job.solver)
    if job.snapshot or job.weights:
        settings.weights[:] = [job.weights] if job.weights else []
    names = job.devices or _solver_devices(settings, job.solver)
    device = names[local_rank % len(names)]
    backends.announce(device)
    solver = Solver(
        settings,
        origin=job.solver,
        device=device,
        options=job.options,
        exposes_blobs=False,
        level=job.level,
        stages=job.stages,
    )
    if job.snapshot and not solver.rank:
        log.info("Resuming from %s", job.snapshot)
        solver.restore(job.snapshot)
    return solver


def _solver_devices(settings: Message, origin: str) -> list[str]:
    # The schema's default is GPU, but Caffe takes a solver that says nothing to mean the CPU.
    if not settings.HasField("solver_mode") or settings.solver_mode != settings.GPU:
        return ["cpu"]
    if not backends.gpu_names():
        log.warning("%s says solver_mode: GPU, but no GPU was found; using the CPU.", origin)
        return ["cpu"]
    if listed := settings.device_ids[: PLACE.size]:
        return backends.gpus_numbered(",".join(map(str, listed)))
    spread = PLACE.size > 1 and not settings.HasField("device_id")
    return backends.gpus_numbered("all" if spread else str(settings.device_id))


def _mention_precisions(solver: Solver) -> None:
    backend = solver.net.backend
    if solver.net.options.precision == "float32" and backend.faster_precisions:
        log.info(
            "Training in float32. %s is faster with --precision %s, at some cost in accuracy.",
            *(backend.name, " or ".join(backend.faster_precisions)),
        )


def _train(solver: Solver, job: TrainingJob, team: Team | None = None) -> None:
    effects = {
        "SIGINT": signals.EFFECTS[job.sigint_effect],
        "SIGHUP": signals.EFFECTS[job.sighup_effect],
        "SIGTERM": signals.SNAPSHOT | signals.STOP,
        "SIGBREAK": signals.SNAPSHOT | signals.STOP,  # Windows, where SIGTERM cannot be caught.
    }
    with signals.handling(effects, solver.request):
        if team:
            ParallelTrainer(solver, team, bf16=job.gradient_precision == "bf16")
            solver.synchronize()
        _mention_precisions(solver)
        log.info("Starting Optimization")
        with job.watching(solver):
            solver.solve()
        log.info("Optimization Done.")
