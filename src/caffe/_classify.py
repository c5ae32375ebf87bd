"""Classify images with `caffe.Classifier`, and save the scores as a .npy of (images, classes)."""

import argparse
import os
import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from caffe import _scripts, io
from caffe.classifier import Classifier
from recaffe.cli.flags import Parser
from recaffe.cli.main import run_script
from recaffe.errors import FileError, UsageError
from recaffe.formats.atomic import atomic_file


def add_flags(parser: Parser) -> None:
    parser.add_argument("input_file", metavar="IN", help="an image, a folder, or a .npy of images")
    parser.add_argument("output_file", metavar="OUT", help="the .npy to write")
    _scripts.add_flags(parser)
    parser.add_switch("center_only", "score the centre crop, and not the mean of ten crops")
    parser.add_argument(
        "--images_dim", type=_scripts.integers, default="256,256", help="the size to crop from"
    )
    parser.add_argument("--ext", default="jpg", help="the extension of a folder's images")


def run(flags: argparse.Namespace) -> None:
    if len(flags.images_dim) != 2:
        raise UsageError("--images_dim takes a height and a width, as in 256,256.")
    net = Classifier(image_dims=flags.images_dim, **_scripts.net_keywords(flags))
    channels = net.blobs[net.inputs[0]].channels
    source = os.path.expanduser(flags.input_file)
    images: Iterable[io.Array]
    if source.endswith("npy"):
        images = array = _scripts.read_array(source, "array of images")
        if array.ndim != 4 or array.shape[3] != channels:
            raise FileError(f"{source} is {array.shape}, not (images, height, width, {channels}).")
    else:
        files = [Path(source)]
        if os.path.isdir(source):
            files = sorted(Path(source).glob(f"[!.]*.{flags.ext}"))
        if not files:
            raise FileError(f"{source}: there is no .{flags.ext} file in this folder; see --ext.")
        images = (io.load_image(file, color=channels != 1) for file in files)
    scores = net.predict(images, not flags.center_only)
    output = flags.output_file.removesuffix(".npy") + ".npy"
    with atomic_file(output) as temporary, temporary.open("wb") as file:
        np.save(file, scores)
    print(f"Saved the scores of {len(scores)} image(s) in {output}")


def main() -> int:
    return run_script("classify.py", sys.modules[__name__], sys.argv[1:])
