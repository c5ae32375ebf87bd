"""A .weights file: a header, then every layer's float32 values with no names or sizes."""

import math
import struct

import numpy as np

from recaffe.errors import FileError
from recaffe.formats.caffe.blobs import StoredBlob
from recaffe.formats.caffe.weights import StoredLayer
from recaffe.formats.darknet.model import Array, DarknetModel, Stored
from recaffe.formats.files import PathLike, read_bytes


def read_darknet_weights(path: PathLike, model: DarknetModel) -> list[StoredLayer]:
    """The weights of the layers of `model.definition`."""
    contents = read_bytes(path, "Darknet .weights")
    if len(contents) < 16:
        raise FileError(f"{path}: the file is truncated: it has only {len(contents)} bytes.")
    major, minor = struct.unpack_from("<2I", contents)
    # The first files began with three rates, and had the matrices of [connected] transposed.
    has_no_version = max(major, minor) > 1000
    # From version 0.2, the count of images seen has eight bytes.
    start = 20 if major * 10 + minor >= 2 and not has_no_version else 16
    owners = [part for part in model.stored if part.shapes and not part.shares]
    needed = start + 4 * sum(math.prod(s) for part in owners for s in part.shapes.values())
    # The original Darknet stores no biases for [batchnorm].
    optional = [part.shapes["biases"][0] for part in owners if part.section.kind == "batchnorm"]
    if len(contents) not in (needed, needed - 4 * sum(optional)):
        if has_no_version:
            message = f"this is not a Darknet .weights file, which {model.path} needs"
            raise FileError(f"{path}: {message}.")
        cause = "It is truncated, or belongs" if len(contents) < needed else "It belongs"
        raise FileError(
            f"{path} has {len(contents):,} bytes, but {model.path} needs {needed:,}. {cause} to "
            "another .cfg, perhaps one with a different number of classes."
        )
    values, by_line = np.frombuffer(contents, "<f4", offset=start), {}
    for part in owners:
        lacks_biases = part.section.kind == "batchnorm" and len(contents) < needed
        by_line[part.section.line], values = _take(values, part, lacks_biases, has_no_version)
    types = {layer.name: layer.type for layer in model.definition.layer}
    return [
        StoredLayer(name, types[name], [*map(StoredBlob, weights)])
        for part in model.stored
        for name, weights in part.layers(
            by_line[(part.shares or part.section).line] if part.shapes else {}
        ).items()
    ]


def _take(
    values: Array, part: Stored, lacks_biases: bool, has_no_version: bool
) -> tuple[dict[str, Array], Array]:
    """A section's arrays, and the values after them."""
    arrays = {}
    for key, shape in part.shapes.items():
        if key == "biases" and lacks_biases:
            arrays[key] = np.zeros(shape, np.float32)
        else:
            own, values = np.split(values, [math.prod(shape)])
            arrays[key] = own.reshape(shape)
    kind, is_flipped = part.section.kind, part.section.integer("flipped", 0)
    if (kind == "connected" and has_no_version) or (kind == "convolutional" and is_flipped):
        weights = arrays["weights"]
        arrays["weights"] = weights.reshape(-1, len(weights)).T.reshape(weights.shape)
    return arrays, values
