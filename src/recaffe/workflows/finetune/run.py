"""Teaching a pretrained classifier new classes, from a folder of photos for each."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from recaffe.backends.base import Options
from recaffe.errors import DataError, UsageError
from recaffe.formats import timm
from recaffe.formats.files import PathLike
from recaffe.formats.model_file import ImageSettings, ModelFile
from recaffe.progress import progress
from recaffe.runtime.deploy import deployed
from recaffe.runtime.nets import open_model, open_net, open_trained, with_shapes
from recaffe.runtime.preparation import preparation_of, says_how_to_prepare
from recaffe.solver import signals
from recaffe.solver.solver import Progress, Solver
from recaffe.vision.folders import class_folders
from recaffe.vision.preparation import Preparation
from recaffe.workflows.finetune import photos as dataset
from recaffe.workflows.finetune.project import Project, Recipe, Record
from recaffe.workflows.finetune.surgery import Classifier, adapted
from recaffe.workflows.training_bar import training_bar

log = logging.getLogger(__name__)

# The name of the net that learns from nothing, and needs no download.
SMALL = "small"
_SECONDS_BETWEEN_SNAPSHOTS = 120
_SMALL_IMAGES = ImageSettings(mean=128, scale=1 / 128)


class Finetuned(NamedTuple):
    """The files that `recaffe.load` takes, and their accuracy on the photos that were held out."""

    model: Path
    weights: Path
    accuracy: float
    labels: list[str]
    # The files that could not be read.
    skipped: list[str]


def finetune(
    photos: PathLike,
    output: PathLike | None = None,
    *,
    model: PathLike = "resnet18",
    weights: PathLike | None = None,
    epochs: int | None = None,
    iterations: int | None = None,
    batch: int = 16,
    rate: float | None = None,
    size: int | None = None,
    test_share: float = 0.2,
    seed: int = 0,
    overwrite: bool = False,
    device: str | None = None,
    precision: str = "float32",
    report: Callable[[str], object] | None = None,
    show_progress: bool = False,
    rgb: bool | None = None,
    mean: ArrayLike | PathLike | None = None,
    scale: float | None = None,
    std: ArrayLike | None = None,
) -> Finetuned:
    """Train a classifier on the class folders in `photos`, and keep its best weights in `output`.

    `model` is a ResNet of timm's by name, "small" to learn from nothing, or a file, perhaps with
    `weights`. The keywords from `rgb` on say how such a file's images were prepared, as in `load`.
    `size` is the side of the net's input. `report` is given a line of news now and then.

    Ctrl-C takes a snapshot. The same call then goes on from it.
    """
    counts = {"epochs": epochs, "iterations": iterations, "batch": batch, "size": size}
    for name, value in {**counts, "rate": rate}.items():
        if value is not None and not value > 0:
            raise UsageError(f"{name} must be more than 0, not {value}")
    if not 0 < test_share < 1:
        raise UsageError(f"test_share must be between 0 and 1, not {test_share}")
    classes, tell = class_folders(photos), report or log.info
    if len(classes) < 2:
        raise DataError(f"{photos} has only the class {next(iter(classes))!r}, and needs two.")
    project = Project(Path(output or f"{Path(photos).resolve().name}_model"))
    given = ImageSettings(rgb=rgb, mean=mean, scale=scale, std=std)
    settings = {**counts, "rate": rate, "test_share": test_share, "seed": seed}
    start = {"model": model, "weights": weights, **vars(given)}
    request = settings | {key: str(value) for key, value in start.items() if value is not None}
    request["photos"] = _fingerprint(photos, classes)

    record = _earlier_run(project, request, overwrite)
    if record is None:
        training, testing = dataset.split(classes, test_share, seed)
        is_trained = os.fspath(model) != SMALL
        classifier = _classifier(model, weights, given, size, len(classes), seed)
        if is_trained:
            tell(f"{weights or model} has no weights for {classifier.head!r}, which starts afresh.")
        # From here until the new record is complete, the folder holds no run.
        project.write_record(Record({}))
        project.drop_snapshots(keep=0)
        stored = _store(project, (training, testing), classifier, list(classes), show_progress)
        batch = min(batch, len(stored[0]))
        an_epoch = math.ceil(len(stored[0]) / batch)
        total = iterations or an_epoch * (epochs or (10 if is_trained else 40))
        rate = rate or (5e-4 if is_trained else 2e-3)
        recipe = Recipe(total, min(an_epoch, total), batch, len(stored[1]), rate, seed)
        project.write(classifier, list(classes), recipe)
        skipped = {*training, *testing}.difference(*stored)
        project.write_record(record := Record(request, sorted(photo.path for photo in skipped)))
        learning, held = map(len, stored)
        tell(f"{len(classes)} classes: {learning} photos to learn from, {held} to test on.")
    if not record.is_done:
        _train(project, record, device, Options(precision), tell, show_progress)
    return Finetuned(
        project.deploy, project.weights, record.accuracy, list(classes), record.skipped
    )


def _fingerprint(root: PathLike, classes: Mapping[str, Sequence[str]]) -> str:
    """A digest of the photos.

    It changes when a photo is added, removed, moved to another class, or changes size.
    """
    digest = hashlib.sha256()
    for path in (path for files in classes.values() for path in files):
        size = os.path.getsize(path) if os.path.exists(path) else -1
        digest.update(os.fsencode(f"{Path(path).relative_to(root).as_posix()}\0{size}\0"))
    return digest.hexdigest()


def _earlier_run(project: Project, request: Mapping[str, Any], overwrite: bool) -> Record | None:
    """The record of this very request, if the folder has one. Other contents are protected."""
    if overwrite:
        return None
    folder, record = project.folder, project.read_record()
    advice = "Choose another folder, or give --overwrite to start again."
    if record is None and folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UsageError(f"{folder} is not an empty folder. {advice}")
    if record is None or not record.request:
        return None
    if changed := [
        key for key in {**request, **record.request} if request.get(key) != record.request.get(key)
    ]:
        raise UsageError(f"{folder} holds a run with other {', '.join(changed)}. {advice}")
    return record


def _classifier(
    model: PathLike,
    weights: PathLike | None,
    given: ImageSettings,
    size: int | None,
    classes: int,
    seed: int,
) -> Classifier:
    name = os.fspath(model)
    if name == SMALL:
        file, given = (
            open_model(Path(__file__).with_name("small.prototxt")),
            given.over(_SMALL_IMAGES),
        )
    elif timm.is_hub_name(name) and not os.path.exists(name):
        file = timm.fetch(name)
    else:
        file = open_model(model)
    if not (given.given or says_how_to_prepare(file)):
        raise UsageError(
            f"{name} does not say how its images were prepared. Give the mean, scale, std or rgb "
            "that it was trained with (a scale of 1 for none), or its training definition."
        )
    predicting = deployed(file)
    shape = _input_shape(predicting)
    if size:
        shape = (1, shape[1], size, size)
        predicting = with_shapes(predicting, {"": shape})
    net = (open_net if name == SMALL else open_trained)(
        predicting, weights=weights, device="reference"
    )
    sized = ImageSettings(size=shape[2:], crop=shape[2:], letterbox=False)
    preparation = preparation_of(file, sized.over(given), shape)
    return adapted(net, preparation, classes, seed, is_trained=name != SMALL)


def _input_shape(file: ModelFile) -> tuple[int, ...]:
    shapes = [shape.dim for layer in file.definition.layer for shape in layer.input_param.shape]
    if len(shapes) != 1 or len(shapes[0]) != 4 or shapes[0][1] not in (1, 3):
        raise UsageError(f"{file.origin} must have one input, of (batch, 3 or 1, height, width).")
    return tuple(shapes[0])


def _store(
    project: Project,
    parts: Sequence[list[dataset.Photo]],
    classifier: Classifier,
    labels: Sequence[str],
    show_progress: bool,
) -> list[list[dataset.Photo]]:
    shape = classifier.shape[0], *classifier.stored_size
    preparation = Preparation(ImageSettings(size=classifier.images.size), shape)
    with progress("Reading photos", sum(map(len, parts)), show_progress) as advance:
        stored = [
            dataset.store(part, database, preparation, advance)
            for part, database in zip(parts, project.databases, strict=True)
        ]
    if absent := sorted(set(range(len(labels))) - {photo.label for photo in stored[0]}):
        raise DataError(f"The class {labels[absent[0]]!r} has no readable photo to learn from.")
    return stored


def _train(
    project: Project,
    record: Record,
    device: str | None,
    options: Options,
    tell: Callable[[str], object],
    show_progress: bool,
) -> None:
    solver = Solver(project.solver, device=device, options=options, exposes_blobs=False)
    if states := project.states():
        solver.restore(states[-1])
        tell(f"Going on from iteration {solver.iteration}.")
    else:
        solver.net.load_weights(project.start)
    settings, last = solver.settings, solver.progress.tests[0]
    # A short epoch takes little longer than writing a snapshot, so here the clock decides.
    settings.snapshot, saved_at = 0, time.monotonic()

    def watch(now: Progress) -> None:
        nonlocal last, saved_at
        if time.monotonic() > saved_at + _SECONDS_BETWEEN_SNAPSHOTS:
            solver.snapshot()
            project.drop_snapshots(keep=1)
            saved_at = time.monotonic()
        if now.tests[0] is last or not now.tests[0]:
            return
        last = now.tests[0]
        accuracy, loss = (round(float(last[name][0]), 6) for name in ("accuracy", "loss"))
        if is_best := (accuracy, -loss) > (record.accuracy, -record.loss):
            solver.net.save_weights(project.weights)
            record.accuracy, record.loss = accuracy, loss
            project.write_record(record)
        epoch, epochs = (
            math.ceil(n / settings.test_interval) for n in (now.iteration, settings.max_iter)
        )
        mark = ", the best so far" if is_best else ""
        tell(f"Epoch {epoch} of {epochs}: accuracy {accuracy:.3f}, loss {loss:.3f}{mark}.")

    solver.observers.append(watch)
    stops = dict.fromkeys(("SIGINT", "SIGTERM"), signals.STOP)
    bar = training_bar(solver) if show_progress else contextlib.nullcontext()
    with signals.handling(stops, solver.request), bar:
        if solver.iteration < settings.max_iter:
            solver.step(settings.max_iter - solver.iteration)
        solver.snapshot()
        if not solver.stopped:
            solver.test()
    project.drop_snapshots(keep=1)
    if solver.stopped:
        tell(f"Stopped at iteration {solver.iteration}. The same command goes on from there.")
        raise KeyboardInterrupt
    record.is_done = True
    project.write_record(record)
