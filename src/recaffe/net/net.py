"""A net: layers wired by blobs, on one device."""

from __future__ import annotations

import copy
import dataclasses
import difflib
import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from recaffe import backends
from recaffe.backends.base import Options
from recaffe.errors import DefinitionError, DeviceError, DivergenceError, ShapeError, UsageError
from recaffe.formats.extensions import unsupported_fields
from recaffe.formats.files import PathLike
from recaffe.formats.models import read_definition, read_weights_of
from recaffe.formats.schema import Message, pb
from recaffe.formats.weights import write_weights
from recaffe.layers.base import BlobLayer, Context, HostLayer
from recaffe.net import calibration as int8
from recaffe.net import seeds
from recaffe.net.blob import Blob
from recaffe.net.build import Builder
from recaffe.net.cell import Cell
from recaffe.net.loading import load_layers
from recaffe.net.memory import collect_after
from recaffe.net.planner import Planner
from recaffe.net.runner import Runner
from recaffe.net.site import errors_at
from recaffe.net.wiring import insert_splits, mark_backward, select_layers

logger = logging.getLogger(__name__)


class Net:
    """The engine's net, under pycaffe's and the commands'.

    `definition` is a file or an upgraded NetParameter, which `origin` then names. `phase`,
    `level` and `stages` override its state. A net with `onlookers` keeps Caffe's promises about
    every blob; one without promises only its outputs, its losses and its weights. In int8 it reads
    the file `calibration`, or else the one beside the weights that it loads.
    """

    def __init__(
        self,
        definition: PathLike | Message,
        phase: int | None = None,
        level: int | None = None,
        stages: Sequence[str] = (),
        *,
        device: str | None = None,
        options: Options | None = None,
        calibration: PathLike | None = None,
        onlookers: bool = True,
        origin: PathLike = "the net",
        seed: np.random.SeedSequence | None = None,
        rank: int = 0,
        world: int = 1,
    ) -> None:
        if isinstance(definition, str | os.PathLike):
            origin, definition = definition, read_definition(definition)
        self.origin = os.fspath(origin)
        self.definition: Message = copy.deepcopy(definition)
        self.name: str = definition.name
        state = self.definition.state
        state.phase = state.phase if phase is None else phase
        state.level = state.level if level is None else level
        state.stage.extend(stages)
        self.training: bool = state.phase == pb.TRAIN
        self.onlookers = onlookers
        self.backend = backends.select(device)
        self.options = options or Options()
        int8.check_request(self.options.precision, self.training, calibration)
        compiler = self.backend.compiler(self.options)

        seed = seed or seeds.next_seed()
        context = Context(self.training, seed, Path(origin).parent, rank, world)
        builder = Builder(self.origin, context, self.backend)
        with errors_at(self.origin):
            builder.add_all(self._layer_definitions())
        self.sites, self.blobs, self.learnables = builder.sites, builder.blobs, builder.learnables
        self.outputs = sorted(builder.unconsumed)
        inputs = [site for site in self.sites if site.layer.definition.type == "Input"]
        self.inputs = [top.name for site in inputs for top in site.tops]
        mark_backward(self.sites, self.definition.force_backward)

        planner = Planner(self.sites, compiler, builder.random_key, self.training, self.origin)
        self.planner = planner
        self.losses = planner.losses
        planner.kept.update(blob.data_cell for blob in self.losses)
        planner.kept.update(self.blobs[name].data_cell for name in self.outputs)
        on_blobs = any(isinstance(site.layer, BlobLayer) for site in self.sites)
        planner.expects_backward = self.training or on_blobs
        planner.keeps_everything = on_blobs or (self.training and onlookers)
        self.runner = Runner(planner, int(seed.generate_state(1)[0]) + rank)
        self.runner.debug_info = self.definition.debug_info
        # Set when a solver or another net has cells that must be on the same device.
        self.is_tied = False
        self._checking = [site for site in self.sites if site.faults]
        weights = [weight for site in self.sites for weight in site.weights]
        for weight in weights:
            weight.on_reshape = planner.forget
        for blob in self.blobs.values():
            blob.on_reshape = planner.unsettle
        tops = sum(top.count for site in self.sites for top in site.tops)
        collect_after(self, 4 * (tops + sum(weight.count for weight in weights)))
        self._seeks_calibration = self.options.precision == "int8" and calibration is None
        if calibration is not None:
            self._calibrate(int8.named_ranges(self.sites, calibration))
        logger.info("Memory required for data: %d", 4 * tops)
        logger.info("Network initialization done.")

    def __repr__(self) -> str:
        return self.describe("Net", self.outputs)

    def _repr_html_(self) -> str:
        from recaffe.net.notebook import as_html

        return as_html(self)

    def describe(self, kind: str, outputs: Sequence[str]) -> str:
        def listed(names: Sequence[str]) -> str:
            return ", ".join(f"{name} {self.blobs[name].shape}" for name in names) or "data layers"

        weights = sum(learnable.blob.count for learnable in self.learnables)
        phase = "TRAIN" if self.training else "TEST"
        return (
            f"<{kind} {self.name or Path(self.origin).name!r} ({phase}, "
            f"{self.backend.name}): {listed(self.inputs)} -> {listed(outputs)}; "
            f"{len(self.sites)} layers, {weights:,} weights>"
        )

    def _layer_definitions(self) -> list[Message]:
        settings = pb.NetParameter()
        settings.CopyFrom(self.definition)
        layers = copy.deepcopy(select_layers(self.definition.layer, settings.state))
        del settings.layer[:]
        if refused := unsupported_fields(settings):
            raise DefinitionError(f"{', '.join(refused)} is not supported; remove it")
        for name, count in Counter(layer.name for layer in layers).items():
            if count > 1:
                logger.warning(
                    "%s: %d layers are called %r. Weights are matched by name; rename them",
                    *(self.origin, count, name),
                )
        layers = insert_splits(layers)
        for layer in layers:
            if not layer.HasField("phase"):
                layer.phase = settings.state.phase
        return layers

    def keep(self, names: Sequence[str]) -> list[Blob]:
        """These blobs, which every pass will store from now on."""
        for name in names:
            if name not in self.blobs:
                nearest = difflib.get_close_matches(name, self.blobs, 1)
                advice = f"; did you mean {nearest[0]!r}?" if nearest else ""
                raise UsageError(f"{self.origin} has no blob {name!r}{advice}")
        self.planner.kept.update(self.blobs[name].data_cell for name in names)
        self.planner.forget()
        return [self.blobs[name] for name in names]

    def forward(self, first: int = 0, last: int | None = None) -> None:
        """Start layers `first` to `last`, inclusive. `raise_faults` tells how they went."""
        if self._seeks_calibration and not self.options.calibration:
            raise int8.uncalibrated(self.origin)
        self.runner.forward(first, len(self.sites) - 1 if last is None else last)

    def backward(self, last: int | None = None, first: int = 0) -> None:
        if self.onlookers:
            self.runner.keep_everything()
        self.runner.backward(len(self.sites) - 1 if last is None else last, first)

    def loss(self, first: int = 0, last: int | None = None) -> float:
        """The weighted sum of the losses of these layers, as they now stand."""
        tops = {
            top
            for site in self.sites[first : None if last is None else last + 1]
            for top in site.tops
        }
        return sum(
            float(np.vdot(blob.data_cell.peek(blob.shape), blob.diff_cell.peek(blob.shape)))
            for blob in self.losses
            if blob in tops
        )

    def raise_faults(self) -> None:
        """Report any bad label or non-finite training loss since the last call. Waits."""
        if not (self.training or self._checking):
            return
        error = None
        faults = [fault for site in self._checking for fault in site.faults]
        for fault in [self.planner.loss_fault, *faults] if self.training else faults:
            value = float(fault.cell.peek(()))
            if value != -np.inf:
                fault.cell.assign(np.array(-np.inf))
                error = fault.error(value)
        if isinstance(error, DivergenceError):
            raise DivergenceError(f"{self.origin}: {error}: {self._first_non_finite()}")
        if error:
            raise error

    def _first_non_finite(self) -> str:
        for site in self.sites:
            # A bad pass also spoils the statistics that it gathers, so those are no evidence.
            pairs = zip(site.weights, site.weight_gradients, strict=True)
            for blob in [weight for weight, learned in pairs if learned] + site.tops:
                if not np.isfinite(blob.data_cell.peek(blob.shape)).all():
                    return f"NaN or infinity first shows in {blob.name!r} of layer {site.name!r}"
        return "it has since recovered"

    def reshape(self) -> None:
        """Carry the inputs' shapes through the net without computing anything."""
        self.runner.reshape()

    def move_to(self, device: str) -> None:
        """Go on, with the weights and all that the blobs hold, on another device."""
        backend = backends.select(device)
        if backend is self.backend:
            return
        if self.is_tied:
            raise DeviceError(
                f"{self.origin}: a net that a solver trains, or that shares weights, cannot leave "
                f"{self.backend.name}; make it with device={device!r}"
            )
        compiler = backend.compiler(self.options)
        self.runner.store_skipped()
        cells = set(self.planner.cells())
        for site in self.sites:
            cells.update(site.feeds, site.states.values(), (fault.cell for fault in site.faults))
            cells.update(c for b in site.tops + site.weights for c in (b.data_cell, b.diff_cell))
        for cell in cells:
            cell.move_to(backend)
        self.backend, self.planner.compiler = backend, compiler

    def clear_weight_diffs(self) -> None:
        for learnable in self.learnables:
            learnable.blob.diff_cell.clear()

    def load_weights(self, path: PathLike) -> None:
        stored = read_weights_of(self.origin, path)
        ranges = int8.ranges_beside(self.sites, path) if self._seeks_calibration else None
        load_layers(self.sites, stored, os.fspath(path))
        if ranges:
            self._calibrate(ranges)

    def _calibrate(self, ranges: dict[str, tuple[float, float]]) -> None:
        self.runner.store_skipped()
        self.options = dataclasses.replace(self.options, calibration=ranges)
        self.planner.compiler = self.backend.compiler(self.options)

    def save_weights(self, path: PathLike, *, diffs: bool = False, hdf5: bool = False) -> None:
        layers = [
            (
                site.layer.definition,
                [weight.data_cell.copy(weight.shape) for weight in site.weights],
                [weight.diff_cell.copy(weight.shape) for weight in site.weights] if diffs else None,
            )
            for site in self.sites
        ]
        write_weights(path, self.name, layers, hdf5)

    def share_weights_with(self, other: Net) -> None:
        """Use the very weights of the other net's layers of the same names."""
        if other.backend is not self.backend:
            raise DeviceError(
                f"a net on {self.backend.name} cannot share weights with one on "
                f"{other.backend.name}; copy them through a file, or use one device"
            )
        sources: dict[str, list[Any]] = {}
        for site in other.sites:
            if site.weights:
                sources.setdefault(site.name, []).append(site.weights)
        replacements: dict[Cell, Cell] = {}
        for site in self.sites:
            if site.weights and sources.get(site.name):
                theirs = sources[site.name].pop(0)
                shapes = [[weight.shape for weight in side] for side in (site.weights, theirs)]
                if shapes[0] != shapes[1]:
                    raise ShapeError(
                        f"{site.place}: its weights are {shapes[0]}, but those of the same layer "
                        f"in {other.origin} are {shapes[1]}; make them agree, or rename the layer"
                    )
                for mine, source in zip(site.weights, theirs, strict=True):
                    replacements[mine.data_cell] = source.data_cell
        # Either net may now change the weights under the other, which rules out replays.
        for net in (self, other):
            net.is_tied = True
            if net.onlookers:
                net.runner.keep_everything()
        for site in self.sites:
            for weight in site.weights:
                weight.data_cell = replacements.get(weight.data_cell, weight.data_cell)
        self.planner.compiler = self.backend.compiler(self.options)
        self.planner.forget()

    def position(self) -> dict[str, Any]:
        """JSON with the random state and the place in the data, for `seek`."""
        return {
            "seed": self.runner.seed,
            "forward_count": self.runner.forward_count,
            "layers": {key: layer.position() for key, layer in self._host_layers()},
        }

    def seek(self, position: dict[str, Any]) -> None:
        self.runner.seed, self.runner.forward_count = position["seed"], position["forward_count"]
        for key, layer in self._host_layers():
            if position["layers"].get(key) is not None:
                layer.seek(position["layers"][key])

    def _host_layers(self) -> Iterator[tuple[str, HostLayer]]:
        seen: Counter[str] = Counter()
        for site in self.sites:
            if isinstance(site.layer, HostLayer):
                seen[site.name] += 1
                yield f"{site.name}#{seen[site.name]}", site.layer
