"""Print the five likeliest classes of each image.

An image is resized to the net's input, and the mean image's average in each channel is
subtracted. To prepare images as training did, use `recaffe classify`.
"""

import argparse
import functools
import os

import numpy as np

from recaffe.cli.flags import Parser
from recaffe.cli.shared import devices, images
from recaffe.errors import ShapeError, UsageError
from recaffe.formats.caffe.blobs import read_blob
from recaffe.formats.model_file import ImageSettings
from recaffe.runtime.deploy import data_layer, deployed
from recaffe.runtime.loaded import LoadedModel
from recaffe.runtime.model import Model
from recaffe.runtime.nets import open_model, open_trained
from recaffe.runtime.preparation import preparation_of
from recaffe.vision.folders import image_files
from recaffe.workflows.classify import best, class_count, labels_for, scored


def add_flags(parser: Parser) -> None:
    parser.add_argument("model", metavar="DEPLOY", help="the deploy definition")
    parser.add_argument("weights", metavar="WEIGHTS", help="the caffemodel")
    parser.add_argument("mean", metavar="MEAN", help="the mean image, as a binaryproto")
    parser.add_argument("labels", metavar="LABELS", help="the classes' names, one a line")
    images.add_arguments(parser)
    devices.add_flags(parser)


def run(flags: argparse.Namespace) -> None:
    device, mean = devices.one_device(flags), read_blob(flags.mean)
    if mean.ndim < 3:
        raise ShapeError(f"{flags.mean} is {mean.shape}, which is not a mean image.")
    file = open_model(flags.model)
    if (source := data_layer(file.definition)) and source.transform_param.scale != 1:
        raise UsageError(
            f"{flags.model}: its data layer scales images, which this tool does not. To prepare "
            "them as training did, use `recaffe classify`."
        )
    file = deployed(file)
    net = open_trained(file, flags.weights, device=device, options=devices.options(flags))
    averages = mean.reshape(-1, *mean.shape[-3:])[0].mean((1, 2), np.float64)
    prepare = functools.partial(preparation_of, file, ImageSettings(mean=averages))
    model = Model(LoadedModel(net), prepare)
    labels = labels_for(flags.labels, class_count(model, flags.model))
    ((_, channels, _, _),) = model.inputs.values()
    if len(averages) != channels:
        raise ShapeError(
            f"{flags.mean} is {mean.shape}, but the input of {flags.model} has {channels} "
            "channel(s). Use the mean of the data that the net was trained on."
        )
    for name, scores in scored(model, image_files(flags.images), flags.batch):
        print(f"---------- Prediction for {os.fsencode(name).decode(errors='replace')} ----------")
        for index in best(scores, 5):
            print(f'{scores[index]:.4f} - "{labels[index]}"')
