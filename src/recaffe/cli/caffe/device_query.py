"""List the GPUs under the numbers that -gpu takes, and then any other OpenCL devices."""

import argparse
import logging

from recaffe import backends
from recaffe.backends import cuda, opencl
from recaffe.cli.flags import Parser
from recaffe.cores import thread_count
from recaffe.errors import DeviceError

log = logging.getLogger(__name__)


def add_flags(parser: Parser) -> None:
    parser.add_argument("--gpu", metavar="IDS", help="the GPUs to describe (default: all)")


def run(flags: argparse.Namespace) -> None:
    gpus = backends.gpu_names()
    asked = backends.gpus_numbered(flags.gpu) if flags.gpu else gpus
    log.info("Querying GPUs %s", flags.gpu or "all")
    for name in asked:
        _describe(name, gpus.index(name))
    if flags.gpu:
        return
    for name in [f"opencl:{index}" for index in opencl.device_indices()]:
        if name not in gpus:
            _describe(name, f"none; choose it with --device {name}")
    if not gpus:
        log.info("No GPU was found. Nets run on the CPU, with %d thread(s).", thread_count())
        for kind, reasons in {"CUDA": _why_no_cuda(), "OpenCL": opencl.obstacles()}.items():
            for reason in reasons:
                log.info("%s: %s", kind, reason)


def _describe(name: str, number: object) -> None:
    try:
        # A back end may have `properties()`: its Name, memory and so on, by Caffe's labels.
        properties: dict[str, object] = getattr(backends.select(name), "properties", dict)()
    except DeviceError as error:
        properties = {"Unusable": error}
    for label, value in {"Device id": number, "Device": name, **properties}.items():
        log.info("%-30s %s", f"{label}:", value)


def _why_no_cuda() -> list[str]:
    try:
        cuda.open_device(0)
    except DeviceError as error:
        return [str(error)]
    return []
