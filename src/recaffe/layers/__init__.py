"""The layers. Each is written once, in ops, and never sees a device."""

from __future__ import annotations

import difflib
import functools
import importlib

from recaffe.errors import DefinitionError
from recaffe.formats.caffe.known_forks import fork_with_layer
from recaffe.layers.base import REGISTRY, Layer

# The commonest first, since a net loads them only as far as it needs.
_FAMILIES = (
    "input",
    "convolution",
    "neuron",
    "pooling",
    "inner_product",
    "softmax",
    "normalization",
    "scale",
    "eltwise",
    "arrange",
    "accuracy",
    "data",
    "indexing",
    "loss",
    "python",
    "recurrent",
    "reduction",
    "resample",
    "detection.annotated",
    "detection.box_data",
    "detection.evaluate",
    "detection.losses",
    "detection.mining",
    "detection.output",
    "detection.priors",
    "detection.proposals",
    "detection.regions",
    "detection.yolo",
    "detection.yolo_evaluate",
    "detection.yolo_losses",
    "forks",
    "imported",
)


@functools.cache
def layer_types() -> dict[str, type[Layer]]:
    for family in _FAMILIES:
        importlib.import_module(f"{__name__}.{family}")
    return REGISTRY


def is_known(type_name: str) -> bool:
    for family in _FAMILIES:
        if type_name in REGISTRY:
            break
        importlib.import_module(f"{__name__}.{family}")
    return type_name in REGISTRY


def layer_class(type_name: str) -> type[Layer]:
    if is_known(type_name):
        return REGISTRY[type_name]
    by_lower_case = {name.lower(): name for name in REGISTRY}
    nearest = difflib.get_close_matches(type_name.lower(), by_lower_case, 1, 0.7)
    if fork := fork_with_layer(type_name):
        advice = f"the fork {fork} has it, and recaffe does not. Define it with recaffe.layer"
    elif nearest:
        advice = f"did you mean {by_lower_case[nearest[0]]!r}?"
        if nearest[0] != type_name.lower():
            advice += " If it is a fork's layer, define it with recaffe.layer"
    else:
        advice = "check its spelling, or define it with recaffe.layer"
    raise DefinitionError(f"there is no layer type {type_name!r}; {advice}")
