"""Find objects in an image, a folder of images or a video, with an SSD or YOLO model.

  recaffe detect yolov3.cfg yolov3.weights street.mp4 --names coco.names --output boxes.mp4
  recaffe detect deploy.prototxt ssd.caffemodel photos --mean 127.5 --scale 0.007843

Each picture gives a line of JSON. Its boxes are [left, top, right, bottom] in pixels. One that
cannot be read gives a line with an "error", and the others go on.
"""

import argparse
import json
import logging
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from recaffe.cli.flags import Parser, numbers
from recaffe.cli.shared import devices, model_files
from recaffe.detection import Detections, Detector, Frame, draw
from recaffe.detection.footage import open_footage
from recaffe.detection.frames import Footage
from recaffe.errors import DataError, UsageError
from recaffe.formats.atomic import atomic_file
from recaffe.vision.decode import Pixels, encode
from recaffe.vision.folders import is_image

log = logging.getLogger(__name__)

QUIET = True
_DETECTOR_FLAGS = "names confidence nms mean scale rgb size letterbox anchors precision"


def size(text: str) -> tuple[int, int]:
    width, _, height = text.lower().partition("x")
    return int(height or width), int(width)


def add_flags(parser: Parser) -> None:
    add = parser.add_argument
    model_files.add_model_and_weights(parser, "a deploy prototxt")
    add("input", type=Path, help="an image, a folder or a video")
    add("--output", type=Path, metavar="PATH", help="the image, folder or video to draw boxes in")
    add("--json", type=Path, metavar="FILE", help="write the lines here, not to standard output")
    add("--names", metavar="FILE", help="the classes: one name a line, or a label map")
    add("--font", metavar="FILE", help="a TrueType font, for names that are not in Latin letters")
    add("--confidence", type=float, default=0.3, help="report only higher scores")
    add("--nms", type=float, help="the most that two boxes overlap (default: the model's, or 0.45)")
    add("--size", type=size, metavar="WxH", help="of the net's input (default: the model's)")
    add("--mean", type=numbers, metavar="A,B,C", help="default: 0 for YOLO, 104,117,123 for SSD")
    add("--scale", type=float, help="applied after the mean (default: 1/255 for YOLO, 1 for SSD)")
    parser.add_switch("rgb", "the net takes red first (default: for YOLO)")
    parser.add_switch("letterbox", "keep the proportions (default: if the .cfg has letter_box=1)")
    parser.set_defaults(rgb=None, letterbox=None)
    add(
        "--anchors",
        type=numbers,
        metavar="A,B,...",
        help="for a prototxt with no output layer: YOLO's anchors, or the sides of SSD's priors",
    )
    devices.add_flags(parser)


def run(flags: argparse.Namespace) -> None:
    model_files.settle_weights(flags, "input")
    _check_targets(flags)
    footage = open_footage(flags.input)
    settings = {name: getattr(flags, name) for name in _DETECTOR_FLAGS.split()}
    detector = Detector(flags.model, flags.weights, device=devices.one_device(flags), **settings)
    pictures = objects = unreadable = 0
    with ExitStack() as stack:
        advance = stack.enter_context(_progress(footage.count))
        lines = sys.stdout
        if flags.json:
            lines = stack.enter_context(stack.enter_context(atomic_file(flags.json)).open("w"))
        save = stack.enter_context(_saver(flags, footage)) if flags.output else None
        artist = stack.enter_context(ThreadPoolExecutor(1, "recaffe-draw"))
        drawing: Future[None] | None = None

        def illustrate(frame: Frame, found: Detections) -> None:
            if save and frame.image is not None:
                save(frame, draw(frame.image, found, detector.names, flags.font))

        started = time.perf_counter()
        for frame, found in stack.enter_context(closing(detector.stream(footage))):
            if frame.error and footage.count == 1:
                raise DataError(frame.error)
            print(json.dumps(_record(frame, found, detector.names)), file=lines, flush=True)
            if frame.error:
                log.warning("%s", frame.error)
                unreadable += 1
            else:
                pictures, objects = pictures + 1, objects + len(found)
            if drawing:
                drawing.result()
            drawing = artist.submit(illustrate, frame, found)
            advance()
        if drawing:
            drawing.result()
        if not pictures:
            raise DataError(f"{flags.input}: none of its pictures could be read.")
    rate = pictures / (time.perf_counter() - started)
    summary = f"{objects} object(s) in {pictures} picture(s), at {rate:.1f} frames a second."
    print("Found", summary, file=sys.stderr)
    if unreadable:
        log.warning("%d picture(s) could not be read.", unreadable)
    elif footage.count and pictures < footage.count:
        log.warning("%s gave %d of the %d frames it lists.", flags.input, pictures, footage.count)
    if not objects:
        log.warning("Nothing scored above --confidence %g.", flags.confidence)


@contextmanager
def _progress(total: int | None) -> Iterator[Callable[[], None]]:
    """Yields what counts a frame. The bar is drawn only on a terminal."""
    columns = BarColumn(), MofNCompleteColumn(), "{task.fields[rate]}", TimeRemainingColumn()
    with Progress(
        *columns,
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        disable=not sys.stderr.isatty(),
    ) as bar:
        task = bar.add_task("Detecting", total=total, rate="")
        yield lambda: bar.update(task, advance=1, rate=f"{bar.tasks[0].speed or 0:.1f} frames/s")


def _check_targets(flags: argparse.Namespace) -> None:
    """Refuse results that would replace what is read, or each other."""
    given = flags.input, flags.model, flags.weights, flags.names, flags.font
    used = [Path(path).resolve() for path in given if path]
    for target in filter(None, (flags.output, flags.json)):
        if target.resolve() in used:
            raise UsageError(f"{target} would be overwritten; choose another name for the result.")
        used.append(target.resolve())
    if flags.output and flags.input.is_dir():
        inner, outer = sorted([used[0], flags.output.resolve()], reverse=True)
        if inner.is_relative_to(outer):
            raise UsageError(f"--output {flags.output} must be a folder apart from {flags.input}.")


def _record(frame: Frame, found: Detections, names: dict[int, str]) -> dict[str, Any]:
    record: dict[str, Any] = {"source": str(frame.path), "frame": frame.number}
    if frame.seconds is not None:
        record["seconds"] = round(frame.seconds, 3)
    if frame.image is None:
        return record | {"error": frame.error}
    rows = zip(found.labels.tolist(), found.scores.tolist(), found.boxes.tolist(), strict=True)
    detections = [
        {
            "label": label,
            "name": names.get(label),
            "score": round(score, 4),
            "box": [round(side, 1) for side in box],
        }
        for label, score, box in rows
    ]
    height, width, _ = frame.image.shape
    return record | {"width": width, "height": height, "detections": detections}


@contextmanager
def _saver(
    flags: argparse.Namespace, footage: Footage
) -> Iterator[Callable[[Frame, Pixels], None]]:
    if footage.rate:
        from recaffe.detection.video import video_writer

        with video_writer(flags.output, footage.rate) as write:
            yield lambda frame, image: write(image)
        return
    if not flags.input.is_dir() and not is_image(flags.output):
        raise UsageError(f"--output {flags.output} must be named as an image, such as boxes.jpg.")

    def save(frame: Frame, image: Pixels) -> None:
        path = flags.output / frame.path.relative_to(flags.input)
        with atomic_file(path) as temporary:
            temporary.write_bytes(encode(image.transpose(2, 0, 1), path.suffix[1:].lower()))

    yield save
