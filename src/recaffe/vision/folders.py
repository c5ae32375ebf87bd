"""Finding the pictures in folders."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from recaffe.errors import FileError
from recaffe.formats.files import PathLike
from recaffe.vision.decode import ENCODINGS


def is_image(path: PathLike) -> bool:
    """Whether it is named as one."""
    return Path(path).suffix[1:].lower() in ENCODINGS


def image_files(names: Iterable[PathLike]) -> list[str]:
    """The files as named, and in order of name the images at any depth of the folders."""
    files = []
    for name in [os.fspath(path) for path in names]:
        if not os.path.isdir(name):
            files.append(name)
            continue
        inside = [
            str(path)
            for path in sorted(Path(name).rglob("*"))
            if is_image(path) and not path.is_dir()
            if not any(part.startswith(".") for part in path.relative_to(name).parts)
        ]
        if not inside:
            kinds = ", ".join(ENCODINGS)
            raise FileError(
                f"{name}: there is no image in this folder, and there are no images below it. "
                f"Their names end in {kinds}."
            )
        files += inside
    return files
