"""DetectionOutput's `save_output_param`: result files for the VOC, COCO and ILSVRC scorers."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from recaffe.errors import DefinitionError, FileError
from recaffe.formats.atomic import atomic_file
from recaffe.formats.caffe.schema import Message
from recaffe.formats.datasets.annotations import read_label_map, read_name_sizes
from recaffe.formats.files import locate
from recaffe.layers.detection.frames import check_resize, to_pixels
from recaffe.vision.box_coding import DETECTION_BOX
from recaffe.vision.boxes import Floats

log = logging.getLogger(__name__)


class _Result(NamedTuple):
    image: str
    label: int
    score: float
    # Left, top, width and height.
    box: list[float]

    def score_and_corners(self) -> str:
        left, top, width, height = map(int, self.box)
        return f"{self.score:g} {left} {top} {left + width} {top + height}"


class ResultFiles:
    """Collects detections, and writes them once `num_test_image` images have been seen."""

    @classmethod
    def open(cls, detection: Message, folder: Path | None) -> ResultFiles | None:
        if not detection.save_output_param.output_directory:
            return None
        try:
            return cls(detection, folder)
        except FileError as error:
            # Published deploy files name the lists on their authors' machines.
            log.warning("%s Detections will not be saved.", error)
            return None

    def __init__(self, detection: Message, folder: Path | None) -> None:
        self._settings = settings = detection.save_output_param
        self._images = read_name_sizes(locate(settings.name_size_file, folder, "name_size_file"))
        items = read_label_map(locate(settings.label_map_file, folder, "label_map_file"))
        names = {item.label: item.name for item in items}
        labels = [n for n in range(detection.num_classes) if n != detection.background_label_id]
        if missing := [label for label in labels if label not in names]:
            raise DefinitionError(f"{settings.label_map_file} has no item with label {missing[0]}")
        self._names = {label: names[label] for label in labels}
        if settings.output_format not in ("VOC", "COCO", "ILSVRC"):
            raise DefinitionError("output_format must be VOC, COCO or ILSVRC")
        if settings.output_format == "VOC" and any({"/", "\\"} & set(n) for n in names.values()):
            raise DefinitionError(f"a name in {settings.label_map_file} cannot be a file's name")
        if settings.HasField("resize_param"):
            check_resize(settings.resize_param)
        if settings.num_test_image > len(self._images):
            raise DefinitionError(
                f"num_test_image is {settings.num_test_image}, but {settings.name_size_file} "
                f"lists {len(self._images)} images"
            )
        self._seen = 0
        self._results: list[_Result] = []

    def add(self, rows: Floats) -> None:
        """The next image's detections."""
        image, size = self._images[self._seen]
        boxes = to_pixels(rows[:, DETECTION_BOX], size, self._settings.resize_param)
        boxes[:, 2:] -= boxes[:, :2]
        for (label, score), box in zip(rows[:, 1:3].tolist(), boxes.round(2).tolist(), strict=True):
            self._results.append(_Result(image, int(label), score, box))
        self._seen += 1
        if self._seen == (self._settings.num_test_image or len(self._images)):
            results, self._results, self._seen = self._results, [], 0
            self._write(results)

    def _write(self, results: list[_Result]) -> None:
        folder = Path(self._settings.output_directory)
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise FileError(f"{folder}: cannot make output_directory: {error.strerror}") from None
        for ending, text in self._texts(results):
            with atomic_file(folder / (self._settings.output_name_prefix + ending)) as path:
                path.write_text(text, encoding="utf-8")

    def _texts(self, results: list[_Result]) -> Iterator[tuple[str, str]]:
        if self._settings.output_format == "ILSVRC":
            yield ".txt", "".join(f"{r.image} {r.label} {r.score_and_corners()}\n" for r in results)
        elif self._settings.output_format == "COCO":
            entries = [
                {
                    "image_id": _number_if_possible(result.image),
                    "category_id": _number_if_possible(self._names[result.label]),
                    "bbox": result.box,
                    "score": result.score,
                }
                for result in results
            ]
            yield ".json", json.dumps(entries) + "\n"
        else:
            lines: dict[int, list[str]] = {label: [] for label in self._names}
            for result in results:
                lines[result.label].append(f"{result.image} {result.score_and_corners()}\n")
            yield from ((f"{name}.txt", "".join(lines[n])) for n, name in self._names.items())


def _number_if_possible(name: str) -> int | str:
    return int(name) if name.isdecimal() else name
