"""Measure the range of each layer's input on some examples, so that the net can run in int8.

A training definition reads its own test data, or prepares --data as it prepares that. A deploy
definition needs --data, whose images are resized to the input and transformed as the flags say.
The arrays of a .npy or .npz file go in as they are.
"""

import argparse
import itertools
import logging
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe.api.deploy import deploy_definition, is_for_training, layers_for_testing
from recaffe.api.model import image_source
from recaffe.api.preprocessing import Preprocessing
from recaffe.cli import devices, models
from recaffe.cli.flags import Parser, at_least, comma_list
from recaffe.cli.images import image_files
from recaffe.cli.progress import progress
from recaffe.data import examples
from recaffe.errors import DataError, UsageError
from recaffe.formats.calibration import Calibration, beside, checksum, write_calibration
from recaffe.formats.files import locate
from recaffe.formats.images import Decoder
from recaffe.formats.prototxt import read_net
from recaffe.formats.resize import resize
from recaffe.formats.schema import pb
from recaffe.layers.data.transform import read_mean
from recaffe.net.net import Net
from recaffe.net.observer import Observer
from recaffe.net.site import errors_at

log = logging.getLogger(__name__)

# One value for each of the net's inputs, without the batch axis.
Example = dict[str, NDArray[Any]]
_TRANSFORM_FLAGS = ("mean_file", "mean_value", "scale", "rgb")


def add_flags(parser: Parser) -> None:
    def numbers(text: str) -> list[float]:
        return [float(word) for word in comma_list(text)]

    add = parser.add_argument
    add("model", metavar="MODEL", help="the net's definition")
    add("weights", metavar="WEIGHTS", help="its caffemodel")
    add("--data", metavar="PATH", help="a database, a folder of images, or a .npy or .npz file")
    add("--samples", type=at_least(1), default=256, help="how many examples to use")
    add("--output", metavar="FILE", help="by default WEIGHTS.calibration, where int8 looks")
    add("--mean_file", metavar="FILE", help="a mean image to subtract")
    add("--mean_value", type=numbers, metavar="B,G,R", help="or one value, or one a channel")
    add("--scale", type=float, help="what to multiply by afterwards")
    parser.add_switch("rgb", "the net takes RGB, not BGR; give the mean in that order too")
    add("--device", help="cpu, reference, opencl:N or cuda:N ($RECAFFE_DEVICE)")
    models.add_state_flags(parser)


def run(flags: argparse.Namespace) -> None:
    output = flags.output or beside(flags.weights)
    for given in filter(None, (flags.model, flags.weights, flags.data, flags.mean_file)):
        if os.path.realpath(given) == os.path.realpath(output):
            raise UsageError(f"--output would overwrite {given}. Choose another name.")
    data = locate(flags.data, None, "data") if flags.data else None
    net, prepare = _build(flags, data)
    net.load_weights(flags.weights)
    observer = Observer(net)
    if net.inputs:
        count, rows = _examples(net, flags, data, prepare)
        batches = _feed(net, rows)
    else:
        count, batches = _reading(net, flags, data)
    with progress("Calibrating", count) as advance:
        for size in batches:
            observer.forward()
            advance(size)
    ranges = observer.ranges()
    if not ranges:
        raise DataError("Every layer saw only zeros. Check the data and --scale.")
    for name, (low, high) in ranges.items():
        log.info("%s: %.4g to %.4g", name, low, high)
    write_calibration(output, Calibration(ranges, checksum(flags.weights)))
    log.info("Wrote %s: %d layers, from %d examples.", output, len(ranges), count)


def _build(flags: argparse.Namespace, data: Path | None) -> tuple[Net, Preprocessing | None]:
    """The net, and how to prepare image files if they take the place of its data layer."""
    definition, origin, prepare = read_net(flags.model), flags.model, None
    if is_for_training(definition):
        if data and examples.is_database(data):
            for layer in definition.layer:
                if layer.type == "Data":
                    layer.data_param.source = str(data)
        elif data:
            if data.is_dir():
                layers = layers_for_testing(definition, flags.level, flags.stage)
                prepare = Preprocessing(image_source(layers), origin)
            shape = prepare.shape if prepare else None
            definition = deploy_definition(
                definition, origin, level=flags.level, stages=flags.stage, shape=shape
            )
    net = Net(definition, pb.TEST, flags.level, flags.stage, device=flags.device, origin=origin)
    devices.announce(net.backend.name)
    return net, prepare


def _reading(net: Net, flags: argparse.Namespace, data: Path | None) -> tuple[int, Iterator[int]]:
    """How many examples a net with its own data layer will see, and the size of each batch."""
    _refuse_transform(flags, "the data layer's own transform_param applies")
    if data and [site.layer.definition.type for site in net.sites].count("Data") != 1:
        raise UsageError(
            f"{net.origin}: a database can replace only the source of a single Data layer. "
            "Leave out --data to use the sources that the definition names."
        )
    tops = [top for site in net.sites for top in site.tops]
    batch = next((top.shape[0] for top in tops if top.shape and top.count), 1)
    count = math.ceil(flags.samples / batch)
    return count * batch, itertools.repeat(batch, count)


def _feed(net: Net, rows: Iterator[Example]) -> Iterator[int]:
    """Write each batch into the inputs, and yield how many new examples it has."""
    # Some nets run only at the batch size in their definition, so a short batch is filled up.
    batch = max([1, *net.blobs[net.inputs[0]].shape[:1]])
    while group := list(itertools.islice(rows, batch)):
        for name in net.inputs:
            values = np.stack([group[row % len(group)][name] for row in range(batch)])
            net.blobs[name].reshape(values.shape)
            net.blobs[name].data[...] = values
        yield len(group)


def _examples(
    net: Net, flags: argparse.Namespace, data: Path | None, prepare: Preprocessing | None
) -> tuple[int, Iterator[Example]]:
    if not data:
        raise UsageError(f"{net.origin} has no data layer, so give examples with --data.")
    if prepare:
        _refuse_transform(flags, "the data layer's own transform_param applies")
        count, images = _files(data, prepare, flags.samples)
        return count, ({net.inputs[0]: image} for image in images)
    is_images = data.is_dir() or examples.is_database(data)
    return (_images if is_images else _arrays)(net, flags, data)


def _arrays(net: Net, flags: argparse.Namespace, path: Path) -> tuple[int, Iterator[Example]]:
    _refuse_transform(flags, "arrays go into the net as they are")
    arrays = examples.arrays(path, net.inputs)
    for name, array in arrays.items():
        shape = net.blobs[name].shape
        if array.ndim != len(shape) and net.blobs[name].count:
            raise DataError(f"{path} holds {array.shape}, but the input {name!r} is {shape}.")
    rows = examples.spread(len(arrays[net.inputs[0]]), flags.samples)
    return len(rows), ({name: array[row] for name, array in arrays.items()} for row in rows)


def _images(net: Net, flags: argparse.Namespace, path: Path) -> tuple[int, Iterator[Example]]:
    name, *others = net.inputs
    shape = net.blobs[name].shape
    if others or len(shape) != 4 or not all(shape[1:]):
        shapes = ", ".join(f"{each} {net.blobs[each].shape}" for each in net.inputs)
        raise UsageError(
            f"{net.origin} takes {shapes}, not one batch of images. Give a .npy or .npz file."
        )
    if not _transform_flags(flags):
        log.warning(
            "The images go in as stored, from 0 to 255. If the net takes them scaled or less a "
            "mean, give --scale, --mean_value or --mean_file, or int8 will give wrong answers."
        )
    settings = pb.TransformationParameter(mean_file=flags.mean_file, mean_value=flags.mean_value)
    with errors_at("recaffe quantize"):
        mean = read_mean(settings, shape[1], None)
    if mean is not None and len(mean) not in (1, shape[1]):
        raise DataError(f"{flags.mean_file} has {len(mean)} channels, but the input is {shape}.")
    offset = np.float32(0) if mean is None else resize(mean, *shape[2:])
    scale, order = 1 if flags.scale is None else flags.scale, -1 if flags.rgb else 1
    if examples.is_database(path):
        count, images = examples.records(path, shape[1:], flags.samples)
    elif shape[1] in (1, 3):
        count, images = _files(path, Decoder(shape[1], (shape[2], shape[3])).read, flags.samples)
    else:
        raise DataError(f"{path}: image files cannot fill {shape[1]} channels. Give a .npy file.")
    return count, ({name: (image[::order] - offset) * scale} for image in images)


def _files(
    folder: Path, read: Callable[[str], NDArray[Any]], most: int
) -> tuple[int, Iterator[NDArray[Any]]]:
    files = image_files([str(folder)])
    chosen = [files[index] for index in examples.spread(len(files), most)]
    return len(chosen), map(read, chosen)


def _transform_flags(flags: argparse.Namespace) -> list[str]:
    values = {name: getattr(flags, name) for name in _TRANSFORM_FLAGS}
    return [name for name, value in values.items() if value is not None and value is not False]


def _refuse_transform(flags: argparse.Namespace, reason: str) -> None:
    if given := _transform_flags(flags):
        raise UsageError(f"Leave out --{given[0]}: {reason}.")
