"""Train a net, resume from a snapshot, or fine-tune from trained weights.

Under mpiexec or srun, or with several GPUs in -gpu, the processes train one net together.
"""

import argparse
import contextlib
import functools
import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from recaffe import backends, glog
from recaffe.cli import devices, models
from recaffe.cli.flags import Parser
from recaffe.cli.log import logging_to
from recaffe.cli.training_bar import training_bar
from recaffe.errors import RecaffeError, UsageError
from recaffe.formats.prototxt import read_solver
from recaffe.formats.schema import Message
from recaffe.solver import signals
from recaffe.solver.parallel import cores, mpi, nccl
from recaffe.solver.parallel.team import PLACE, Team
from recaffe.solver.parallel.trainer import ParallelTrainer
from recaffe.solver.solver import Solver

log = logging.getLogger(__name__)


def add_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("--solver", required=True, metavar="FILE", help="the solver's definition")
    add("--snapshot", metavar="FILE", help="a solverstate to resume from")
    add("--weights", metavar="A,B", help="caffemodels to fine-tune from")
    models.add_state_flags(parser)
    add("--sigint_effect", choices=signals.EFFECTS, default="stop", help="what Ctrl-C does")
    add("--sighup_effect", choices=signals.EFFECTS, default="snapshot", help="what a hang-up does")
    parser.add_switch("distributed", "join the other processes of a launcher", default=True)
    add(
        "--gradient_precision",
        choices=("float32", "bf16"),
        default="float32",
        help="in which processes exchange gradients",
    )
    devices.add_flags(parser)


def run(flags: argparse.Namespace) -> int:
    if flags.snapshot and flags.weights:
        raise UsageError("Give -snapshot to resume or -weights to fine-tune, but not both.")
    if flags.distributed and mpi.launched_count() > 1:
        return _run_mpi_rank(flags)
    if len(gpus := devices.chosen(flags)) > 1:
        return _run_on_gpus(flags, gpus)
    _train(_new_solver(flags), flags)
    return 0


def _run_mpi_rank(flags: argparse.Namespace) -> int:
    team = mpi.MpiTeam()
    _take_place(team.rank, team.size)
    with _ending_on_failure(team.rank, team.abort):
        failure = None
        try:
            solver = _new_solver(flags, team.local_rank)
        except RecaffeError as error:
            failure = str(error)
        # A mistake in the files stops every rank, and should be told once.
        failures = team.gather(failure)
        if not any(failures):
            _train(solver, flags, team)
            return 0
    if failure and failures.index(failure) == team.rank:
        print(failure if all(failures) else f"Rank {team.rank}: {failure}", file=sys.stderr)
    team.gather(None)  # A launcher ends the others as soon as one has failed.
    return 1


def _run_on_gpus(flags: argparse.Namespace, gpus: list[str]) -> int:
    from recaffe.solver.parallel.supervisor import supervise

    if len(set(gpus)) < len(gpus):
        raise UsageError(f"-gpu {flags.gpu} repeats a GPU. To share one, use mpiexec.")
    for name in gpus:
        nccl.check_device(name)
    log.info("Using GPUs %s", flags.gpu)
    return supervise(functools.partial(_run_gpu_rank, flags, len(gpus), nccl.new_id()), len(gpus))


def _run_gpu_rank(flags: argparse.Namespace, count: int, team_id: Any, rank: int) -> None:
    # An orderly exit would wait for exchanges that will never finish.
    leave = functools.partial(os._exit, 1)
    with logging_to("caffe", flags, keep_file=not rank), _ending_on_failure(rank, leave):
        _take_place(rank, count)
        cores.claim(cores.share([cores.allowed()] * count, rank))
        solver = _new_solver(flags, rank)
        _train(solver, flags, nccl.NcclTeam(solver.net.backend, team_id, rank, count))


def _take_place(rank: int, size: int) -> None:
    PLACE.rank, PLACE.size = rank, size
    if rank:
        glog.LOGGER.setLevel(logging.ERROR)


@contextlib.contextmanager
def _ending_on_failure(rank: int, end_job: Callable[[], object]) -> Iterator[None]:
    """The other ranks are waiting for this one, and would go on waiting."""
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


def _new_solver(flags: argparse.Namespace, local_rank: int = 0) -> Solver:
    settings = read_solver(flags.solver)
    if flags.snapshot or flags.weights:
        settings.weights[:] = [flags.weights] if flags.weights else []
    names = devices.chosen(flags) or _solver_devices(settings, flags.solver)
    device = names[local_rank % len(names)]
    devices.announce(device)
    solver = Solver(
        settings,
        origin=flags.solver,
        device=device,
        options=devices.options(flags),
        onlookers=False,
        level=flags.level,
        stages=flags.stage,
    )
    if flags.snapshot and not solver.rank:
        log.info("Resuming from %s", flags.snapshot)
        solver.restore(flags.snapshot)
    return solver


def _solver_devices(settings: Message, origin: str) -> list[str]:
    # The schema's default is GPU, but Caffe takes a solver that says nothing to mean the CPU.
    if not settings.HasField("solver_mode") or settings.solver_mode != settings.GPU:
        return ["cpu"]
    if not backends.gpu_names():
        log.warning("%s says solver_mode: GPU, but no GPU was found; using the CPU.", origin)
        return ["cpu"]
    spread = PLACE.size > 1 and not settings.HasField("device_id")
    return devices.gpus("all" if spread else str(settings.device_id))


def _train(solver: Solver, flags: argparse.Namespace, team: Team | None = None) -> None:
    effects = {
        "SIGINT": signals.EFFECTS[flags.sigint_effect],
        "SIGHUP": signals.EFFECTS[flags.sighup_effect],
        "SIGTERM": signals.SNAPSHOT | signals.STOP,
    }
    with signals.handling(effects, solver.request):
        if team:
            ParallelTrainer(solver, team, bf16=flags.gradient_precision == "bf16")
            solver.synchronize()
        log.info("Starting Optimization")
        with training_bar(solver):
            solver.solve()
        log.info("Optimization Done.")
