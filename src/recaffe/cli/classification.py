"""Print the five likeliest classes of each image.

An image is resized to the net's input, and the mean image's average in each channel is
subtracted. To prepare images as training did, use `recaffe classify`.
"""

import argparse
import os

import numpy as np

from recaffe.api.deploy import layers_for_testing, sources
from recaffe.api.model import Model
from recaffe.cli import devices, images
from recaffe.cli.flags import Parser
from recaffe.errors import ShapeError, UsageError
from recaffe.formats.blobs import read_blob
from recaffe.formats.images import Decoder
from recaffe.formats.prototxt import read_net


def add_flags(parser: Parser) -> None:
    parser.add_argument("model", metavar="DEPLOY", help="the deploy definition")
    parser.add_argument("weights", metavar="WEIGHTS", help="the caffemodel")
    parser.add_argument("mean", metavar="MEAN", help="the mean image, as a binaryproto")
    parser.add_argument("labels", metavar="LABELS", help="the classes' names, one a line")
    images.add_arguments(parser)
    devices.add_flags(parser)


def run(flags: argparse.Namespace) -> None:
    device, options = devices.one_device(flags), devices.options(flags)
    definition = read_net(flags.model)
    if any(layer.type != "Input" for layer in sources(layers_for_testing(definition))):
        raise UsageError(
            f"{flags.model} has a data layer, whose way of preparing images this tool would not "
            "follow. Give the deploy definition, or use `recaffe classify`."
        )
    model = Model(definition, flags.model, flags.weights, device, options)
    labels = images.labels_for(flags.labels, images.class_count(model, flags.model))
    ((_, channels, height, width),) = model.inputs.values()
    if channels not in (1, 3):
        raise UsageError(f"{flags.model}: its input has {channels} channels, and images 1 or 3.")
    mean = read_blob(flags.mean)
    if mean.shape[-3:-2] != (channels,):
        raise ShapeError(
            f"{flags.mean} is {mean.shape}, but the input of {flags.model} has {channels} "
            "channel(s). Use the mean of the data that the net was trained on."
        )
    averages = mean.reshape(-1, *mean.shape[-3:])[0].mean((1, 2), np.float64, keepdims=True)
    decoder = Decoder(channels, (height, width))

    def prepare(file: str) -> images.Array:
        return np.asarray(decoder.read(file) - averages, np.float32)

    for file, scores in images.scored(
        model, images.image_files(flags.images), prepare, flags.batch
    ):
        print(f"---------- Prediction for {os.fsencode(file).decode(errors='replace')} ----------")
        for index in images.best(scores, 5):
            print(f'{scores[index]:.4f} - "{labels[index]}"')
