"""Opening an image file, a folder or a video as a sequence of frames."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from recaffe.detection.frames import Footage, Frame
from recaffe.errors import DataError, FileError, UsageError
from recaffe.formats.files import PathLike, reading
from recaffe.vision.decode import Decoder
from recaffe.vision.folders import image_files, is_image

Item = TypeVar("Item")


def open_footage(source: PathLike) -> Footage:
    """A folder gives its images, and those of its subfolders, in the order of their names."""
    path = Path(source)
    with reading(source, "input"):
        os.stat(source)
    if path.is_dir() or is_image(path):
        files = [Path(file) for file in image_files([path])]
        return Footage(_images(files), len(files))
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
