"""Converting images and their annotations into a database for SSD's AnnotatedData layer."""

import logging
import os
from collections import Counter
from dataclasses import dataclass
from typing import Any

from recaffe.errors import DataError, UsageError
from recaffe.formats.caffe.schema import pb
from recaffe.formats.datasets import annotations
from recaffe.formats.datasets.annotations import Size
from recaffe.formats.datasets.lists import Entry, ImageList, PairList, find_file
from recaffe.formats.files import PathLike
from recaffe.vision import decode
from recaffe.vision.resize import resize
from recaffe.workflows.databases.imageset import Converter, ImageJob, Record, write_images

log = logging.getLogger(__name__)

ANNO_TYPES = ("classification", "detection")
LABEL_TYPES = ("xml", "json", "txt")


class _AnnotationError(UsageError):
    """A bad annotation. Unlike a bad image it ends the conversion, being likely to recur."""


@dataclass(frozen=True)
class AnnotationJob(ImageJob):
    """What to convert, with the further flags of the tool `convert_annoset`."""

    anno_type: str = "classification"
    label_type: str = "xml"
    label_map_file: PathLike | None = None
    check_label: bool = False
    min_dim: int = 0
    max_dim: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.anno_type not in ANNO_TYPES or self.label_type not in LABEL_TYPES:
            raise UsageError(f"anno_type is one of {ANNO_TYPES}, and label_type of {LABEL_TYPES}")


def convert_annoset(
    root: PathLike, list_file: PathLike, database: PathLike, **settings: Any
) -> int:
    """Store listed images with their boxes or labels, and return how many were stored.

    The keywords are the tool's flags, such as `anno_type="detection"` and `label_map_file`.
    """
    job = AnnotationJob(os.fspath(root), list_file, database, **settings)
    if job.anno_type == "detection":
        listing: ImageList = PairList(list_file, job.root, "annotation")
    elif job.label_map_file:
        raise UsageError("--label_map_file is for detection. Pass --anno_type=detection too.")
    else:
        listing = ImageList(list_file, job.root)
    return write_images(listing, _AnnotatingConverter(job))


def _read_labels(job: AnnotationJob) -> dict[str, int]:
    if not job.label_map_file:
        if job.anno_type == "detection" and job.label_type != "txt":
            raise UsageError("Pass --label_map_file, which gives each class name its label.")
        return {}
    items = annotations.read_label_map(job.label_map_file)
    ((name, count),) = Counter(item.name for item in items).most_common(1)
    if job.check_label and count > 1:
        raise DataError(f"{job.label_map_file} has the name {name!r} {count} times.")
    return {item.name: item.label for item in items}


class _AnnotatingConverter(Converter):
    job: AnnotationJob

    def __init__(self, job: AnnotationJob) -> None:
        super().__init__(job)
        self._labels = _read_labels(job)
        self._size, self.decoder = self.decoder.size, decode.Decoder(self.decoder.channels)

    def record(self, entry: Entry, contents: bytes, path: str, decoded: decode.Decoded) -> Record:
        size = decoded.pixels.shape[1:]
        resized = decoded._replace(pixels=resize(decoded.pixels, *self._new_size(size)))
        stored = self.pack(entry, contents, path, resized, resized.pixels.shape[1:] != size)
        record = pb.AnnotatedDatum(datum=pb.Datum.FromString(stored.value))
        # SSD reads the size of an encoded image from here.
        record.datum.channels, record.datum.height, record.datum.width = stored.shape
        if entry.partner:
            annotations.annotate(record, *self._objects(entry.partner, size))
        return stored._replace(value=record.SerializeToString())

    def _new_size(self, size: Size) -> Size:
        least, most = self.job.min_dim, self.job.max_dim
        if least <= 0 and most <= 0:
            return self._size or size
        scale = max(least / min(size), 1)
        if 0 < most < int(scale * max(size)):
            scale = most / max(size)
        if size[0] * size[1] * scale**2 > decode.MAX_PIXELS:
            raise DataError(f"--min_dim would take it beyond {decode.MAX_PIXELS:,} pixels")
        return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)

    def _objects(self, name: str, size: Size) -> tuple[list[annotations.Object], Size]:
        path = find_file(self.job.root, name)
        if path is None:
            if self.job.strict:
                raise _AnnotationError(f"There is no annotation {name} in {self.job.root}.")
            log.warning("There is no annotation %s, so its image gets no objects.", name)
            return [], size
        try:
            objects, stated = annotations.read_annotation(path, self.job.label_type, self._labels)
        except DataError as error:
            raise _AnnotationError(str(error)) from None
        if stated not in (None, size):
            log.warning("%s is for an image of %s, but its image is %s.", path, stated, size)
        height, width = size = stated or size
        for left, top, right, bottom in (entry.box for entry in objects):
            if not (0 <= left < right <= width and 0 <= top < bottom <= height):
                log.warning("%s has a box that is empty or reaches outside its image.", path)
        return objects, size
