"""Feeding a net the examples on which its ranges are measured."""

from __future__ import annotations

import copy
import itertools
import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recaffe.data import examples
from recaffe.errors import DataError, UsageError
from recaffe.formats.model_file import ImageSettings, ModelFile
from recaffe.net.net import Net
from recaffe.runtime.deploy import data_layer, deployed, is_for_training
from recaffe.runtime.preparation import preparation_of, says_how_to_prepare
from recaffe.vision.folders import image_files
from recaffe.vision.preparation import Preparation

log = logging.getLogger(__name__)

# A database, a folder of images, an array file, an array, or arrays by input.
Data = Path | NDArray[Any] | Mapping[str, NDArray[Any]]
# One value for each of the net's inputs, without the batch axis.
Example = dict[str, NDArray[Any]]


class Batches(NamedTuple):
    net: Net
    examples: int
    # Each step makes the net ready for its next forward, and gives the number of new examples.
    sizes: Iterator[int]


def batches_of(
    file: ModelFile,
    data: Data | None,
    samples: int,
    settings: ImageSettings,
    new_net: Callable[[ModelFile], Net],
) -> Batches:
    """Up to `samples` examples, spread evenly over `data` or read by the model's own data layer."""
    path = data if isinstance(data, Path) else None
    is_database = path is not None and examples.is_database(path)
    if data_layer(file.definition) and (data is None or is_database):
        _refuse(settings, "the data layer's own transform_param applies")
        return _from_own_layer(file, path, samples, new_net)
    if data is None:
        raise UsageError(f"{file.origin} has no data layer, so give examples with --data.")
    if path is None or not (is_database or path.is_dir()):
        _refuse(settings, "arrays go into the net as they are")
        net = new_net(deployed(file))
        count, rows = _arrays(net, data, samples)
    elif is_for_training(file.definition) and says_how_to_prepare(file):
        _refuse(settings, "the data layer's own transform_param applies")
        preparation = preparation_of(file, settings)
        net = new_net(deployed(file, preparation.shape))
        count, rows = _files(net.inputs[0], path, preparation, samples)
    else:
        net = new_net(deployed(file))
        count, rows = _images(file, net, path, settings, samples)
    return Batches(net, count, _feed(net, rows))


def _from_own_layer(
    file: ModelFile, database: Path | None, samples: int, new_net: Callable[[ModelFile], Net]
) -> Batches:
    definition = copy.deepcopy(file.definition)
    for layer in definition.layer:
        if database and layer.type == "Data":
            layer.data_param.source = str(database)
    net = new_net(file.with_definition(definition))
    if database and [wired.definition.type for wired in net.layers].count("Data") != 1:
        raise UsageError(
            f"{net.origin}: a database can replace only the source of a single Data layer. "
            "Leave out --data to use the sources that the definition names."
        )
    tops = [top for wired in net.layers for top in wired.tops]
    batch = next((top.shape[0] for top in tops if top.shape and top.count), 1)
    count = math.ceil(samples / batch)
    return Batches(net, count * batch, itertools.repeat(batch, count))


def _feed(net: Net, rows: Iterator[Example]) -> Iterator[int]:
    # Some nets run only at the batch size in their definition, so a short batch is filled up.
    batch = max([1, *net.blobs[net.inputs[0]].shape[:1]])
    while group := list(itertools.islice(rows, batch)):
        for name in net.inputs:
            values = [group[row % len(group)][name] for row in range(batch)]
            net.blobs[name].send(np.array(values, np.float32))
        yield len(group)


def _arrays(net: Net, data: Data, samples: int) -> tuple[int, Iterator[Example]]:
    arrays, name = examples.arrays(data, net.inputs), data if isinstance(data, Path) else "the data"
    for blob, array in arrays.items():
        shape = net.blobs[blob].shape
        if array.ndim != len(shape) and net.blobs[blob].count:
            raise DataError(f"{name} holds {array.shape}, but the input {blob!r} is {shape}.")
    rows = examples.spread(len(arrays[net.inputs[0]]), samples)
    return len(rows), ({blob: array[row] for blob, array in arrays.items()} for row in rows)


def _images(
    file: ModelFile, net: Net, path: Path, settings: ImageSettings, samples: int
) -> tuple[int, Iterator[Example]]:
    name, *others = net.inputs
    shape = net.blobs[name].shape
    if others or len(shape) != 4 or not all(shape[1:]):
        shapes = ", ".join(f"{each} {net.blobs[each].shape}" for each in net.inputs)
        raise UsageError(
            f"{net.origin} takes {shapes}, not one batch of images. Give a .npy or .npz file."
        )
    if not (settings.given or says_how_to_prepare(file)):
        log.warning(
            "The images go in as stored, from 0 to 255. If the net takes them scaled or less a "
            "mean, give --scale, --mean_value or --mean_file, or int8 will give wrong answers."
        )
        settings = ImageSettings(scale=1)
    if path.is_dir() and not examples.is_database(path) and shape[1] not in (1, 3):
        raise DataError(f"{path}: image files cannot fill {shape[1]} channels. Give a .npy file.")
    preparation = preparation_of(file, settings, shape)
    if not examples.is_database(path):
        return _files(name, path, preparation, samples)
    count, records = examples.records(path, shape[1], samples)
    return count, ({name: preparation.floats_of(preparation.of_planes(x))} for x in records)


def _files(
    name: str, folder: Path, preparation: Preparation, samples: int
) -> tuple[int, Iterator[Example]]:
    files = image_files([folder])
    chosen = [files[index] for index in examples.spread(len(files), samples)]
    return len(chosen), ({name: preparation.floats(file)} for file in chosen)


def _refuse(settings: ImageSettings, reason: str) -> None:
    if settings.given:
        mean_flag = "mean_file" if isinstance(settings.mean, str | os.PathLike) else "mean_value"
        name = settings.given[0]
        raise UsageError(f"Leave out --{mean_flag if name == 'mean' else name}: {reason}.")
