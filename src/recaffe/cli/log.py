"""glog's flags, which every one of Caffe's commands takes."""

import argparse
import contextlib
import os
from collections.abc import Iterator

from recaffe import glog
from recaffe.cli.flags import Parser

SWITCHES = ("logtostderr", "alsologtostderr", "colorlogtostderr")


def add_flags(parser: Parser) -> None:
    group = parser.add_argument_group("logging")
    group.add_argument("--log_dir", metavar="DIR", help="folder for the log file ($GLOG_log_dir)")
    group.add_argument(
        "--minloglevel",
        type=int,
        metavar="N",
        help="1 hides progress, 2 warnings too ($GLOG_minloglevel)",
    )
    for name in SWITCHES:
        parser.add_switch(name, argparse.SUPPRESS)
    for name in ("stderrthreshold", "v"):
        parser.add_argument(f"--{name}", dest=f"glog_{name}", help=argparse.SUPPRESS)


@contextlib.contextmanager
def logging_to(program: str, flags: argparse.Namespace, keep_file: bool) -> Iterator[None]:
    """Log to stderr, and to a file if `keep_file` or if the user named a folder for one."""
    glog.start(flags.minloglevel)
    asked = flags.log_dir or os.environ.get("GLOG_log_dir")  # noqa: SIM112
    if (keep_file or asked) and not flags.logtostderr:
        glog.add_file(program, flags.log_dir)
    try:
        yield
    finally:
        glog.stop()
