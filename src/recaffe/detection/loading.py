"""Nets for inference, from Caffe's files or Darknet's."""

from __future__ import annotations

import os
from typing import Any

from recaffe.formats.darknet import DarknetModel, read_darknet_weights
from recaffe.formats.files import PathLike
from recaffe.formats.schema import pb
from recaffe.net.loading import load_layers
from recaffe.net.net import Net


def darknet_net(model: DarknetModel, weights: PathLike | None, **settings: Any) -> Net:
    net = Net(model.definition, pb.TEST, origin=model.path, **settings)
    if weights:
        load_layers(net.sites, read_darknet_weights(weights, model), os.fspath(weights))
    return net
