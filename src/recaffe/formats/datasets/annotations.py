"""The files that describe a detection set: label maps, image sizes, and each image's objects."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple
from xml.etree import ElementTree

from recaffe.errors import DataError, FileError
from recaffe.formats.caffe.prototxt import read_text_message
from recaffe.formats.caffe.schema import Message, pb
from recaffe.formats.datasets.lists import read_lines
from recaffe.formats.files import PathLike, read_text

Size = tuple[int, int]


class Object(NamedTuple):
    label: int
    # Left, top, right and bottom, in pixels.
    box: tuple[float, ...]
    difficult: bool = False


class Annotation(NamedTuple):
    objects: list[Object]
    # The height and width that the file says its image has.
    size: Size | None = None


def read_label_map(path: PathLike) -> list[Message]:
    """The items of a LabelMap, each with a `name`, a `label` and perhaps a `display_name`."""
    items = list(read_text_message(path, pb.LabelMap()).item)
    if not items or not all(item.HasField("name") and item.HasField("label") for item in items):
        raise FileError(f'{path}: each class needs a line such as item {{ name: "cat" label: 1 }}.')
    return items


def read_name_sizes(path: PathLike) -> list[tuple[str, Size]]:
    """Lines of `name height width`."""
    entries = []
    for number, line in read_lines(path, "list of image sizes"):
        name, *sides = line.rsplit(None, 2)
        if len(sides) != 2 or not all(side.isdecimal() and int(side) for side in sides):
            raise DataError(f"{path}:{number}: {line!r} is not a name, a height and a width.")
        entries.append((name, (int(sides[0]), int(sides[1]))))
    if not entries:
        raise DataError(f"{path} lists no images. Each line is a name, a height and a width.")
    return entries


def read_annotation(path: PathLike, kind: str, labels: Mapping[str, int]) -> Annotation:
    """Pascal VOC's `xml`, SSD's `json` of one COCO image, or `txt` lines of a label and a box."""
    try:
        if kind == "txt":
            return Annotation(list(_text_objects(path)))
        text = read_text(path, "annotation").lstrip("\ufeff \t\r\n")
        return (_read_xml if kind == "xml" else _read_json)(text, labels)
    except (ElementTree.ParseError, json.JSONDecodeError) as error:
        raise DataError(
            f"{path}: it is not {kind.upper()} ({error}); check --label_type."
        ) from None
    except ValueError as error:
        raise DataError(f"{path}: {error}.") from None


def _read_xml(text: str, labels: Mapping[str, int]) -> Annotation:
    root = ElementTree.fromstring(text)
    if root.tag != "annotation":
        raise ValueError(f"it holds <{root.tag}>, where Pascal VOC has <annotation>")
    objects = [
        Object(
            _label(entry.findtext("name", ""), labels),
            _box(entry.findtext(f"bndbox/{side}") for side in ("xmin", "ymin", "xmax", "ymax")),
            entry.findtext("difficult", "").strip() == "1",
        )
        for entry in root.findall("object")
    ]
    return Annotation(objects, _size(root.findtext("size/height"), root.findtext("size/width")))


def _read_json(text: str, labels: Mapping[str, int]) -> Annotation:
    document, objects = json.loads(text), []
    try:
        for entry in document["annotation"]:
            left, top, width, height = _box(entry["bbox"])
            label, box = (
                _label(entry["category_id"], labels),
                (left, top, left + width, top + height),
            )
            objects.append(Object(label, box, bool(entry.get("iscrowd"))))
        image = document.get("image", {})
        return Annotation(objects, _size(image.get("height"), image.get("width")))
    except (AttributeError, KeyError, TypeError):
        raise ValueError(
            'it needs an "annotation" list, each with "category_id" and "bbox"'
        ) from None


def _text_objects(path: PathLike) -> Iterator[Object]:
    for number, line in read_lines(path, "annotation"):
        label, *box = line.split()
        if not label.isdecimal() or int(label) >= 2**31 or len(box) != 4:
            raise ValueError(f"line {number} is not a label, xmin, ymin, xmax and ymax")
        yield Object(int(label), _box(box))


def _label(name: object, labels: Mapping[str, int]) -> int:
    name = str(name).strip()
    if name not in labels:
        raise ValueError(f"the class {name!r} is not in the label map; add it, or fix its spelling")
    return labels[name]


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan


def _box(values: Iterable[Any]) -> tuple[float, ...]:
    given = list(values)
    box = tuple(map(_number, given))
    if len(box) != 4 or not all(map(math.isfinite, box)):
        raise ValueError(f"a box must be four numbers, not {given}")
    return box


def _size(height: Any, width: Any) -> Size | None:
    """Labelling tools write 0, or nothing, for an image that they could not open."""
    sides = _number(height), _number(width)
    return (int(sides[0]), int(sides[1])) if all(1 <= side < math.inf for side in sides) else None


def annotate(record: Message, objects: Iterable[Object], size: Size) -> None:
    """Give an AnnotatedDatum these objects, grouped by class and in fractions of `size`."""
    record.type = record.BBOX
    groups: dict[int, Message] = {}
    counts: Counter[int] = Counter()
    for label, box, difficult in objects:
        if label not in groups:
            groups[label] = record.annotation_group.add(group_label=label)
        left, top, right, bottom = (x / side for x, side in zip(box, size[::-1] * 2, strict=True))
        bbox = pb.NormalizedBBox(xmin=left, ymin=top, xmax=right, ymax=bottom, difficult=difficult)
        groups[label].annotation.add(instance_id=counts[label], bbox=bbox)
        counts[label] += 1
