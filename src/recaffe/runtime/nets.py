"""Opening a model's files as a net. Every front gets its net here."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, Sequence
from typing import Any

from recaffe.backends.base import Options
from recaffe.errors import UsageError
from recaffe.formats.caffe.schema import pb
from recaffe.formats.files import PathLike
from recaffe.formats.model_file import ModelFile
from recaffe.formats.readers import read_model
from recaffe.net.net import Net
from recaffe.net.wiring.build import LayerFactory
from recaffe.net.wiring.rules import in_state
from recaffe.runtime.inputs import resize_inputs


def open_model(
    model: PathLike | ModelFile, level: int | None = None, stages: Sequence[str] = ()
) -> ModelFile:
    """A model of any readable format, with its definition at this level and in these stages."""
    file = read_model(model) if isinstance(model, str | os.PathLike) else model
    if level is None and not stages:
        return file
    return file.with_definition(in_state(file.definition, None, level, stages))


def with_shapes(file: ModelFile, shapes: Mapping[str, Sequence[int]] | None) -> ModelFile:
    """The model with other input shapes. A data layer that is given one becomes an Input."""
    if not shapes:
        return file
    file = file.for_shapes(shapes)
    definition = copy.deepcopy(file.definition)
    resize_inputs(definition.layer, {name: tuple(s) for name, s in shapes.items()}, file.origin)
    return file.with_definition(definition)


def open_net(
    file: ModelFile,
    weights: PathLike | None = None,
    phase: int | None = pb.TEST,
    *,
    device: str | None = None,
    options: Options | None = None,
    calibration: PathLike | None = None,
    own_types: Mapping[str, LayerFactory] | None = None,
) -> Net:
    """The net as its definition has it, data layers and losses included, with weights loaded."""
    net = Net(
        file,
        phase,
        device=device,
        options=options,
        calibration=calibration,
        exposes_blobs=False,
        own_types=own_types,
    )
    if weights is not None:
        net.load_weights(weights)
    return net


def open_trained(file: ModelFile, weights: PathLike | None, **settings: Any) -> Net:
    """As `open_net`, in the TEST phase, but a net whose weights are missing is refused."""
    net = open_net(file, weights, **settings)
    if weights is None and file.own_weights is None and net.learnables:
        raise UsageError(f"{file.origin} has layers with weights; give their caffemodel too")
    return net
