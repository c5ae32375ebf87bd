"""The layers. Each is written once, in ops, and never sees a device."""

from __future__ import annotations

import difflib
import functools
import importlib

from recaffe.errors import DefinitionError
from recaffe.formats.caffe.schema import pb
from recaffe.layers.base import REGISTRY, Layer

_FAMILIES = (
    "accuracy",
    "arrange",
    "convolution",
    "data",
    "detection.annotated",
    "detection.evaluate",
    "detection.losses",
    "detection.output",
    "detection.priors",
    "detection.proposals",
    "detection.regions",
    "detection.yolo",
    "eltwise",
    "forks",
    "imported",
    "indexing",
    "inner_product",
    "input",
    "loss",
    "neuron",
    "normalization",
    "pooling",
    "python",
    "recurrent",
    "reduction",
    "resample",
    "scale",
    "softmax",
)


@functools.cache
def layer_types() -> dict[str, type[Layer]]:
    for family in _FAMILIES:
        importlib.import_module(f"{__name__}.{family}")
    return REGISTRY


def layer_class(type_name: str) -> type[Layer]:
    known = layer_types()
    if type_name in known:
        return known[type_name]
    by_lower_case = {name.lower(): name for name in known}
    if type_name.lower() not in by_lower_case and _has_settings_in_a_fork(type_name):
        advice = "a fork of Caffe has it, and recaffe does not. Define it with recaffe.layer"
    elif nearest := difflib.get_close_matches(type_name.lower(), by_lower_case, 1, 0.7):
        advice = f"did you mean {by_lower_case[nearest[0]]!r}?"
    else:
        advice = "check its spelling, or define it with recaffe.layer"
    raise DefinitionError(f"there is no layer type {type_name!r}; {advice}")


def _has_settings_in_a_fork(type_name: str) -> bool:
    from recaffe.formats.caffe.schema import bvlc

    ours, theirs = (set(each.LayerParameter.DESCRIPTOR.fields_by_name) for each in (pb, bvlc))
    return f"{type_name.lower()}param" in {name.replace("_", "") for name in ours - theirs}
