"""The name of pycaffe's compiled module, through which scripts reach `Blob` and the like."""

from typing import Any

import caffe
from caffe._solver import Solver
from caffe.pycaffe import Blob
from recaffe.layers.python import BlobVec

__all__ = ["Blob", "BlobVec", "Solver"]


def __getattr__(name: str) -> Any:
    if name not in (*caffe.__all__, "__version__"):
        raise AttributeError(f"module 'caffe._caffe' has no attribute {name!r}")
    return getattr(caffe, name)
