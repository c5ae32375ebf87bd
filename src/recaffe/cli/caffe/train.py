"""Train a net, resume from a snapshot, or fine-tune from trained weights.

Under mpiexec or srun, or with several GPUs in -gpu, the processes train one net together.
"""

import argparse
import functools

from recaffe.cli.flags import Parser
from recaffe.cli.log import logging_to
from recaffe.cli.shared import devices, models
from recaffe.solver import signals
from recaffe.workflows.launch import TrainingJob, launch
from recaffe.workflows.training_bar import training_bar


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
    return launch(job_of(flags))


def job_of(flags: argparse.Namespace) -> TrainingJob:
    same = (
        "solver snapshot weights level sigint_effect sighup_effect distributed gradient_precision"
    )
    return TrainingJob(
        devices=devices.chosen(flags),
        options=devices.options(flags),
        stages=flags.stage,
        watching=training_bar,
        rank_logging=functools.partial(logging_to, "caffe", flags),
        **{name: getattr(flags, name) for name in same.split()},
    )
