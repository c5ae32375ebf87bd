"""Darknet's .cfg and .weights, read as a Caffe net of the same arithmetic."""

from recaffe.formats.darknet.convert import read_darknet
from recaffe.formats.darknet.model import DarknetModel, DarknetOutput
from recaffe.formats.darknet.weights import read_darknet_weights

__all__ = ["DarknetModel", "DarknetOutput", "read_darknet", "read_darknet_weights"]
