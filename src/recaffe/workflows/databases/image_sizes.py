"""Listing the sizes of images, for the `name_size_file` with which SSD scores and saves boxes."""

import os
from pathlib import PureWindowsPath

from recaffe.errors import DataError
from recaffe.formats.atomic import atomic_file, protect_inputs
from recaffe.formats.datasets.lists import PairList, read_lines
from recaffe.formats.files import PathLike
from recaffe.vision.decode import Decoder


def get_image_size(
    root: PathLike, list_file: PathLike, output: PathLike, name_id_file: PathLike | None = None
) -> int:
    """Write `name height width` for each listed image, and return how many there are.

    The name is the file's, less its folder and ending, or what `name_id_file` gives for that.
    """
    protect_inputs([list_file, name_id_file], output)
    listing, decoder = PairList(list_file, os.fspath(root), "annotation"), Decoder(1)
    ids = None if name_id_file is None else _read_ids(name_id_file)
    lines = []
    for entry in map(listing.__getitem__, range(len(listing))):
        name = PureWindowsPath(entry.name).stem
        if ids is not None and name not in ids:
            raise DataError(f"{listing.describe(entry)}: {name_id_file} has no line for {name!r}.")
        _, height, width = decoder.read(listing.find(entry) or listing.root + entry.name).shape
        lines.append(f"{name if ids is None else ids[name]} {height} {width}\n")
    with atomic_file(output) as temporary:
        temporary.write_text("".join(lines), encoding="utf-8", newline="\n")
    return len(lines)


def _read_ids(path: PathLike) -> dict[str, int]:
    ids = {}
    for number, line in read_lines(path, "list of names and ids"):
        *name, word = line.rsplit(None, 1)
        if not name or not word.isdecimal() or name[0] in ids:
            raise DataError(f"{path}:{number}: {line!r} is not a new name and a whole number.")
        ids[name[0]] = int(word)
    return ids
