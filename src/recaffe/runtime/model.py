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
from recaffe.errors import DataError, FileError, UsageError
from recaffe.formats.files import PathLike
from recaffe.formats.model_file import ImageSettings
from recaffe.graph.ops import Shape
from recaffe.runtime.arguments import checked_array, is_picture, pictures_in
from recaffe.runtime.context import Array
from recaffe.runtime.deploy import data_layer, deployed
from recaffe.runtime.loaded import LoadedModel
from recaffe.runtime.nets import open_model, open_trained, with_shapes
from recaffe.runtime.preparation import preparation_of, says_how_to_prepare
from recaffe.vision.decode import ImageLike
from recaffe.vision.preparation import ImageBatch, Preparation, Prepared

Results = dict[str, Array]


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
        with one input also takes a picture, or a batch of them.
        """
        given = dict(zip(self.inputs, arrays, strict=False)) | named
        if given.keys() != self.inputs.keys() or len(given) != len(arrays) + len(named):
            origin = self._loaded.net.origin
            raise UsageError(f"{origin} takes one array for each of {list(self.inputs)}")
        if (
            self._usual
            and (pictures := pictures_in(next(iter(given.values())), self._usual)) is not None
        ):
            return self._run_images(self._batch_of(pictures))
        checked = {n: checked_array(self._places[n], x, self.inputs[n]) for n, x in given.items()}
        return self._loaded.with_context(lambda context: context.run(checked, self.outputs))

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

        def prepare(item: Any) -> Any:
            if not is_picture(item, self._usual):
                return item
            try:
                return self._preparation(item)
            except (DataError, FileError) as error:
                return error

        # A source may fill the same array again while this item still waits.
        prepared = map_on_threads(prepare, map(_snapshot, inputs))
        for results in self._loaded.map(self._run_group, _groups(prepared, batch)):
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
        """Found out when first needed, since a training definition's data may be gone."""
        with self._lock:
            self._known_preparation = self._known_preparation or self._prepare(self._usual)
            return self._known_preparation

    def _batch_of(self, pictures: Sequence[Any]) -> ImageBatch:
        preparation = self._preparation
        if isinstance(pictures, np.ndarray) and (batch := preparation.as_it_is(pictures)):
            return batch
        spread = map_on_threads if len(pictures) > 1 else map
        return preparation.batch(list(spread(preparation, pictures)))

    def _run_images(self, batch: ImageBatch) -> Results:
        preparation, names = self._preparation, list(self.outputs)
        return self._loaded.with_context(lambda each: each.run_images(preparation, batch, names))

    def _run_group(self, group: list[Any]) -> list[Any]:
        """A result for each item: prepared pictures and their errors, or one of another kind."""
        if not isinstance(group[0], Prepared | Exception):
            return [self(**group[0]) if isinstance(group[0], Mapping) else self(group[0])]
        pictures = [item for item in group if isinstance(item, Prepared)]
        results = self._run_images(self._preparation.batch(pictures)) if pictures else {}
        rows = map(_unwrapped, _by_image(results, len(pictures)))
        return [next(rows) if isinstance(item, Prepared) else item for item in group]


def _unwrapped(results: Results) -> Any:
    return next(iter(results.values())) if len(results) == 1 else results


def _snapshot(item: Any) -> Any:
    if isinstance(item, Mapping):
        return {name: _snapshot(value) for name, value in item.items()}
    if isinstance(item, list | tuple):
        return [_snapshot(value) for value in item]
    return item.copy() if isinstance(item, np.ndarray | bytearray) else item


def _groups(items: Iterable[Any], batch: int) -> Iterator[list[Any]]:
    """Neighbouring pictures, up to `batch` of them, and every other item by itself."""
    pictures: list[Any] = []
    try:
        for item in items:
            joins = isinstance(item, Prepared | Exception)
            if joins:
                pictures.append(item)
            if pictures and (len(pictures) == batch or not joins):
                yield pictures
                pictures = []
            if not joins:
                yield [item]
    except Exception:
        # The pictures before a failure still get their results.
        if pictures:
            yield pictures
        raise
    if pictures:
        yield pictures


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
