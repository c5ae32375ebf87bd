"""Rewrite a net's prototxt of any age in the current form. Comments are not kept."""

import argparse

from recaffe.cli.caffe.upgrading import add_flags, upgrade_file
from recaffe.formats.caffe.prototxt import read_net, to_text

__all__ = ["add_flags", "run"]


def run(flags: argparse.Namespace) -> int:
    return upgrade_file(
        flags, lambda path: to_text(read_net(path)).encode(), "NetParameter text proto"
    )
