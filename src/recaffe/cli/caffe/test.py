"""Score trained weights: the mean of each of the net's outputs over some batches."""

import argparse
import logging
import os

from recaffe.cli.flags import Parser, at_least
from recaffe.cli.shared import models
from recaffe.errors import UsageError
from recaffe.formats.caffe.schema import pb
from recaffe.solver.nets import warn_of_coverage
from recaffe.solver.scores import Score, describe

log = logging.getLogger(__name__)


def add_flags(parser: Parser) -> None:
    models.add_flags(parser)
    parser.add_argument("--weights", required=True, metavar="FILE", help="the caffemodel")
    parser.add_argument("--iterations", type=at_least(1), default=50, help="batches to score")


def run(flags: argparse.Namespace) -> None:
    if "," in flags.weights and not os.path.exists(flags.weights):
        raise UsageError(f"{flags.weights}: weights file not found. `caffe test` takes only one.")
    net = models.build(flags, pb.TEST, flags.weights)
    warn_of_coverage(net, flags.iterations, "-iterations")
    log.info("Running for %d iterations.", flags.iterations)
    total = Score()
    for batch in range(flags.iterations):
        score = Score.of_next_batch(net)
        total.add(score)
        for name, values in score.sums.items():
            for value in values.tolist():
                log.info("Batch %d, %s = %g", batch, name, value)
    log.info("Loss: %g", total.loss)
    for line in describe(net, total.outputs):
        log.info("%s", line)
