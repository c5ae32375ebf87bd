"""What the numbers of one YOLO output mean."""

from typing import NamedTuple


class YoloHead(NamedTuple):
    """How to decode one YOLO output.

    Each cell has, for each anchor: x, y, width, height, objectness, and a value a class.
    """

    # (width, height), in the input's pixels, or with `in_cells` in the grid's cells.
    anchors: tuple[tuple[float, float], ...]
    classes: int
    in_cells: bool = False
    # YOLOv2's classes exclude each other.
    softmax: bool = False
    # YOLOv4's centres reach a little beyond their cell.
    scale_xy: float = 1.0
    # Scaled-YOLOv4: the net has applied the sigmoids, and a side is anchor * (2 * value)^2.
    activated: bool = False
    # Gaussian YOLO: each coordinate is followed by its uncertainty, which lowers the scores.
    gaussian: bool = False

    @property
    def first_class(self) -> int:
        """Where an anchor's classes begin. Its objectness is just before them."""
        return 9 if self.gaussian else 5

    @property
    def channels(self) -> int:
        return len(self.anchors) * (self.first_class + self.classes)

    def mismatch(self, channels: int) -> str:
        """What to say of an output with this other number of channels."""
        count, first = len(self.anchors), self.first_class
        fitting, rest = divmod(channels, count)
        fix = f"; {fitting - first} classes would fit" if fitting > first and not rest else ""
        return (
            f"{self.classes} classes and {count} anchors need {count} * ({first} + {self.classes})"
            f" = {self.channels} channels, but the head has {channels}{fix}"
        )
