"""Small Darknet models, and pictures for them, written by the tests."""

import math
import struct
from fractions import Fraction

import numpy as np

from recaffe.detection.video import video_writer
from recaffe.formats.darknet import read_darknet


def write_cfg(path, sections, width=32, height=32):
    """`sections` has a line for each: its kind, then its settings, with spaces between."""
    lines = [f"net width={width} height={height} channels=3", *sections.strip().splitlines()]
    path.write_text(
        "".join("[{}]\n{}\n".format(k, "\n".join(v)) for k, *v in map(str.split, lines))
    )
    return path


def write_weights(path, values, version=(0, 2, 0)):
    seen = struct.pack("<Q" if version[1] >= 2 else "<I", 64)
    path.write_bytes(struct.pack("<3i", *version) + seen + np.asarray(values, "<f4").tobytes())
    return path


def random_weights(cfg, path, version=(0, 2, 0), as_opencv=False):
    random, parts = np.random.default_rng(0), [[]]
    ranges = {"scales": (0.5, 1.5), "rolling_mean": (-0.3, 0.3), "rolling_variance": (0.5, 2)}
    for stored in read_darknet(cfg, as_opencv=as_opencv).stored:
        for key, shape in () if stored.shares else stored.shapes.items():
            count = math.prod(shape)
            if key == "weights":
                parts.append(random.standard_normal(count, "f") / math.prod(shape[1:]) ** 0.5)
            elif key == "biases":
                parts.append(random.normal(0, 0.3, count))
            else:
                parts.append(random.uniform(*ranges[key], count))
    return write_weights(path, np.concatenate(parts, dtype="f"), version)


def colour_finder(folder, letterbox=0):
    """A YOLO that reports each 16x16 cell of its 64x64 input that is red (0) or blue (1)."""
    sections = """
        conv filters=7 size=16 stride=16 activation=linear
        yolo classes=2 anchors=16,16"""
    cfg = write_cfg(folder / "colours.cfg", sections, 64, f"64 letter_box={letterbox}")
    weights = np.zeros((7, 3, 16, 16))
    weights[4:] = np.reshape([[20, -40, 20], [20, 0, -20], [-20, 0, 20]], (3, 3, 1, 1)) / 256
    values = np.concatenate([[0, 0, 0, 0, -15, 0, 0], weights.ravel()])
    return cfg, write_weights(folder / "colours.weights", values)


def scene(column=1):
    """128 by 256, blue first: red fills that cell of the top row, and blue the very last cell."""
    image = np.zeros((128, 256, 3), np.uint8)
    image[:32, 64 * column : 64 * column + 64, 2] = image[96:, 192:, 0] = 255
    return image


def write_video(path, images):
    with video_writer(path, Fraction(30000, 1001)) as write:
        for image in images:
            write(image)
    return path
