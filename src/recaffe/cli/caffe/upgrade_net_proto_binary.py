"""Rewrite a caffemodel of any age in the current form."""

import argparse

from recaffe.cli.caffe.upgrading import add_flags, upgrade_file
from recaffe.formats.caffe.weights import read_binary_net

__all__ = ["add_flags", "run"]


def run(flags: argparse.Namespace) -> int:
    return upgrade_file(
        flags,
        lambda path: read_binary_net(path).SerializePartialToString(),
        "NetParameter binary proto",
    )
