"""What classify.py and detect.py share."""

from __future__ import annotations

import argparse
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe._process import set_mode_gpu
from recaffe.cli.flags import Parser
from recaffe.errors import FileError
from recaffe.formats.files import reading


def integers(text: str) -> list[int]:
    """An argparse type: `2,1,0`, or nothing."""
    return [int(word) for word in text.split(",") if word]


def add_flags(parser: Parser) -> None:
    # Caffe's defaults for the three files lie in its source tree, so here there are none.
    parser.add_argument("--model_def", required=True, help="the deploy definition")
    parser.add_argument("--pretrained_model", required=True, help="the caffemodel")
    parser.add_argument(
        "--mean_file", required=True, help="a .npy of (channels, height, width), or '' for none"
    )
    parser.add_switch("gpu", "run on the first GPU")
    parser.add_argument("--input_scale", type=float, help="the factor applied after the mean")
    parser.add_argument("--raw_scale", type=float, default=255.0, help="that applied before it")
    parser.add_argument("--channel_swap", type=integers, default="2,1,0", help="RGB to the net's")


def net_keywords(flags: argparse.Namespace) -> dict[str, Any]:
    """The keywords for Classifier or Detector that the flags give. Also sets the mode."""
    if flags.gpu:
        set_mode_gpu()
    return {
        "model_file": flags.model_def,
        "pretrained_file": flags.pretrained_model,
        "mean": read_array(flags.mean_file, "mean file") if flags.mean_file else None,
        "input_scale": flags.input_scale,
        "raw_scale": flags.raw_scale,
        "channel_swap": flags.channel_swap or None,
    }


def read_array(path: str, what: str) -> NDArray[Any]:
    with reading(path, what), open(path, "rb") as file:
        try:
            return np.asarray(np.lib.format.read_array(file))
        except ValueError:
            raise FileError(f"{path}: the {what} must be a whole .npy file of numbers.") from None
