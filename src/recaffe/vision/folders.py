"""Finding the pictures in folders."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from recaffe.errors import FileError
from recaffe.formats.files import PathLike, reading
from recaffe.vision.decode import ENCODINGS


def is_image(path: PathLike) -> bool:
    """Whether a file is named as an image."""
    return Path(path).suffix[1:].lower() in ENCODINGS


def image_files(names: Iterable[PathLike]) -> list[str]:
    """The files as named, and in order of name the images at any depth of the folders."""
    files = []
    for name in [os.fspath(path) for path in names]:
        if not os.path.isdir(name):
            files.append(name)
            continue
        inside = _images_in(Path(name))
        if not inside:
            kinds = ", ".join(ENCODINGS)
            raise FileError(
                f"{name}: there is no image in this folder, and there are no images below it. "
                f"Their names end in {kinds}."
            )
        files += inside
    return files


def class_folders(root: PathLike) -> dict[str, list[str]]:
    """The images of each folder in `root` that has any, by the folder's name, in order."""
    with reading(root, "folder of photos"):
        folders = sorted(path for path in Path(root).iterdir() if path.is_dir())
    found = {path.name: _images_in(path) for path in folders if not _is_hidden(path.name)}
    if not any(found.values()):
        raise FileError(
            f"{root} has no folder with images in it. Give each class a folder, as in "
            f"{Path(root, 'cat', '1.jpg')}."
        )
    return {name: files for name, files in found.items() if files}


def _images_in(folder: Path) -> list[str]:
    return [
        str(path)
        for path in sorted(folder.rglob("*"))
        if is_image(path) and not path.is_dir()
        if not any(map(_is_hidden, path.relative_to(folder).parts))
    ]


def _is_hidden(name: str) -> bool:
    # macOS adds the second to the zip files that it makes.
    return name.startswith(".") or name == "__MACOSX"
