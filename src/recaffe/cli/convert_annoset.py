"""Convert images and their annotations into a database for SSD's AnnotatedData layer.

With --anno_type=detection, each line of LIST is an image and its annotation, both under ROOT:
`JPEGImages/000012.jpg Annotations/000012.xml`. Otherwise it is an image and a label.
"""

import argparse
import logging
from collections import Counter

from recaffe.cli import convert_imageset
from recaffe.cli.convert_imageset import Converter, Record
from recaffe.cli.flags import Parser
from recaffe.errors import DataError, UsageError
from recaffe.formats import annotations, images
from recaffe.formats.annotations import Size
from recaffe.formats.lists import Entry, ImageList, PairList, find_file
from recaffe.formats.resize import resize
from recaffe.formats.schema import pb

log = logging.getLogger(__name__)


class _AnnotationError(UsageError):
    """Ends the conversion, where a bad image is only skipped: it is likely to recur."""


def add_flags(parser: Parser) -> None:
    convert_imageset.add_flags(parser)
    parser.add_argument(
        "--anno_type",
        choices=["classification", "detection"],
        default="classification",
        help="what follows each image in the list: a label, or an annotation file",
    )
    parser.add_argument(
        "--label_type",
        choices=["xml", "json", "txt"],
        default="xml",
        help="Pascal VOC, one COCO image, or lines of label xmin ymin xmax ymax",
    )
    parser.add_argument("--label_map_file", metavar="FILE", help="the classes' names and labels")
    parser.add_switch("check_label", "fail if the label map has a name twice")
    for flag, effect in (("min_dim", "enlarge the shorter"), ("max_dim", "shrink the longer")):
        parser.add_argument(
            f"--{flag}", type=int, default=0, metavar="N", help=f"{effect} side to this"
        )


def run(flags: argparse.Namespace) -> None:
    if flags.anno_type == "detection":
        listing: ImageList = PairList(flags.list, flags.root, "annotation")
    elif flags.label_map_file:
        raise UsageError("--label_map_file is for detection. Pass --anno_type=detection too.")
    else:
        listing = ImageList(flags.list, flags.root)
    convert_imageset.convert(flags, listing, _AnnotatingConverter(flags))


def _read_labels(flags: argparse.Namespace) -> dict[str, int]:
    if not flags.label_map_file:
        if flags.anno_type == "detection" and flags.label_type != "txt":
            raise UsageError("Pass --label_map_file, which gives each class name its label.")
        return {}
    items = annotations.read_label_map(flags.label_map_file)
    ((name, count),) = Counter(item.name for item in items).most_common(1)
    if flags.check_label and count > 1:
        raise DataError(f"{flags.label_map_file} has the name {name!r} {count} times.")
    return {item.name: item.label for item in items}


class _AnnotatingConverter(Converter):
    def __init__(self, flags: argparse.Namespace) -> None:
        super().__init__(flags)
        self._labels = _read_labels(flags)
        self._size, self.decoder = self.decoder.size, images.Decoder(self.decoder.channels)

    def record(self, entry: Entry, contents: bytes, path: str) -> Record:
        decoded = self.decoder.decode_fully(contents, path)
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
        least, most = self.flags.min_dim, self.flags.max_dim
        if least <= 0 and most <= 0:
            return self._size or size
        scale = max(least / min(size), 1)
        if 0 < most < int(scale * max(size)):
            scale = most / max(size)
        if size[0] * size[1] * scale**2 > images.MAX_PIXELS:
            raise DataError(f"--min_dim would take it beyond {images.MAX_PIXELS:,} pixels")
        return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)

    def _objects(self, name: str, size: Size) -> tuple[list[annotations.Object], Size]:
        path = find_file(self.flags.root, name)
        if path is None:
            if self.flags.strict:
                raise _AnnotationError(f"There is no annotation {name} in {self.flags.root}.")
            log.warning("There is no annotation %s, so its image gets no objects.", name)
            return [], size
        try:
            objects, stated = annotations.read_annotation(path, self.flags.label_type, self._labels)
        except DataError as error:
            raise _AnnotationError(str(error)) from None
        if stated not in (None, size):
            log.warning("%s is for an image of %s, but its image is %s.", path, stated, size)
        height, width = size = stated or size
        for left, top, right, bottom in (entry.box for entry in objects):
            if not (0 <= left < right <= width and 0 <= top < bottom <= height):
                log.warning("%s has a box that is empty or reaches outside its image.", path)
        return objects, size
