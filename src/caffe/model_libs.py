"""SSD's helpers for writing nets with `NetSpec`, under its names and with its arguments.

Layers get the names that SSD gives them, so its published weights load. Scripts begin with
`from caffe.model_libs import *`, and count on it for `L`, `P`, `caffe_pb2`, `caffe` and `os` too.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import caffe
from caffe._model_libs.blocks import ConvBNLayer, InceptionTower, ResBody, UnpackVariable
from caffe._model_libs.bodies import ResNet101Body, ResNet152Body, VGGNetBody, ZFNetBody
from caffe._model_libs.inception import InceptionV3Body
from caffe._model_libs.multibox import CreateMultiBoxHead
from caffe.net_spec import layers as L
from caffe.net_spec import params as P
from caffe.proto import caffe_pb2

__all__ = [
    "ConvBNLayer",
    "CreateAnnotatedDataLayer",
    "CreateMultiBoxHead",
    "InceptionTower",
    "InceptionV3Body",
    "L",
    "P",
    "ResBody",
    "ResNet101Body",
    "ResNet152Body",
    "UnpackVariable",
    "VGGNetBody",
    "ZFNetBody",
    "caffe",
    "caffe_pb2",
    "check_if_exist",
    "make_if_not_exist",
    "os",
]


def check_if_exist(path: str) -> bool:
    return os.path.exists(path)


def make_if_not_exist(path: str) -> None:
    os.makedirs(path, exist_ok=True)


def CreateAnnotatedDataLayer(
    source: str,
    batch_size: int = 32,
    backend: int = P.Data.LMDB,
    output_label: bool = True,
    train: bool = True,
    label_map_file: str = "",
    anno_type: int | None = None,
    transform_param: Mapping[str, Any] | None = None,
    batch_sampler: Sequence[dict[str, Any]] = ({},),
) -> Any:
    """The tops of an AnnotatedData layer called "data", for one phase."""
    annotated = {"label_map_file": label_map_file, "batch_sampler": batch_sampler}
    return L.AnnotatedData(
        name="data",
        ntop=2 if output_label else 1,
        include={"phase": caffe.TRAIN if train else caffe.TEST},
        transform_param=dict(transform_param or {}),
        data_param={"source": source, "batch_size": batch_size, "backend": backend},
        annotated_data_param=annotated | ({} if anno_type is None else {"anno_type": anno_type}),
    )
