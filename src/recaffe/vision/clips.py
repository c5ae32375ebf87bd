"""Reading chosen frames of a video file."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from recaffe.errors import DataError, FileError, UsageError
from recaffe.vision.decode import Pixels


def open_container(path: Path) -> Any:
    """A PyAV container that has a video stream."""
    try:
        import av
    except ImportError:
        raise UsageError(f'{path}: to read video, pip install "recaffe[video]"') from None
    try:
        # An absolute path is never taken for an address, and a playlist may name only files.
        container = av.open(
            str(path.absolute()), options={"protocol_whitelist": "file"}, metadata_errors="ignore"
        )
    except av.FFmpegError as error:
        raise FileError(f"{path}: this is not a readable video: {error.strerror}.") from None
    if not container.streams.video:
        container.close()
        raise FileError(f"{path}: there is no video in this file.")
    return container


def bgr_converter() -> Callable[[Any], Pixels]:
    """A function from a PyAV frame to its pixels, as (height, width, 3) and blue first.

    PyAV's own converter lives as long as the calling thread. A forked child would free it, and
    wait for ever for FFmpeg's threads, which the child does not have.
    """
    from av.video.reformatter import VideoReformatter

    reformatter: Any = VideoReformatter()
    return lambda frame: reformatter.reformat(frame, format="bgr24").to_ndarray()


def count_frames(path: Path) -> int:
    with _reading(path) as container:
        stated: int = container.streams.video[0].frames
        return stated or sum(packet.size > 0 for packet in container.demux(video=0))


def read_frames(path: Path, numbers: Sequence[int]) -> list[Pixels]:
    """The frames with these rising numbers, from 0, each (3, height, width) and blue first."""
    with _reading(path) as container:
        pictures = enumerate(islice(container.decode(video=0), numbers[-1] + 1))
        to_bgr = bgr_converter()
        frames = [to_bgr(each) for number, each in pictures if number in numbers]
    if len(frames) < len(numbers):
        raise DataError(f"{path} ends before frame {numbers[-1]}, counting from 0")
    return [frame.transpose(2, 0, 1) for frame in frames]


@contextmanager
def _reading(path: Path) -> Iterator[Any]:
    with open_container(path) as container:
        import av

        try:
            yield container
        except av.FFmpegError as error:
            raise DataError(f"{path} is damaged: {error.strerror}") from None
