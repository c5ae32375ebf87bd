"""Train a net, resume from a snapshot, or fine-tune from trained weights."""

import argparse
import logging

from recaffe import backends
from recaffe.cli import devices, models
from recaffe.cli.flags import Parser
from recaffe.cli.training_bar import training_bar
from recaffe.errors import UsageError
from recaffe.formats.prototxt import read_solver
from recaffe.formats.schema import Message
from recaffe.solver import signals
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
    devices.add_flags(parser)


def run(flags: argparse.Namespace) -> None:
    if flags.snapshot and flags.weights:
        raise UsageError("Give -snapshot to resume or -weights to fine-tune, but not both.")
    settings = read_solver(flags.solver)
    if flags.snapshot or flags.weights:
        settings.weights[:] = [flags.weights] if flags.weights else []
    device = (devices.chosen(flags) or _solver_devices(settings, flags.solver))[0]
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
    effects = {
        "SIGINT": signals.EFFECTS[flags.sigint_effect],
        "SIGHUP": signals.EFFECTS[flags.sighup_effect],
        "SIGTERM": signals.SNAPSHOT | signals.STOP,
    }
    with signals.handling(effects, solver.request):
        if flags.snapshot:
            log.info("Resuming from %s", flags.snapshot)
            solver.restore(flags.snapshot)
        log.info("Starting Optimization")
        with training_bar(solver):
            solver.solve()
    log.info("Optimization Done.")


def _solver_devices(settings: Message, origin: str) -> list[str]:
    # The schema's default is GPU, but Caffe takes a solver that says nothing to mean the CPU.
    if not settings.HasField("solver_mode") or settings.solver_mode != settings.GPU:
        return ["cpu"]
    if not backends.gpu_names():
        log.warning("%s says solver_mode: GPU, but no GPU was found; using the CPU.", origin)
        return ["cpu"]
    return devices.gpus(str(settings.device_id))
