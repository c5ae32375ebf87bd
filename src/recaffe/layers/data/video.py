"""VideoData, as C3D and temporal segment networks (TSN) each have it."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from recaffe.data.datum import describe_shape
from recaffe.data.records import RecordLoader
from recaffe.data.source import Batch, Loader
from recaffe.errors import DataError, DefinitionError, FileError, ShapeError
from recaffe.formats.caffe.blobs import read_blob
from recaffe.formats.caffe.schema import Message
from recaffe.formats.datasets.clips import Clip, read_clips
from recaffe.formats.files import locate
from recaffe.graph.ops import Shape
from recaffe.layers.base import Call, Tops, Weight, register
from recaffe.layers.data.source import SourceLayer
from recaffe.layers.data.transform import size_setting
from recaffe.vision.boxes import Floats
from recaffe.vision.clips import count_frames, read_frames
from recaffe.vision.crops import Crop, choose_crop
from recaffe.vision.decode import Decoder, Pixels
from recaffe.vision.normalize import normalize
from recaffe.vision.resize import resize

_TSN_SETTINGS = ("num_segments", "modality", "name_pattern", "grayscale")
_TSN_TRANSFORMS = "fix_crop more_fix_crop multi_scale scale_ratios max_distort is_flow"
_SCALE_RATIOS = (1.0, 0.875, 0.75, 0.66)
# Where `fix_crop` puts a crop, in quarters of the slack down and across.
_CORNERS = [(0, 0), (0, 4), (4, 0), (4, 4), (2, 2)]
_BETWEEN = [(0, 2), (4, 2), (2, 0), (2, 4), (1, 1), (1, 3), (3, 1), (3, 3)]


@register("VideoData", replaceable=True)
class VideoData(SourceLayer):
    """C3D's clips (N, 3, new_length, H, W) and labels (N), from video files or folders of frames.

    With `num_segments`, `modality` or `name_pattern` it is TSN's: `new_length` frames from each
    segment of a folder, joined along the channels, and labels (N, 1, 1, 1). A frame of FLOW is
    two channels, x and y.
    """

    top_count = (1, 2)
    settings_field = "video_data_param"
    fork_fields = tuple(f"transform_param.{name}" for name in _TSN_TRANSFORMS.split())

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        if any(map(self.definition.video_data_param.HasField, ("video_type", "video_file"))):
            raise DefinitionError(
                "SSD's VideoData, which plays a camera or a file, is not supported; run the deploy "
                "definition with `recaffe detect`"
            )
        return super().setup(shapes)

    def open(self, path: Path, settings: Message) -> Loader:
        transform, root = self.definition.transform_param, self.root_folder(settings)
        self._is_tsn = any(map(settings.HasField, _TSN_SETTINGS))
        self._length = settings.new_length or int(self._is_tsn)
        counts = self._length, settings.num_segments, settings.sampling_rate
        if not all(counts) or not settings.max_sampling_rate:
            raise DefinitionError("new_length, num_segments and sampling_rate must be 1 or more")
        if transform.resize_height or not all(0 < ratio <= 1 for ratio in transform.scale_ratios):
            raise DefinitionError("resize with new_height; and give scale_ratios from 0 to 1")
        self._is_flow = self._is_tsn and settings.modality == settings.FLOW
        is_grey = self._is_flow or settings.grayscale or not settings.is_color
        size = size_setting(settings, "new_height", "new_width")
        self._decoder = Decoder(1 if is_grey else 3, size)
        self._mean_clip = self._read_mean_clip()
        clips = read_clips(path, self._second_column())

        def describe(index: int) -> str:
            return f"{path}:{clips[index].line}: {clips[index].name}"

        def prepare(index: int, random: np.random.Generator) -> Batch:
            clip = clips[index]
            place = root + clip.name
            place = place if os.path.exists(place) else os.path.join(root, clip.name)
            try:
                frames = (self._segments if self._is_tsn else self._run)(place, clip, random)
                return self._cropped(frames, random), self._labels(clip)
            except (DataError, FileError) as error:
                raise DataError(f"{describe(index)}: {str(error).rstrip('.')}.") from None

        advice = "Give new_height and new_width, or a crop_size."
        loader = RecordLoader(len(clips), prepare, describe, settings.shuffle, advice)
        if transform.mean_value and loader.shape[0] % len(transform.mean_value):
            raise DefinitionError(f"mean_value must repeat to fill {loader.shape[0]} channels")
        return loader

    def _second_column(self) -> str | None:
        settings = self.definition.video_data_param
        if self._is_tsn or (settings.use_temporal_jitter and settings.use_image):
            return "its number of frames"
        return None if settings.use_temporal_jitter else "its first frame"

    def _read_mean_clip(self) -> Floats | None:
        transform = self.definition.transform_param
        if not transform.mean_file:
            return None
        if transform.mean_value or transform.multi_scale:
            raise DefinitionError("mean_file goes with neither mean_value nor multi_scale")
        mean = read_blob(locate(transform.mean_file, self.context.folder, "mean file"))
        if mean.ndim < 4 or len(mean) != 1:
            raise ShapeError(f"{transform.mean_file} holds {mean.shape}, which is not one clip")
        return mean.reshape(mean.shape[1:])

    def _run(self, place: str, clip: Clip, random: np.random.Generator) -> Pixels:
        """C3D's evenly spaced frames, (C, length, H, W)."""
        settings, start = self.definition.video_data_param, clip.number
        step = settings.sampling_rate
        if settings.use_sampling_rate_jitter:
            step = int(random.integers(settings.max_sampling_rate)) + 1
        if settings.use_temporal_jitter:
            count = clip.number if settings.use_image else count_frames(Path(place))
            if (slack := count - self._length * step) < 0:
                raise DataError(f"it has {count} frames, but a clip spans {self._length * step}")
            # Files of frames are numbered from 1.
            start = int(random.integers(slack + 1)) * self.context.training + settings.use_image
        numbers = range(start, start + self._length * step, step)
        if settings.use_image:
            return self._joined([os.path.join(place, f"{n:06d}.jpg") for n in numbers], axis=1)
        frames, size = np.stack(read_frames(Path(place), numbers), 1), self._decoder.size
        return resize(frames, *size) if size else frames

    def _segments(self, place: str, clip: Clip, random: np.random.Generator) -> Pixels:
        """TSN's frames from each of several equal parts, (channels, H, W)."""
        settings = self.definition.video_data_param
        span, starts = clip.number // settings.num_segments, np.zeros(settings.num_segments, int)
        if (choices := span - self._length + 1) > 0:
            starts += np.arange(len(starts)) * span
            starts += (
                random.integers(choices, size=len(starts))
                if self.context.training
                else choices // 2
            )
        pattern = settings.name_pattern or (
            "flow_%c_%04d.jpg" if self._is_flow else "image_%04d.jpg"
        )
        numbers = (starts[:, None] + np.arange(1, self._length + 1)).ravel().tolist()
        keys = [(axis, n) for n in numbers for axis in "xy"] if self._is_flow else numbers
        try:
            names = [os.path.join(place, pattern % key) for key in keys]
        except (TypeError, ValueError):
            needs = "%c and then %d for FLOW" if self._is_flow else "one %d for RGB"
            raise DefinitionError(f"name_pattern {pattern!r} needs {needs}") from None
        frames = self._joined(names, axis=0)
        return frames.reshape(-1, *frames.shape[2:])

    def _joined(self, names: Sequence[str], axis: int) -> Pixels:
        frames = [self._decoder.read(name) for name in names]
        if len({frame.shape for frame in frames}) > 1:
            raise DataError("its frames differ in size; give new_height and new_width")
        return np.stack(frames, axis)

    def _cropped(self, frames: Pixels, random: np.random.Generator) -> Pixels | Floats:
        transform = self.definition.transform_param
        crop, side = self._window(frames.shape, random), transform.crop_size
        mirrored, crop = crop.mirrored, crop._replace(mirrored=False)
        values = resize(crop(frames), side, side) if side else frames
        if mirrored and transform.is_flow:
            values = values.copy()
            values[::2] = 255 - values[::2]
        if self._mean_clip is not None:
            if self._mean_clip.shape != frames.shape:
                raise DataError(
                    f"it is {describe_shape(frames.shape)}, but the mean in mean_file is "
                    f"{describe_shape(self._mean_clip.shape)}"
                )
            values = values - crop(self._mean_clip)
        return values[..., ::-1] if mirrored else values

    def _window(self, shape: Shape, random: np.random.Generator) -> Crop:
        transform, training = self.definition.transform_param, self.context.training
        side = transform.crop_size
        size = (side, side) if side else None
        if side and training and transform.multi_scale:
            ratios = np.array(transform.scale_ratios or _SCALE_RATIOS, np.float32)
            sides = (ratios * min(shape[-2:])).astype(int).tolist()
            sides = [side if abs(each - side) < 3 else each for each in sides]
            pairs = itertools.product(enumerate(sides), repeat=2)
            sizes = [
                (h, w) for (i, h), (j, w) in pairs if abs(i - j) <= max(transform.max_distort, 0)
            ]
            size = sizes[random.integers(len(sizes))]
        crop = choose_crop(shape, size, random, anywhere=training, mirror=transform.mirror)
        if training and transform.fix_crop:
            places = _CORNERS + _BETWEEN * transform.more_fix_crop
            quarters = np.subtract(shape[-2:], (crop.height, crop.width)) // 4
            top, left = quarters * places[random.integers(len(places))]
            crop = crop._replace(top=top, left=left)
        return crop

    def _labels(self, clip: Clip) -> Floats:
        settings = self.definition.video_data_param
        if settings.use_multiple_label:
            if max(clip.labels) >= settings.num_of_labels:
                raise DataError(f"label {max(clip.labels)} is not below num_of_labels")
            return np.isin(np.arange(settings.num_of_labels), clip.labels).astype(np.float32)
        if len(clip.labels) > 1:
            raise DataError("it has several labels; set use_multiple_label and num_of_labels")
        return np.full((1, 1, 1) if self._is_tsn else (), clip.labels[0], np.float32)

    def forward(self, call: Call) -> Tops:
        transform, (clips, labels), mean = self.definition.transform_param, call.hosted, None
        if transform.mean_value:
            shape = clips.shape[1:2] + (1,) * (clips.ndim - 2)
            mean = call.graph.constant(np.resize(transform.mean_value, shape))
        return [normalize(clips, mean, transform.scale), labels][: len(self.definition.top)]
