"""Small images, databases and IDX files for tests."""

import struct

import numpy as np
from PIL import Image

from recaffe.data import datum
from recaffe.formats.databases import create_database, open_database
from recaffe.vision.decode import Decoder

BACKENDS = ["lmdb", "leveldb"]


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def picture(height=24, width=32, seed=0):
    """A smooth RGB image, on which JPEG decoders nearly agree."""
    return Image.fromarray(noise(3, 3, 3, seed=seed)).resize((width, height), Image.BICUBIC)


def planes(image):
    """A Pillow image as Caffe holds it."""
    return np.asarray(image.convert("RGB")).transpose(2, 0, 1)[::-1]


def write_values(path, values, backend="lmdb"):
    with create_database(path, backend) as writer:
        for index, value in enumerate(values):
            writer.put(b"%08d" % index, value)
    return path


def write_database(path, images, labels=None, backend="lmdb"):
    """Arrays (C, H, W), labelled by their positions unless `labels` are given."""
    labels = range(len(images)) if labels is None else map(int, labels)
    return write_values(path, map(datum.pack_array, images, labels), backend)


def read_database(path):
    """The keys, images and labels, as three lists."""
    keys, values = zip(*open_database(path).items(), strict=True)
    records = [datum.parse(value) for value in values]
    images = [datum.to_array(record, Decoder(None), path) for record in records]
    return [key.decode() for key in keys], images, [record.label for record in records]


def idx_bytes(array):
    return struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()
