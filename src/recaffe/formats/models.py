"""A model's two files, which are Caffe's, or else Darknet's .cfg and .weights."""

from pathlib import Path

from recaffe.errors import FileError
from recaffe.formats.files import PathLike
from recaffe.formats.prototxt import read_net
from recaffe.formats.schema import pb
from recaffe.formats.weights import StoredLayer, read_weights


def is_darknet(model: PathLike) -> bool:
    return Path(model).suffix.lower() == ".cfg"


def read_definition(model: PathLike) -> pb.NetParameter:
    if not is_darknet(model):
        return read_net(model)
    from recaffe.formats.darknet import read_darknet

    return read_darknet(model).definition


def read_weights_of(model: PathLike, weights: PathLike) -> list[StoredLayer]:
    """Darknet's have no names or shapes, so need their .cfg. Saved again, they are Caffe's."""
    suffix = Path(weights).suffix.lower()
    if is_darknet(model) and suffix not in (".caffemodel", ".h5"):
        from recaffe.formats.darknet import read_darknet, read_darknet_weights

        return read_darknet_weights(weights, read_darknet(model))
    try:
        return read_weights(weights)
    except FileError as error:
        if suffix != ".weights" or not Path(weights).is_file():
            raise
        raise FileError(f"{error} If it is Darknet's, give its .cfg in place of {model}.") from None
