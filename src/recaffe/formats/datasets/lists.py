"""Text files with one thing a line: images and their labels, class names, HDF5 files."""

import logging
import os
import re
from array import array
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import NamedTuple
from unicodedata import normalize

from recaffe.errors import DataError, FileError
from recaffe.formats.files import ENCODINGS, PathLike, read_text

log = logging.getLogger(__name__)

_LINE = re.compile(r"([^\r\n]*)(?:\r*\n|\r|$)")
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_EXTENSION = r"\.[A-Za-z]\w{1,3}"
_IMAGE_EXTENSION = r"\.(?:jpe?g|png|bmp|tiff?|webp|p[bgp]m|jp2|gif)"
_ENDS_AS_IMAGE = re.compile(rf"{_IMAGE_EXTENSION}$", re.IGNORECASE)
_PAIR = re.compile(rf"(.*?{_IMAGE_EXTENSION})\s+(.+)", re.IGNORECASE)
_SEVERAL_LABELS = re.compile(rf"{_EXTENSION}\s+{_NUMBER}(?:[\s,;]+{_NUMBER})+$")
_COMMA_SEPARATED = re.compile(rf"{_EXTENSION}[\"']?\s*[,;]\s*[\"']?\w+[\"']?$")


def read_lines(path: PathLike, what: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, stripped, with their numbers."""
    text = read_text(path, what)
    if "\0" in text:
        raise FileError(f"{path}: this is not text, so not a {what}. Save it as UTF-8.")
    for number, match in enumerate(_LINE.finditer(text), 1):
        # Joined files have a byte-order mark in the middle, and DOS ends a file with Ctrl-Z.
        if line := match[1].strip("\ufeff\x1a").strip():
            yield number, line


def find_file(root: str, name: str) -> str | None:
    """The path of a listed file, or None.

    Caffe puts `root` before `name` with nothing between. Other spellings are tried after that.
    """
    if os.path.isfile(root + name):
        return root + name
    paths = (path for name in _spellings(name) for path in (root + name, os.path.join(root, name)))
    return next(filter(os.path.isfile, paths), None)


def _spellings(name: str) -> Iterator[str]:
    yield name
    yield name.replace("\\", "/")
    # To Caffe a name is bytes, so files may be named in the list's encoding, not the system's.
    # macOS lists a letter and its accent apart, and a copy of the file may have them joined.
    forms = [] if name.isascii() else [name, *(normalize(form, name) for form in ("NFC", "NFD"))]
    for form, encoding in product(dict.fromkeys(forms), ENCODINGS):
        with suppress(UnicodeError):
            yield os.fsdecode(form.encode(encoding))


def read_labels(path: PathLike) -> list[str]:
    """Class names, one a line. A blank line between two is a class without a name."""
    names = dict(read_lines(path, "label file"))
    if not names:
        raise FileError(f"{path}: the label file is empty. Give one class name a line.")
    return [names.get(number, "") for number in range(min(names), max(names) + 1)]


class Entry(NamedTuple):
    name: str
    label: int
    line: int
    # The file that describes the image, in a list of pairs.
    partner: str = ""


class ImageList:
    """Lines of `name label`. Names may hold spaces. Lists run to millions, so it is packed."""

    def __init__(self, path: PathLike, root: str = "") -> None:
        self.path, self.root = path, root
        self.labels = array("i")
        self._lines = array("I")
        self._names = bytearray()
        self._name_ends = array("q", [0])
        unlabelled, first_unlabelled = 0, 0
        for number, line in read_lines(path, "list of images"):
            name, label = _split(line, f"{path}:{number}")
            if label is None:
                unlabelled += 1
                first_unlabelled = first_unlabelled or number
            self.labels.append(label or 0)
            self._lines.append(number)
            self._names += name.encode()
            self._name_ends.append(len(self._names))
        if not self.labels:
            raise DataError(f"{path} lists no images. Each line is a file name, a space, a label.")
        if unlabelled:
            log.warning(
                "%s:%d: no label, on %d of %d lines. Those images all get label 0.",
                *(path, first_unlabelled, unlabelled, len(self)),
            )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Entry:
        name = self._names[self._name_ends[index] : self._name_ends[index + 1]].decode()
        return Entry(name, self.labels[index], self._lines[index])

    def find(self, entry: Entry) -> str | None:
        return find_file(self.root, entry.name)

    def describe(self, entry: Entry) -> str:
        return (
            f"{self.path}:{entry.line}: {self.find(entry) or os.path.join(self.root, entry.name)}"
        )

    def is_sorted_by_class(self) -> bool:
        """Whether several classes each come in one run, so that batches hold one class each."""
        runs = 1 + sum(map(int.__ne__, self.labels, self.labels[1:]))
        return 1 < runs == len(set(self.labels)) <= len(self) // 2


class PairList(ImageList):
    """Lines of `image partner`, where the partner is a file of `what`. Names may hold spaces."""

    def __init__(self, path: PathLike, root: str, what: str) -> None:
        self.path, self.root = path, root
        self._entries = []
        for number, line in read_lines(path, "list of images"):
            match = _PAIR.fullmatch(line)
            names = match.groups() if match else line.split()
            if len(names) != 2:
                raise DataError(f"{path}:{number}: {line!r} is not an image and its {what}.")
            self._entries.append(Entry(names[0], -1, number, names[1]))
        if not self._entries:
            raise DataError(f"{path} lists no images. Each line is an image, a space, its {what}.")
        self.labels = array("i", [-1]) * len(self._entries)

    def __getitem__(self, index: int) -> Entry:
        return self._entries[index]


def _split(line: str, place: str) -> tuple[str, int | None]:
    *name, word = line.rsplit(None, 1)
    if name and word.isdecimal() and len(word) < 10 and name[0][-1].isalpha():
        return name[0], int(word)  # The usual line, which none of the patterns below can match.
    if _SEVERAL_LABELS.search(line):
        raise DataError(
            f"{place}: several labels in {line!r}, but a record holds one. For several, use an "
            "HDF5Data layer, or a second database and Data layer for the labels."
        )
    if _COMMA_SEPARATED.search(line):
        raise DataError(f"{place}: in {line!r}, separate the name and label by a space alone.")
    if not name or _ENDS_AS_IMAGE.search(word):
        return line, None
    if not re.fullmatch(_NUMBER, word) or not float(word).is_integer():
        raise DataError(
            f"{place}: the label {word!r} is not a whole number. Number the classes from 0; "
            "for real-valued targets, use an HDF5Data layer."
        )
    if abs(float(word)) >= 2**31:
        raise DataError(f"{place}: the label {word} does not fit in 32 bits.")
    return name[0], int(float(word))
