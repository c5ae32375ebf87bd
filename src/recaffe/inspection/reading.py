"""A model's two files, which are Caffe's, or else Darknet's .cfg and .weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from recaffe.formats.darknet import read_darknet, read_darknet_weights
from recaffe.formats.files import PathLike
from recaffe.formats.prototxt import read_net
from recaffe.formats.schema import Message
from recaffe.formats.weights import StoredLayer, read_weights


class Model(NamedTuple):
    definition: Message
    read_weights: Callable[[PathLike], Sequence[StoredLayer]]


def read_model(path: PathLike) -> Model:
    if Path(path).suffix.lower() != ".cfg":
        return Model(read_net(path), read_weights)
    darknet = read_darknet(path)
    return Model(darknet.definition, lambda weights: read_darknet_weights(weights, darknet))
