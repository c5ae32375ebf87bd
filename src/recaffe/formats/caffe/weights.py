"""Trained weights: a .caffemodel of any version or fork, or the same in HDF5."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from numpy.typing import NDArray

from recaffe.errors import FileError
from recaffe.formats.caffe import binary
from recaffe.formats.caffe import hdf5 as h5
from recaffe.formats.caffe.blobs import StoredBlob, decode_blob, encode_blob
from recaffe.formats.caffe.schema import Message, bvlc, pb
from recaffe.formats.caffe.upgrade import upgrade_net, v0_type_number, v1_type_name
from recaffe.formats.caffe.wire import SIZED, VARINT, Chunks, Field, Reader, WireError, sized
from recaffe.formats.files import PathLike

__all__ = [
    "LayerToSave",
    "StoredBlob",
    "StoredLayer",
    "encode_weights",
    "read_binary_net",
    "read_weights",
    "write_weights",
]

# A layer's definition, its parameters' data, and perhaps their diffs.
LayerToSave: TypeAlias = tuple[Message, Sequence[NDArray[Any]], Sequence[NDArray[Any]] | None]

# The numbers of a layer's name, type and blobs. Forks agree on these, and on little else.
_V0, _V1, _V2 = (1, 2, 50), (4, 5, 6), (1, 2, 7)
_V0_INSIDE_V1, _V1_LAYERS, _V2_LAYERS = 1, 2, 100


@dataclass
class StoredLayer:
    name: str
    type: str  # empty in HDF5, which does not store it
    blobs: list[StoredBlob] = field(default_factory=list)
    # Caffe's HDF5 files leave out the parameters that an earlier layer owns. So for HDF5, this
    # says which of the layer's parameters each blob is. None means all of them, in order.
    positions: list[int] | None = None


def read_weights(path: PathLike) -> list[StoredLayer]:
    """The layers of a weights file. Its contents, not its name, tell the format."""
    if binary.is_hdf5(path, binary.WEIGHTS):
        return _read_hdf5(path)
    with binary.open_message(path, binary.WEIGHTS) as reader:
        versions = {(_V1_LAYERS, SIZED): _V1, (_V2_LAYERS, SIZED): _V2}
        layers = [
            _decode_layer(reader, part, versions[part.tag])
            for part in reader.fields(reader.whole)
            if part.tag in versions
        ]
        if not layers:
            raise WireError("it holds no layers")
        return layers


def read_binary_net(path: PathLike) -> pb.NetParameter:
    """A whole caffemodel, upgraded, settings and all. For the weights alone, use `read_weights`."""
    with binary.open_message(path, binary.WEIGHTS) as reader:
        for _ in reader.fields(reader.whole):
            pass  # Unlike the library, the walk can tell that a file is truncated.
        net = pb.NetParameter.FromString(reader.raw(reader.whole))
        if not (net.layer or net.layers):
            raise WireError("it holds no layers")
    upgrade_net(net, str(path))
    return net


def write_weights(
    path: PathLike, net_name: str, layers: Sequence[LayerToSave], hdf5: bool = False
) -> None:
    """Writes a file that BVLC Caffe reads. Settings that only forks know are left out."""
    binary.write_message(path, encode_weights(path, net_name, layers, hdf5))


def encode_weights(
    path: PathLike, net_name: str, layers: Sequence[LayerToSave], hdf5: bool = False
) -> Chunks:
    """What `write_weights` writes. `path` is for errors."""
    if hdf5:
        return h5.encode_file(lambda file: _fill_hdf5(file, path, layers))
    chunks: Chunks = [bvlc.NetParameter(name=net_name).SerializeToString()]
    for definition, data, diffs in layers:
        plain = bvlc.LayerParameter.FromString(definition.SerializePartialToString())
        plain.DiscardUnknownFields()
        plain.ClearField("blobs")
        layer: Chunks = [plain.SerializePartialToString()]
        for array, diff in zip(data, [None] * len(data) if diffs is None else diffs, strict=True):
            layer += sized(_V2[2], encode_blob(array, diff))
        chunks += sized(_V2_LAYERS, layer)
    return chunks


def _decode_layer(reader: Reader, message: Field, version: tuple[int, int, int]) -> StoredLayer:
    name, kind, blobs = version
    layer = StoredLayer("", "")
    for part in reader.fields(message):
        if part.tag == (name, SIZED):
            layer.name = reader.text(part)
        elif part.tag == (kind, SIZED):
            text = reader.text(part)
            layer.type = v1_type_name(v0_type_number(text)) if version == _V0 else text
        elif part.tag == (kind, VARINT):
            layer.type = v1_type_name(part.value)
        elif part.tag == (_V0_INSIDE_V1, SIZED):
            return _decode_layer(reader, part, _V0)
        elif part.tag == (blobs, SIZED):
            try:
                layer.blobs.append(decode_blob(reader, part))
            except WireError as error:
                raise WireError(f"in layer '{layer.name}', {error}") from None
    return layer


def _read_hdf5(path: PathLike) -> list[StoredLayer]:
    import h5py

    layers = []

    def visit(name: str, group: Any) -> None:
        # A name with slashes, such as GoogLeNet's, makes nested groups.
        if isinstance(group, h5py.Group) and (arrays := h5.read_numbered(group)):
            layers.append(StoredLayer(name, "", [*map(StoredBlob, arrays.values())], [*arrays]))

    with h5.open_file(path, binary.WEIGHTS) as file:
        file["data"].visititems(visit)
    return layers


def _fill_hdf5(file: Any, path: PathLike, layers: Sequence[LayerToSave]) -> None:
    file.create_group("data")
    for definition, data, diffs in layers:
        for top, arrays in (("data", data), ("diff", diffs)):
            if arrays is None or len(arrays) == 0:
                continue
            try:
                if {"", "."} & set(definition.name.split("/")) or "\0" in definition.name:
                    raise ValueError("HDF5 would drop part of the name")
                h5.write_numbered(file.require_group(f"{top}/{definition.name}"), arrays)
            except (OSError, TypeError, ValueError):
                raise FileError(
                    f"{path}: the layer name '{definition.name}' is repeated, or cannot name an"
                    " HDF5 group. Rename the layer, or save in the binary format."
                ) from None
