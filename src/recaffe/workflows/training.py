"""Training as something to loop over."""

from __future__ import annotations

import functools
import os
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from google.protobuf import json_format

from recaffe.backends.base import Options
from recaffe.errors import UsageError
from recaffe.formats.caffe.prototxt import read_solver
from recaffe.formats.caffe.schema import Message
from recaffe.formats.caffe.weights import StoredBlob, StoredLayer
from recaffe.formats.files import PathLike
from recaffe.formats.model_file import ImageSettings, ModelFile
from recaffe.net.wiring.loading import load_layers
from recaffe.runtime.deploy import deployed
from recaffe.runtime.loaded import LoadedModel
from recaffe.runtime.model import Model
from recaffe.runtime.nets import open_net
from recaffe.runtime.preparation import preparation_of
from recaffe.solver import solver as engine
from recaffe.solver.signals import STOP


@dataclass(frozen=True)
class Progress:
    """News of an iteration or, if there are `scores`, of a test."""

    #: How many iterations are done.
    iteration: int
    #: The training loss, smoothed over `average_loss`. NaN before the first iteration.
    loss: float
    #: The test net's mean outputs: a float for each single number, and else a flat array.
    scores: Mapping[str, Any] = field(default_factory=dict)
    #: Which test net the scores are of.
    test_net: int = 0


Callback = Callable[[Progress], object]


def train(
    solver: PathLike,
    *,
    weights: PathLike | Iterable[PathLike] | None = None,
    resume: PathLike | None = None,
    device: str | None = None,
    precision: str = "float32",
    callbacks: Callback | Iterable[Callback] = (),
    **settings: Any,
) -> Training:
    """Prepare what `caffe train` would do. Loop over the result, or call its `run`.

    Start from the `weights` of a caffemodel or several, or `resume` from a solverstate. Other
    keywords replace the solver file's settings, as in `max_iter=100`.
    """
    if weights is not None and resume is not None:
        raise UsageError("give weights to fine-tune or resume to go on, but not both")
    definition = read_solver(solver)
    _override(definition, settings)
    if weights is not None or resume is not None:
        definition.ClearField("weights")
    built = engine.Solver(
        definition, origin=solver, device=device, options=Options(precision), exposes_blobs=False
    )
    for path in [weights] if isinstance(weights, str | os.PathLike) else weights or ():
        built.net.load_weights(path)
    return Training(built, resume, [callbacks] if callable(callbacks) else list(callbacks))


def _override(definition: Message, settings: Mapping[str, Any]) -> None:
    fields = definition.DESCRIPTOR.fields_by_name
    for name, value in settings.items():
        if name not in fields:
            raise UsageError(f"train() has no argument, and a solver no setting, called {name!r}")
        definition.ClearField(name)
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if hasattr(getattr(definition, name), "extend") and value is not None:
            value = list(value) if isinstance(value, list | tuple | range) else [value]
        try:
            json_format.ParseDict({name: value}, definition)
        except json_format.ParseError as error:
            raise UsageError(f"{name}={value!r} does not fit that setting: {error}") from None


class Training:
    """What `recaffe.train` returns. It trains while it is looped over, and waits in between."""

    def __init__(
        self,
        solver: engine.Solver,
        resume: PathLike | None,
        callbacks: Sequence[Callback],
    ) -> None:
        self._solver, self._has_begun = solver, False
        self._news = _news(solver, resume, callbacks)

    def __repr__(self) -> str:
        solver = self._solver
        return f"<Training at {solver.iteration} of {solver.settings.max_iter}: {solver.net!r}>"

    def _repr_html_(self) -> str:
        return self._solver.net._repr_html_()

    def __del__(self) -> None:
        if not self._has_begun:
            message = "recaffe.train() trained nothing: loop over its result, or call run()"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def __iter__(self) -> Iterator[Progress]:
        self._has_begun = True
        return self._news

    def run(self) -> Training:
        """Train to the end."""
        deque(self, maxlen=0)
        return self

    def stop(self) -> None:
        """End after at most one more iteration, with the snapshot that the end takes."""
        self._solver.request(STOP)

    def save(self, path: PathLike) -> None:
        """Write the weights as they stand, as a caffemodel."""
        self._solver.net.save_weights(path)

    def model(self, outputs: str | Sequence[str] | None = None) -> Model:
        """What `recaffe.load` would give for a copy of the weights as they stand."""
        trained = self._solver.net
        shown = next(iter(self._solver.test_nets), trained)
        file = ModelFile(shown.origin, shown.definition)
        net = open_net(deployed(file), device=shown.backend.name, options=shown.options)
        stored = [
            StoredLayer(wired.name, "", [StoredBlob(weight.read()) for weight in wired.weights])
            for wired in trained.layers
        ]
        load_layers(net.layers, stored, trained.origin)
        loaded = LoadedModel(net, [outputs] if isinstance(outputs, str) else outputs)
        return Model(loaded, functools.partial(preparation_of, file, ImageSettings()))


def _news(
    solver: engine.Solver,
    resume: PathLike | None,
    callbacks: Sequence[Callback],
) -> Iterator[Progress]:
    waiting: deque[Progress] = deque()
    last = solver.progress

    def observe(now: engine.Progress) -> None:
        nonlocal last
        tested = [i for i, outputs in enumerate(now.tests) if outputs is not last.tests[i]]
        if tested:
            outputs = now.tests[tested[0]].items()
            scores = {name: array.item() if array.size == 1 else array for name, array in outputs}
            waiting.append(Progress(now.iteration, now.loss, scores, tested[0]))
        elif now.iteration != last.iteration:
            waiting.append(Progress(now.iteration, now.loss))
        else:
            return
        last = now
        for callback in callbacks:
            callback(waiting[-1])

    solver.observers.append(observe)
    for _ in solver.solving(resume):
        while waiting:
            yield waiting.popleft()
    yield from waiting
