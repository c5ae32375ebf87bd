"""OpenCV's functions that read a model, from files or from their contents."""

from __future__ import annotations

import functools
import logging
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from recaffe.dnn.importers.base import Imported
from recaffe.dnn.importers.caffe import import_caffe
from recaffe.dnn.importers.darknet import import_darknet
from recaffe.dnn.importers.onnx import import_onnx
from recaffe.dnn.net import Net
from recaffe.dnn.opencv import catchable, native
from recaffe.errors import RecaffeError, UsageError
from recaffe.formats.caffe.binary import write_message
from recaffe.formats.caffe.blobs import blob_to_array
from recaffe.formats.caffe.schema import pb
from recaffe.formats.caffe.weights import read_binary_net
from recaffe.formats.files import PathLike
from recaffe.formats.readers import READERS, format_of, is_weights_file

logger = logging.getLogger(__name__)

# A file's name, or its contents.
Source: TypeAlias = PathLike | bytes | bytearray | NDArray[np.uint8]

_IMPORTERS: dict[str, Callable[[PathLike, PathLike | None], Imported]] = {
    "caffe": import_caffe,
    "darknet": import_darknet,
    "onnx": import_onnx,
}


@catchable
def readNet(
    model: PathLike = "",
    config: Source = "",
    framework: Source = "",
    *,
    bufferModel: Source = b"",
    bufferConfig: Source = b"",
) -> Any:
    """A net from its files in either order, or from `(framework, bufferModel, bufferConfig)`.

    A format that recaffe does not read goes to OpenCV, whose own net is then the result.
    """
    if not _is_path(config):
        bufferModel, bufferConfig = config, bufferConfig if _is_path(framework) else framework
    if len(bufferModel) or len(bufferConfig):  # type: ignore[arg-type]
        kind = str(model or framework).lower()
        if kind == "onnx":
            return readNetFromONNX(bufferModel)
        if kind in _IMPORTERS:
            return _read(kind, bufferConfig, bufferModel)
        return _opencv(kind).readNet(kind, *map(_as_array, (bufferModel, bufferConfig)))
    model, config, kind = os.fspath(model), os.fspath(config), str(framework).lower()  # type: ignore[arg-type]
    kind = kind if kind in _IMPORTERS else format_of(model, config) or ""
    if kind == "onnx":
        return readNetFromONNX(model or config)
    if kind not in _IMPORTERS:
        return _opencv(model).readNet(model, config, framework)
    is_first = Path(model).suffix.lower() in READERS[kind].model_suffixes or is_weights_file(config)
    return _read(kind, *((model, config) if is_first or not config else (config, model)))


@catchable
def readNetFromCaffe(
    prototxt: Source = "",
    caffeModel: Source = "",
    *,
    bufferProto: Source | None = None,
    bufferModel: Source | None = None,
) -> Net:
    return _read("caffe", _either(bufferProto, prototxt), _either(bufferModel, caffeModel))


@catchable
def readNetFromDarknet(
    cfgFile: Source = "",
    darknetModel: Source = "",
    *,
    bufferCfg: Source | None = None,
    bufferModel: Source | None = None,
) -> Net:
    return _read("darknet", _either(bufferCfg, cfgFile), _either(bufferModel, darknetModel))


@catchable
def readNetFromONNX(onnxFile: Source = "", *others: Any, **keywords: Any) -> Any:
    """recaffe's net of the model, or OpenCV's own if only that can read it.

    Further arguments, such as OpenCV 5's `engine`, matter only then.
    """
    source = keywords.pop("buffer", onnxFile)
    given = os.fspath(source) if _is_path(source) else _as_array(source)
    in_opencv = functools.partial(_from_opencv, given, *others, **keywords)
    try:
        net = _read("onnx", source, "")
    except RecaffeError as refusal:
        try:
            theirs = in_opencv()
        except Exception:
            raise refusal from None
        logger.warning("OpenCV runs this model, since recaffe cannot: %s", refusal)
        return theirs
    net.in_opencv = in_opencv
    return net


@catchable
def shrinkCaffeModel(src: PathLike, dst: PathLike, layersTypes: Sequence[str] = ()) -> None:
    """Store the weights of these types, by default Convolution and InnerProduct, as fp16.

    recaffe, OpenCV and NVCaffe read the result, but BVLC Caffe does not.
    """
    net = read_binary_net(src)
    for layer in net.layer:
        if layer.type in (layersTypes or ("Convolution", "InnerProduct")):
            for blob in layer.blobs:
                blob.raw_data = blob_to_array(blob).astype("<f2").tobytes()
                blob.raw_data_type = pb.FLOAT16
                blob.ClearField("data")
    write_message(dst, [net.SerializePartialToString()])


def _read(kind: str, model: Source, weights: Source) -> Net:
    reader = READERS[kind]
    with (
        _as_file(model, reader.model_suffixes) as model_path,
        _as_file(weights, reader.weights_suffixes) as weights_path,
    ):
        return Net(_IMPORTERS[kind](model_path, weights_path or None))


def _from_opencv(*args: Any, **kwargs: Any) -> Any:
    return _opencv("the ONNX model").readNetFromONNX(*args, **kwargs)


def _opencv(model: str) -> Any:
    if (module := native()) is None:
        raise UsageError(
            f"{model}: recaffe.dnn reads {', '.join(_IMPORTERS)} models, and tells them by their "
            "files' suffixes. Install OpenCV for other formats"
        )
    return module


def _is_path(source: Source) -> bool:
    return isinstance(source, str | os.PathLike)


def _either(buffer: Source | None, other: Source) -> Source:
    return other if buffer is None else buffer


def _as_array(contents: Any) -> NDArray[np.uint8]:
    return np.frombuffer(bytes(contents), np.uint8)


@contextmanager
def _as_file(source: Source | None, suffixes: Sequence[str]) -> Iterator[PathLike]:
    if isinstance(source, str | os.PathLike):
        yield source
    elif source is None or not len(source):
        yield ""
    else:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "".join(["buffer", *suffixes[:1]]))
            path.write_bytes(bytes(source))
            yield path
