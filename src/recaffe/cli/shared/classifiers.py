"""The flags that load a classifier, for `classify` and `evaluate`."""

import argparse

from recaffe.cli.flags import Parser
from recaffe.cli.shared import devices, images, models
from recaffe.errors import UsageError
from recaffe.runtime import model as runtime


def add_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("--labels", metavar="FILE", help="the classes' names, one a line (default: the model's)")
    add("--output", metavar="BLOB", help="the scores, if there are several outputs")
    add("--shape", type=images.shape, metavar="C,H,W", help="the records', if the data is gone")
    add("--calibration", metavar="FILE", help="for int8 (default: WEIGHTS.calibration)")
    images.add_preparation_flags(parser)
    models.add_state_flags(parser)
    devices.add_flags(parser)


def load(flags: argparse.Namespace, precision: str) -> runtime.Model:
    if flags.shape and len(flags.shape) != 3:
        raise UsageError("--shape takes channels, height and width, as in --shape=3,256,256.")
    model = runtime.load(
        flags.model,
        flags.weights,
        device=devices.one_device(flags),
        precision=precision,
        outputs=flags.output,
        calibration=flags.calibration if precision == "int8" else None,
        level=flags.level,
        stages=flags.stage,
        shape=flags.shape,
        **images.preparation(flags),
    )
    model.read_images([])  # Refuses a model that does not say how images are prepared.
    return model
