"""List the GPUs, under the numbers that -gpu takes."""

import argparse
import logging

from recaffe import backends
from recaffe.cli import devices
from recaffe.cli.flags import Parser
from recaffe.data.threads import thread_count

log = logging.getLogger(__name__)


def add_flags(parser: Parser) -> None:
    parser.add_argument("--gpu", metavar="IDS", help="the GPUs to describe (default: all)")


def run(flags: argparse.Namespace) -> None:
    names = backends.gpu_names()
    asked = devices.gpus(flags.gpu) if flags.gpu else names
    log.info("Querying GPUs %s", flags.gpu or "all")
    for name in asked:
        # A back end may have `properties()`: its Name, memory and so on, by Caffe's labels.
        properties: dict[str, object] = getattr(backends.select(name), "properties", dict)()
        for label, value in {"Device id": names.index(name), "Device": name, **properties}.items():
            log.info("%-30s %s", f"{label}:", value)
    if not names:
        log.info("No GPU was found. Nets run on the CPU, with %d thread(s).", thread_count())
