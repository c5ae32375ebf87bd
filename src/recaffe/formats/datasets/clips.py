"""Lists of video clips, as C3D and temporal segment networks write them."""

import re
from typing import NamedTuple

from recaffe.errors import DataError
from recaffe.formats.datasets.lists import read_lines
from recaffe.formats.files import PathLike


class Clip(NamedTuple):
    # A video file, or a folder of frames.
    name: str
    # The first frame or the number of frames, as the layer reads it.
    number: int
    labels: tuple[int, ...]
    line: int


def read_clips(path: PathLike, number: str | None) -> list[Clip]:
    """Lines of a name, a `number` if that is described, and labels joined by commas."""
    pattern = re.compile(r"(.+?)" + (r"\s+(\d{1,9})" if number else "()") + r"\s+(\d+(?:,\d+)*)")
    clips = []
    for place, line in read_lines(path, "list of clips"):
        if not (match := pattern.fullmatch(line)):
            form = f"a name, {number} and a label" if number else "a name and a label"
            raise DataError(f"{path}:{place}: {line!r} is not {form}.")
        labels = tuple(map(int, match[3].split(",")))
        clips.append(Clip(match[1], int(match[2] or 0), labels, place))
    if not clips:
        raise DataError(f"{path} lists no clips.")
    return clips
