"""A trained net as a function of arrays and pictures."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from recaffe.backends.base import Options
from recaffe.data.threads import map_on_threads
from recaffe.errors import UsageError
from recaffe.formats.files import PathLike
from recaffe.formats.model_file import ImageSettings
from recaffe.graph.ops import Shape
from recaffe.runtime.arguments import (
    are_pictures_on_a_gpu,
    checked_array,
    is_picture,
    is_usual,
    pictures_in,
)
from recaffe.runtime.context import Array, Inputs, Pictures, Results
from recaffe.runtime.deploy import data_layer, deployed
from recaffe.runtime.device_array import DeviceArray, borrowed, is_on_a_gpu
from recaffe.runtime.loaded import LoadedModel
from recaffe.runtime.nets import open_model, open_trained, with_shapes
from recaffe.runtime.preparation import preparation_of, says_how_to_prepare
from recaffe.runtime.streams import Batcher, Group, in_flight
from recaffe.vision.decode import ImageLike
from recaffe.vision.preparation import ImageBatch, Preparation, Prepared


def load(
    model: PathLike,
    weights: PathLike | None = None,
    *,
    device: str | None = None,
    precision: str = "float32",
    outputs: str | Sequence[str] | None = None,
    calibration: PathLike | None = None,
    level: int | None = None,
    stages: Sequence[str] = (),
    threads: int | None = None,
    shape: Sequence[int] | None = None,
    size: int | Sequence[int] | None = None,
    crop: int | Sequence[int] | None = None,
    letterbox: bool | None = None,
    rgb: bool | None = None,
    mean: ArrayLike | PathLike | None = None,
    scale: float | None = None,
    std: ArrayLike | None = None,
    array_order: Literal["bgr", "rgb"] = "bgr",
) -> Model:
    """Load a model of any readable format. A training definition loses its data and losses.

    `outputs` names the blobs to return, by default those that no layer reads. `threads` is the
    most that one call uses. `shape` is that of one record of the data layer, for when its data is
    gone, or of one item of a deploy definition's input.

    The keywords from `size` on say how pictures are prepared, where the model's own files do not
    or should not: resized to `size`, cropped to `crop`, and then (pixel - mean) * scale / std.
    `array_order` is that of the channels in the uint8 arrays that will be passed.
    """
    if array_order not in ("bgr", "rgb"):
        raise UsageError(f"array_order is 'bgr' or 'rgb', not {array_order!r}")
    file, item = open_model(model, level, stages), None if shape is None else tuple(shape)
    settings = ImageSettings(size, crop, letterbox, rgb, mean, scale, std)
    prepare = functools.partial(
        preparation_of, file, settings, stored=item, arrays_are_rgb=array_order == "rgb"
    )
    if data_layer(file.definition) is None:
        predicting = deployed(with_shapes(file, {"": (1, *item)} if item else {}))
    else:
        reshapes = (item or settings.given) and says_how_to_prepare(file)
        predicting = deployed(file, prepare().shape if reshapes else item)
    options = Options(precision, threads=threads)
    net = open_trained(predicting, weights, device=device, options=options, calibration=calibration)
    loaded = Model(
        LoadedModel(net, [outputs] if isinstance(outputs, str) else outputs), prepare, file.labels
    )
    if settings.given:
        loaded.read_images([])  # A wrong setting is reported now, and not at the first picture.
    return loaded


class Model:
    """What `recaffe.load` returns. Any number of threads may call it at the same time."""

    def __init__(
        self,
        loaded: LoadedModel,
        prepare: Callable[[Shape], Preparation],
        labels: Sequence[str] = (),
    ) -> None:
        #: The classes' names, if the model's file gives them.
        self.labels = list(labels)
        self._loaded, self._prepare = loaded, prepare
        self._known_preparation: Preparation | None = None
        self._lock = threading.Lock()
        #: The shape that the definition gives each input, and the outputs' shapes for those.
        self.inputs, self.outputs = dict(loaded.inputs), dict(loaded.outputs)
        self._places = {name: f"{loaded.net.origin}: input {name!r}" for name in self.inputs}
        self._usual = next(iter(self.inputs.values())) if len(self.inputs) == 1 else ()

    def __repr__(self) -> str:
        return self._loaded.net.describe("Model", list(self.outputs))

    def _repr_html_(self) -> str:
        return self._loaded.net._repr_html_()

    @property
    def device(self) -> str:
        return self._loaded.net.backend.name

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        """As `run`, but a single output comes as an array and not in a dict."""
        return _unwrapped(self.run(*arrays, **named))

    def run(self, /, *arrays: Any, **named: Any) -> Results:
        """New arrays of the outputs, for inputs given in order or by name.

        The batch may have any size, and so may the other axes if the layers allow it. A model
        with one input also takes a picture, or a batch of them. Arrays on the model's CUDA device
        are read where they lie, and the outputs then stay there, for `from_dlpack` to take.
        """
        inputs = self._checked(arrays, named)
        return self._loaded.with_context(lambda context: context.run(inputs, self.outputs))

    def stream(
        self, inputs: Iterable[Any], *, batch: int = 1, return_exceptions: bool = False
    ) -> Iterator[Any]:
        """What calling the model on each of `inputs` returns, in order, using every core.

        Only a few are held at a time, so there may be no end to them. An item is anything that a
        call takes, or a dict of the inputs by name. Up to `batch` pictures share one pass. With
        `return_exceptions`, a picture that cannot be read gives its error, and the rest go on.
        """
        if batch < 1:
            raise UsageError(f"batch must be 1 or more, not {batch}")
        batcher = Batcher(self._usual, lambda: self._preparation, batch)
        if self._loaded.net.backend.asynchronous:
            finished = in_flight(map(self._start_group, batcher.uncopied(inputs)))
        else:
            groups = batcher.copied(inputs)
            finished = self._loaded.map(lambda group: self._start_group(group)(), groups)
        for results in finished:
            for result in results:
                if isinstance(result, Exception) and not return_exceptions:
                    raise result
                yield result

    def read_images(self, paths: ImageLike | Iterable[ImageLike]) -> Array:
        """A batch of pictures in any form, prepared as calling the model on them prepares them."""
        preparation = self._preparation
        is_single = is_picture(paths, (0, *preparation.shape))
        pictures: Any = [paths] if is_single else paths
        images = list(map_on_threads(preparation.floats, pictures))
        return np.array(images, np.float32).reshape(-1, *preparation.shape)

    @property
    def _preparation(self) -> Preparation:
        """How pictures are prepared.

        It is found when first needed, since a training definition's data may be gone.
        """
        with self._lock:
            self._known_preparation = self._known_preparation or self._prepare(self._usual)
            return self._known_preparation

    def _checked(self, arrays: Sequence[Any], named: Mapping[str, Any]) -> Inputs | Pictures:
        if len(arrays) == 1 and not named and is_usual(arrays[0], self._usual):
            return dict.fromkeys(self.inputs, arrays[0])
        given, net = {**dict(zip(self.inputs, arrays, strict=False)), **named}, self._loaded.net
        if given.keys() != self.inputs.keys() or len(given) != len(arrays) + len(named):
            raise UsageError(f"{net.origin} takes one array for each of {list(self.inputs)}")
        for name, value in given.items():
            if is_on_a_gpu(value):
                given[name] = value = borrowed(self._places[name], value, net.backend)
                if are_pictures_on_a_gpu(value, self._usual):
                    return self._pictures_on_a_gpu(self._places[name], value)
            elif self._usual and (pictures := pictures_in(value, self._usual)) is not None:
                return Pictures(self._preparation, *self._batch_of(pictures))
        return {n: checked_array(self._places[n], x, self.inputs[n]) for n, x in given.items()}

    def _pictures_on_a_gpu(self, place: str, pixels: DeviceArray) -> Pictures:
        preparation = self._preparation
        if not preparation.takes_as_it_is(pixels.shape[1:]):
            raise UsageError(
                f"{place}: pictures on a GPU are cropped and normalised, but not resized, and "
                f"these are {pixels.shape[1:]}; resize them first, or pass them from the host"
            )
        return Pictures(preparation, pixels.with_axis(1))

    def _batch_of(self, pictures: Sequence[Any]) -> ImageBatch:
        preparation = self._preparation
        if isinstance(pictures, np.ndarray) and (batch := preparation.as_it_is(pictures)):
            return batch
        spread = map_on_threads if len(pictures) > 1 else map
        return preparation.batch(list(spread(preparation, pictures)))

    def _start(self, inputs: Inputs | Pictures) -> Callable[[], Results]:
        return self._loaded.with_context(lambda context: context.start(inputs, list(self.outputs)))

    def _start_group(self, group: Group) -> Callable[[], list[Any]]:
        """What waits for a result, or an error, for each of its items."""
        if isinstance(group, ImageBatch):
            wait, count = self._start(Pictures(self._preparation, *group)), len(group.pixels)
            return lambda: [*map(_unwrapped, _by_image(wait(), count))]
        if not isinstance(item := group[0], Prepared | Exception):
            is_named = isinstance(item, Mapping)
            wait = self._start(self._checked((), item) if is_named else self._checked([item], {}))
            return lambda: [_unwrapped(wait())]
        pictures = [each for each in group if isinstance(each, Prepared)]
        await_rows = self._start_group(self._preparation.batch(pictures)) if pictures else list

        def merged() -> list[Any]:
            rows = iter(await_rows())
            return [next(rows) if isinstance(each, Prepared) else each for each in group]

        return merged


def _unwrapped(results: Results) -> Any:
    return next(iter(results.values())) if len(results) == 1 else results


def _by_image(results: Results, count: int) -> list[Results]:
    if count == 1:
        return [results]
    for name, array in results.items():
        if array.shape[:1] != (count,):
            raise UsageError(
                f"{name!r} is {array.shape} for {count} images, so it cannot be divided among "
                "them; stream with batch=1"
            )
    return [{name: array[i : i + 1] for name, array in results.items()} for i in range(count)]
