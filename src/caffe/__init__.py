"""pycaffe's names. Each is imported when it is first used."""

import importlib
from typing import TYPE_CHECKING, Any

from recaffe import glog

if TYPE_CHECKING:
    from caffe import coord_map, draw, io, proto
    from caffe._parallel import (
        NCCL,
        has_nccl,
        set_multiprocess,
        set_solver_count,
        set_solver_rank,
        solver_count,
        solver_rank,
    )
    from caffe._process import (
        Timer,
        init_log,
        layer_type_list,
        log,
        set_device,
        set_mode_cpu,
        set_mode_gpu,
        set_random_seed,
    )
    from caffe._solver import (
        AdaDeltaSolver,
        AdaGradSolver,
        AdamSolver,
        NesterovSolver,
        RMSPropSolver,
        SGDSolver,
        get_solver,
    )
    from caffe.classifier import Classifier
    from caffe.detector import Detector
    from caffe.net_spec import NetSpec, layers, params, to_proto
    from caffe.pycaffe import Layer, Net

# The release of Caffe whose interface this is. Ours is `recaffe.__version__`.
__version__ = "1.0.0"
TRAIN, TEST = 0, 1

__all__ = [
    "NCCL",
    "TEST",
    "TRAIN",
    "AdaDeltaSolver",
    "AdaGradSolver",
    "AdamSolver",
    "Classifier",
    "Detector",
    "Layer",
    "NesterovSolver",
    "Net",
    "NetSpec",
    "RMSPropSolver",
    "SGDSolver",
    "Timer",
    "coord_map",
    "draw",
    "get_solver",
    "has_nccl",
    "init_log",
    "io",
    "layer_type_list",
    "layers",
    "log",
    "params",
    "proto",
    "set_device",
    "set_mode_cpu",
    "set_mode_gpu",
    "set_multiprocess",
    "set_random_seed",
    "set_solver_count",
    "set_solver_rank",
    "solver_count",
    "solver_rank",
    "to_proto",
]

_SUBMODULES = "_caffe classifier coord_map detector draw io model_libs net_spec pycaffe"
_HOMES = {
    "pycaffe": "Layer Net",
    "_parallel": "NCCL has_nccl set_multiprocess set_solver_count set_solver_rank solver_count "
    "solver_rank",
    "_process": "Timer init_log layer_type_list log set_device set_mode_cpu set_mode_gpu "
    "set_random_seed",
    "_solver": "AdaDeltaSolver AdaGradSolver AdamSolver NesterovSolver RMSPropSolver SGDSolver "
    "get_solver",
    "classifier": "Classifier",
    "detector": "Detector",
    "net_spec": "NetSpec layers params to_proto",
}


def __getattr__(name: str) -> Any:
    if name == "proto":
        importlib.import_module("caffe.proto.caffe_pb2")
    elif name in _SUBMODULES.split():
        importlib.import_module(f"caffe.{name}")
    for home, names in _HOMES.items():
        if name in names.split():
            globals()[name] = getattr(importlib.import_module(f"caffe.{home}"), name)
    if name not in globals():
        raise AttributeError(f"module 'caffe' has no attribute {name!r}")
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# pycaffe logs to stderr. A program that has set up logging gets the lines its own way instead.
if not glog.LOGGER.hasHandlers():
    glog.start()
