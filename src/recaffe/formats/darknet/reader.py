"""The reader of Darknet's models."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from recaffe.formats.caffe.weights import StoredLayer
from recaffe.formats.darknet.convert import read_darknet
from recaffe.formats.darknet.model import DarknetModel
from recaffe.formats.darknet.weights import read_darknet_weights
from recaffe.formats.files import PathLike
from recaffe.formats.model_file import ImageSettings, ModelFile


@dataclass(frozen=True, eq=False, kw_only=True)
class DarknetFile(ModelFile):
    darknet: DarknetModel

    def read_weights(self, path: PathLike) -> list[StoredLayer]:
        """Read Darknet's weights, or Caffe's if they have been saved again.

        A .weights file has no names or shapes, so needs its .cfg.
        """
        if Path(path).suffix.lower() in (".caffemodel", ".h5"):
            return super().read_weights(path)
        return read_darknet_weights(path, self.darknet)


def read_model(path: str, *, as_opencv: bool = False) -> DarknetFile:
    model = read_darknet(path, as_opencv=as_opencv)
    images = ImageSettings(letterbox=model.letterbox, rgb=True, scale=1 / 255)
    return DarknetFile(path, model.definition, images, darknet=model)
