"""The flags that choose a device and a precision, for every command that runs a net."""

import argparse
import logging
import os

from recaffe import backends
from recaffe.backends.base import Options
from recaffe.cli.flags import Parser
from recaffe.errors import UsageError

log = logging.getLogger(__name__)


def add_flags(parser: Parser) -> None:
    group = parser.add_argument_group("device")
    group.add_argument(
        "--gpu", metavar="IDS", help="GPUs by their numbers in `caffe device_query`, or all"
    )
    group.add_argument(
        "--device", help="cpu, opencl:N, cuda:N or reference (default: $RECAFFE_DEVICE, or cpu)"
    )
    group.add_argument(
        "--precision",
        default=Options.precision,
        help="or else bf16, fp16, tf32 or int8, where the device has it",
    )


def options(flags: argparse.Namespace) -> Options:
    return Options(precision=flags.precision)


def chosen(flags: argparse.Namespace) -> list[str]:
    """The devices that the flags, or else RECAFFE_DEVICE, name. Empty if nothing does."""
    if flags.gpu and flags.device:
        raise UsageError("Give -gpu or --device, but not both.")
    if flags.gpu:
        return backends.gpus_numbered(flags.gpu)
    name = flags.device or os.environ.get("RECAFFE_DEVICE")
    return [name] if name else []


def one_device(flags: argparse.Namespace) -> str:
    """The device of a command that uses a single one, which is announced as Caffe does."""
    name, *others = chosen(flags) or ["cpu"]
    if others:
        log.warning("Only training uses several GPUs; this uses the first.")
    backends.announce(name)
    return name
