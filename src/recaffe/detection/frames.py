"""The pictures of an image file, a folder or a video."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from recaffe.vision.decode import Pixels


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
