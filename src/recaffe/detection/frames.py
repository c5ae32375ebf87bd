"""The pictures of an image file, a folder or a video."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import TypeVar

from recaffe.errors import DataError, FileError, UsageError
from recaffe.formats.files import PathLike, reading
from recaffe.formats.images import ENCODINGS, Decoder, Pixels

Item = TypeVar("Item")


@dataclass(eq=False)
class Frame:
    """One picture, or the `error` that took its place."""

    path: Path
    # Its place in the video or the folder, from 0.
    number: int
    # (height, width, 3), blue first, as OpenCV has it.
    image: Pixels | None
    # Only in a video.
    seconds: float | None = None
    error: str | None = None


@dataclass
class Footage:
    frames: Generator[Frame, None, None]
    # None where a video does not say.
    count: int | None
    # Frames a second; only of a video.
    rate: Fraction | None = None


def is_image(path: PathLike) -> bool:
    return Path(path).suffix[1:].lower() in ENCODINGS


def open_footage(source: PathLike) -> Footage:
    """A folder gives its images, and those of its subfolders, in the order of their names."""
    path = Path(source)
    with reading(source, "input"):
        os.stat(source)
    if path.is_dir():
        files = [
            file
            for file in sorted(path.rglob("*"))
            if is_image(file) and not file.name.startswith(".") and not file.is_dir()
        ]
        if not files:
            raise FileError(f"{path}: there are no images ({', '.join(ENCODINGS)}) in this folder.")
        return Footage(_images(files), len(files))
    if is_image(path):
        return Footage(_images([path]), 1)
    try:
        from recaffe.detection.video import open_video
    except ImportError:
        raise UsageError(
            f'{path} is not named as an image. To read video: pip install "recaffe[video]"'
        ) from None
    return open_video(path)


def _images(paths: list[Path]) -> Generator[Frame, None, None]:
    decoder = Decoder()
    for number, path in enumerate(paths):
        try:
            frame = Frame(path, number, decoder.read(path).transpose(1, 2, 0))
        except (DataError, FileError) as error:
            frame = Frame(path, number, None, error=str(error))
        yield frame


def read_ahead(items: Iterator[Item], depth: int = 3) -> Generator[Item, None, None]:
    """The same items, made on another thread while the caller works on earlier ones."""
    with ThreadPoolExecutor(1, "recaffe-frames") as pool:
        pending = deque(pool.submit(next, items, None) for _ in range(depth))
        while (item := pending.popleft().result()) is not None:
            pending.append(pool.submit(next, items, None))
            yield item
