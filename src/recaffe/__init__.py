"""Caffe, rebuilt in Python. Each name is imported when it is first used."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recaffe import ops
    from recaffe.api.model import Model, load
    from recaffe.api.training import Progress, Training, train
    from recaffe.errors import RecaffeError
    from recaffe.layers.custom import layer

__version__ = "0.1.0"
__all__ = ["Model", "Progress", "RecaffeError", "Training", "layer", "load", "ops", "train"]

_HOMES = {
    "Model": "api.model",
    "load": "api.model",
    "Progress": "api.training",
    "Training": "api.training",
    "train": "api.training",
    "RecaffeError": "errors",
    "layer": "layers.custom",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("recaffe.ops")
    if name not in _HOMES:
        raise AttributeError(f"module 'recaffe' has no attribute {name!r}")
    return getattr(importlib.import_module(f"recaffe.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
