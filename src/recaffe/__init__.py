"""Caffe, rebuilt in Python. Each name is imported when it is first used."""

import importlib
from typing import TYPE_CHECKING, Any

from recaffe import moved
from recaffe.errors import (
    DataError,
    DefinitionError,
    DeviceError,
    DivergenceError,
    FileError,
    RecaffeError,
    ShapeError,
    UsageError,
)
from recaffe.version import __version__ as __version__

if TYPE_CHECKING:
    from recaffe import ops
    from recaffe.convert.deploy import deploy
    from recaffe.convert.export import export_onnx
    from recaffe.convert.importing import import_onnx, import_torch
    from recaffe.convert.optimize import optimize
    from recaffe.convert.quantize.calibrate import quantize
    from recaffe.formats.datasets.lists import read_lines
    from recaffe.layers.custom import layer
    from recaffe.runtime.model import Model, load
    from recaffe.workflows.databases.annoset import convert_annoset
    from recaffe.workflows.databases.classic_sets import (
        convert_cifar_data,
        convert_mnist_data,
        convert_mnist_siamese_data,
    )
    from recaffe.workflows.databases.features import extract_features
    from recaffe.workflows.databases.image_sizes import get_image_size
    from recaffe.workflows.databases.imageset import convert_imageset
    from recaffe.workflows.databases.mean import compute_image_mean
    from recaffe.workflows.evaluate.evaluation import Evaluation
    from recaffe.workflows.evaluate.run import evaluate
    from recaffe.workflows.finetune.run import finetune
    from recaffe.workflows.self_check.report import SelfCheck, self_check
    from recaffe.workflows.training import Progress, Training, train
    from recaffe.workflows.tune import tune

__all__ = [
    "DataError",
    "DefinitionError",
    "DeviceError",
    "DivergenceError",
    "Evaluation",
    "FileError",
    "Model",
    "Progress",
    "RecaffeError",
    "SelfCheck",
    "ShapeError",
    "Training",
    "UsageError",
    "compute_image_mean",
    "convert_annoset",
    "convert_cifar_data",
    "convert_imageset",
    "convert_mnist_data",
    "convert_mnist_siamese_data",
    "deploy",
    "evaluate",
    "export_onnx",
    "extract_features",
    "finetune",
    "get_image_size",
    "import_onnx",
    "import_torch",
    "layer",
    "load",
    "ops",
    "optimize",
    "quantize",
    "read_lines",
    "self_check",
    "train",
    "tune",
]

_NAMES = {
    "runtime.model": "Model load",
    "workflows.training": "Progress Training train",
    "formats.datasets.lists": "read_lines",
    "workflows.finetune.run": "finetune",
    "workflows.evaluate.run": "evaluate",
    "workflows.evaluate.evaluation": "Evaluation",
    "layers.custom": "layer",
    "convert.deploy": "deploy",
    "convert.export": "export_onnx",
    "convert.importing": "import_onnx import_torch",
    "convert.optimize": "optimize",
    "convert.quantize.calibrate": "quantize",
    "workflows.tune": "tune",
    "workflows.self_check.report": "SelfCheck self_check",
    "workflows.databases.imageset": "convert_imageset",
    "workflows.databases.annoset": "convert_annoset",
    "workflows.databases.image_sizes": "get_image_size",
    "workflows.databases.classic_sets": (
        "convert_cifar_data convert_mnist_data convert_mnist_siamese_data"
    ),
    "workflows.databases.mean": "compute_image_mean",
    "workflows.databases.features": "extract_features",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}

moved.install()


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("recaffe.ops")
    if name not in _HOMES:
        raise AttributeError(f"module 'recaffe' has no attribute {name!r}")
    return getattr(importlib.import_module(f"recaffe.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
