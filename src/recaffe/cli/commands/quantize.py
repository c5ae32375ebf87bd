"""Measure the range of each layer's input on some examples, so that the net can run in int8.

A training definition reads its own test data, or prepares --data as it prepares that. A deploy
definition needs --data, whose images are resized to the input and transformed as the flags say.
The arrays of a .npy or .npz file go in as they are.
"""

import argparse

from recaffe import backends
from recaffe.cli.flags import Parser, at_least
from recaffe.cli.shared import images, model_files, models
from recaffe.convert.quantize.calibrate import quantize


def add_flags(parser: Parser) -> None:
    add = parser.add_argument
    model_files.add_model_and_weights(parser)
    add("--data", metavar="PATH", help="a database, a folder of images, or a .npy or .npz file")
    add("--samples", type=at_least(1), default=256, help="how many examples to use")
    add(
        "--float_share",
        type=float,
        default=0.1,
        help="of the work, for sensitive layers to stay in float",
    )
    add("--output", metavar="FILE", help="by default WEIGHTS.calibration, where int8 looks")
    images.add_preparation_flags(parser)
    add("--device", help="cpu, reference, opencl:N or cuda:N ($RECAFFE_DEVICE)")
    models.add_state_flags(parser)


def run(flags: argparse.Namespace) -> None:
    model_files.settle_weights(flags)
    backends.announce(flags.device)
    quantize(
        flags.model,
        flags.weights,
        flags.data,
        samples=flags.samples,
        float_share=flags.float_share,
        output=flags.output,
        device=flags.device,
        level=flags.level,
        stages=flags.stage,
        show_progress=True,
        **images.preparation(flags),
    )
