"""Reading and writing video files with PyAV."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from recaffe.detection.frames import Footage, Frame
from recaffe.errors import FileError, UsageError
from recaffe.formats.atomic import atomic_file
from recaffe.vision.clips import bgr_converter, open_container
from recaffe.vision.decode import Pixels

# By extension: FFmpeg's container and codec.
FORMATS = {
    ".mp4": ("mp4", "h264"),
    ".mov": ("mov", "h264"),
    ".mkv": ("matroska", "h264"),
    ".avi": ("avi", "mpeg4"),
    ".webm": ("webm", "libvpx"),
}
_OPTIONS = {"h264": {"preset": "veryfast"}, "libvpx": {"deadline": "realtime"}}
_USUAL_RATE = Fraction(25)


def open_video(path: Path) -> Footage:
    container = open_container(path)
    stream = container.streams.video[0]
    rate = stream.average_rate or stream.guessed_rate or _USUAL_RATE
    return Footage(_frames(path, container), stream.frames or None, rate)


def _frames(path: Path, container: Any) -> Generator[Frame, None, None]:
    numbers, to_bgr = itertools.count(), bgr_converter()

    def failure(seconds: float | None, error: av.FFmpegError) -> Frame:
        number = next(numbers)
        message = f"{path}: frame {number} cannot be read: {error.strerror}."
        return Frame(path, number, None, seconds, message)

    with container:
        try:
            for packet in container.demux(video=0):
                try:
                    pictures = packet.decode()
                except av.FFmpegError as error:
                    known = packet.pts is not None
                    yield failure(float(packet.pts * packet.time_base) if known else None, error)
                    continue
                for picture in pictures:
                    # Phones store sideways pictures, and a note to turn them.
                    image = np.rot90(to_bgr(picture), round(picture.rotation / 90))
                    yield Frame(path, next(numbers), image, picture.time)
        except av.FFmpegError as error:
            yield failure(None, error)


@contextmanager
def video_writer(path: Path, rate: Fraction) -> Iterator[Callable[[Pixels], None]]:
    """Yields `write(image)`. The first image decides the size."""
    if path.suffix.lower() not in FORMATS:
        raise UsageError(f"{path}: a video's name must end in one of {', '.join(FORMATS)}.")
    kind, codec = FORMATS[path.suffix.lower()]
    with ExitStack() as stack:
        temporary = stack.enter_context(atomic_file(path))
        container = stack.enter_context(av.open(str(temporary.absolute()), "w", kind))
        # MPEG-4 counts time in 16 bits.
        rate = rate.limit_denominator(max(1, 65535 // (int(rate) + 1)))
        stream: Any = container.add_stream(codec, rate, _OPTIONS.get(codec))
        numbers = itertools.count()

        def write(image: Pixels) -> None:
            picture = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "bgr24")
            picture.pts = next(numbers)
            if picture.pts == 0:
                # Colour is stored for blocks of two by two.
                stream.height, stream.width = (side + side % 2 for side in image.shape[:2])
                stream.pix_fmt = "yuv420p"
                stream.bit_rate = int(stream.height * stream.width * rate / 4)
            container.mux(stream.encode(picture))

        try:
            yield write
            container.mux(stream.encode())
        except av.FFmpegError as error:
            raise FileError(f"{path}: cannot write the video: {error.strerror}.") from None
