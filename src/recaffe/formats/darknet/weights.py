"""A .weights file: a header, then every layer's float32 values with no names or sizes."""

import math
import struct

import numpy as np

from recaffe.errors import FileError
from recaffe.formats.caffe.blobs import StoredBlob
from recaffe.formats.caffe.weights import StoredLayer
from recaffe.formats.darknet.convert import DarknetModel
from recaffe.formats.files import PathLike, read_bytes


def read_darknet_weights(path: PathLike, model: DarknetModel) -> list[StoredLayer]:
    """The weights of the layers of `model.definition`."""
    contents = read_bytes(path, "Darknet .weights")
    if len(contents) < 16:
        raise FileError(f"{path}: the file is truncated: it has only {len(contents)} bytes.")
    major, minor, revision = struct.unpack_from("<3I", contents)
    if max(major, minor, revision) > 1000:
        raise FileError(f"{path}: this is not a Darknet .weights file, which {model.path} needs.")
    # From version 0.2, the count of images seen has eight bytes.
    start = 20 if major * 10 + minor >= 2 else 16
    counts = [math.prod(f.shape) + f.shape[0] * (4 if f.normalized else 1) for f in model.filters]
    needed = start + 4 * sum(counts)
    if len(contents) != needed:
        cause = "It is truncated, or belongs" if len(contents) < needed else "It belongs"
        raise FileError(
            f"{path} has {len(contents):,} bytes, but {model.path} needs {needed:,}. {cause} to "
            "another .cfg, perhaps one with a different number of classes."
        )
    values = np.frombuffer(contents, "<f4", offset=start)
    layers = []
    for (number, shape, normalized), part in zip(
        model.filters, np.split(values, np.cumsum(counts)[:-1]), strict=False
    ):
        vectors, weights = np.split(part, [-math.prod(shape)])
        bias, *rest = map(StoredBlob, vectors.reshape(-1, shape[0]))
        blobs = [StoredBlob(weights.reshape(shape))]
        layers.append(StoredLayer(f"conv_{number}", "Convolution", blobs))
        if normalized:
            scale, mean, variance = rest
            statistics = [mean, variance, StoredBlob(np.ones(1, np.float32))]
            layers.append(StoredLayer(f"bn_{number}/statistics", "BatchNorm", statistics))
            layers.append(StoredLayer(f"bn_{number}", "Scale", [scale, bias]))
        else:
            blobs.append(bias)
    return layers
