"""A net: layers wired by blobs, on one device."""

from __future__ import annotations

import copy
import dataclasses
import logging
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from recaffe import backends
from recaffe.backends.base import Compiler, Options
from recaffe.errors import (
    DefinitionError,
    DeviceError,
    DivergenceError,
    ShapeError,
    UsageError,
    suggestion,
)
from recaffe.formats.caffe.extensions import unsupported_fields
from recaffe.formats.caffe.schema import Message, pb
from recaffe.formats.caffe.weights import LayerToSave, write_weights
from recaffe.formats.calibration import beside
from recaffe.formats.files import PathLike
from recaffe.formats.model_file import ModelFile
from recaffe.formats.readers import read_model
from recaffe.layers.base import BlobLayer, Context, HostLayer
from recaffe.net import calibration as int8
from recaffe.net import seeds
from recaffe.net.blobs.blob import Blob
from recaffe.net.blobs.synced_memory import SyncedMemory
from recaffe.net.plans.footprint import collect_after
from recaffe.net.plans.planner import Planner, PlanSettings
from recaffe.net.plans.runner import Runner
from recaffe.net.wiring.build import Builder, LayerFactory
from recaffe.net.wiring.dialects import mark_dialects
from recaffe.net.wiring.loading import load_layers
from recaffe.net.wiring.rules import in_state, insert_splits, mark_backward, select_layers
from recaffe.net.wiring.trace import Trace
from recaffe.net.wiring.wired_layer import WiredLayer, errors_at, losses_of

logger = logging.getLogger(__name__)


class Net:
    """The engine's net, under pycaffe's and the runtime's.

    `model` is a file of any readable format, what a reader made of one, or an upgraded
    NetParameter, which `origin` then names. `phase`, `level` and `stages` override its state.
    A net that `exposes_blobs` keeps Caffe's promises about every blob; another promises only its
    outputs, its losses and its weights. In int8 it reads the file `calibration`, or else the one
    beside the weights that it loads. `own_types` are layers that only this net has.
    """

    def __init__(
        self,
        model: PathLike | ModelFile | Message,
        phase: int | None = None,
        level: int | None = None,
        stages: Sequence[str] = (),
        *,
        device: str | None = None,
        options: Options | None = None,
        calibration: PathLike | None = None,
        exposes_blobs: bool = True,
        origin: PathLike = "the net",
        seed: np.random.SeedSequence | None = None,
        rank: int = 0,
        world: int = 1,
        own_types: Mapping[str, LayerFactory] | None = None,
    ) -> None:
        if isinstance(model, str | os.PathLike):
            model = read_model(model)
        elif not isinstance(model, ModelFile):
            model = ModelFile(os.fspath(origin), model)
        self.origin, self._read_weights = model.origin, model.read_weights
        self.definition: Message = in_state(model.definition, phase, level, stages)
        self.name: str = self.definition.name
        self.training: bool = self.definition.state.phase == pb.TRAIN
        self.exposes_blobs = exposes_blobs
        self.backend = backends.select(device)
        self.options = options or Options()
        int8.check_request(self.options.precision, self.training, calibration)
        compiler = self.backend.compiler(self.options)

        context = Context(
            self.training, seed or seeds.next_seed(), Path(self.origin).parent, rank, world
        )
        self._own_types = dict(own_types or {})
        self._wire(Builder(self.origin, context, self.backend, self._own_types), compiler)
        self._warn_of_namesakes()
        self._seeks_calibration = self.options.precision == "int8" and calibration is None
        if calibration is not None:
            self._calibrate(int8.named_ranges(self.layers, calibration))
        if model.own_weights is not None:
            load_layers(self.layers, model.own_weights, self.origin)
            if self._seeks_calibration and os.path.exists(beside(self.origin)):
                self._calibrate(int8.ranges_beside(self.layers, self.origin))
        self._fixed_sizes = model.fixed_sizes
        tops = sum(top.count for wired in self.layers for top in wired.tops)
        collect_after(self, 4 * (tops + sum(each.blob.count for each in self.learnables)))
        logger.info("Memory required for data: %d", 4 * tops)
        logger.info("Network initialization done.")

    def _wire(self, builder: Builder, compiler: Compiler) -> None:
        with errors_at(self.origin):
            builder.add_all(self._layer_definitions())
        self.layers, self.blobs, self.learnables = builder.layers, builder.blobs, builder.learnables
        self.outputs = sorted(builder.unconsumed)
        inputs = [wired for wired in self.layers if wired.definition.type == "Input"]
        self.inputs = [top.name for wired in inputs for top in wired.tops]
        self.losses = losses_of(self.layers)
        mark_backward(self.layers, self.definition.force_backward)

        results = *self.losses, *(self.blobs[name] for name in self.outputs)
        on_blobs = any(isinstance(wired.layer, BlobLayer) for wired in self.layers)
        settings = PlanSettings(
            compiler,
            kept=frozenset(blob.data_memory for blob in results),
            keeps_everything=on_blobs or (self.training and self.exposes_blobs),
            expects_backward=self.training or on_blobs,
        )
        self._context, self._stamp = builder.context, builder.stamp
        self.planner = Planner(
            self.layers, settings, builder.random_key, self._stamp, self.training, self.origin
        )
        seed = int(self._context.seed.generate_state(1)[0]) + self._context.rank
        self.runner = Runner(self.planner, seed)
        self.runner.debug_info = self.definition.debug_info
        # Set when a solver or another net has blobs that must be on the same device.
        self.is_tied = False
        self._checking = [wired for wired in self.layers if wired.faults]
        for wired in self.layers:
            for weight in wired.weights:
                weight.on_reshape = self.runner.replan
        for blob in self.blobs.values():
            blob.on_reshape = self.runner.unsettle

    def replica(
        self,
        compiler: Compiler,
        definition: Message | None = None,
        own_types: Mapping[str, LayerFactory] | None = None,
    ) -> Net:
        """A net on the very same weights, with blobs of its own and perhaps other wiring."""
        other = copy.copy(self)
        other.definition = self.definition if definition is None else definition
        types = self._own_types | dict(own_types or {})
        builder = Builder(self.origin, self._context, self.backend, types, is_quiet=True)
        other._wire(builder, compiler)
        other._adopt_weights(self)
        return other

    def __repr__(self) -> str:
        return self.describe("Net", self.outputs)

    def _repr_html_(self) -> str:
        from recaffe.net.notebook import as_html

        return as_html(repr(self), self.definition, self.layers)

    def describe(self, kind: str, outputs: Sequence[str]) -> str:
        def listed(names: Sequence[str]) -> str:
            return ", ".join(f"{name} {self.blobs[name].shape}" for name in names) or "data layers"

        weights = sum(learnable.blob.count for learnable in self.learnables)
        phase = "TRAIN" if self.training else "TEST"
        return (
            f"<{kind} {self.name or Path(self.origin).name!r} ({phase}, "
            f"{self.backend.name}): {listed(self.inputs)} -> {listed(outputs)}; "
            f"{len(self.layers)} layers, {weights:,} weights>"
        )

    @property
    def compiler(self) -> Compiler:
        return self.planner.settings.compiler

    def new_trace(self) -> Trace:
        """An empty graph, into which this net's layers can be traced."""
        return self.planner.new_trace()

    def _warn_of_namesakes(self) -> None:
        for name, count in Counter(wired.name for wired in self.layers).items():
            if count > 1:
                logger.warning(
                    "%s: %d layers are called %r. Weights are matched by name; rename them",
                    *(self.origin, count, name),
                )

    def _layer_definitions(self) -> list[Message]:
        settings = pb.NetParameter()
        settings.CopyFrom(self.definition)
        layers = copy.deepcopy(select_layers(self.definition.layer, settings.state))
        del settings.layer[:]
        if refused := unsupported_fields(settings):
            raise DefinitionError(f"{', '.join(refused)} is not supported; remove it")
        mark_dialects(layers, self.origin)
        layers = insert_splits(layers)
        for layer in layers:
            if not layer.HasField("phase"):
                layer.phase = settings.state.phase
        return layers

    @property
    def sites(self) -> list[WiredLayer]:
        """`layers`, under its name in version 0.1."""
        return self.layers

    def keep(self, names: Sequence[str]) -> list[Blob]:
        """These blobs, which every pass will store from now on."""
        for name in names:
            if name not in self.blobs:
                advice = suggestion(name, self.blobs)
                raise UsageError(f"{self.origin} has no blob {name!r}{advice}")
        self.runner.keep(self.blobs[name].data_memory for name in names)
        return [self.blobs[name] for name in names]

    def forward(self, first: int = 0, last: int | None = None) -> None:
        """Start layers `first` to `last`, inclusive. `raise_faults` tells how they went."""
        if self._seeks_calibration and not self.options.calibration:
            raise int8.uncalibrated(self.origin)
        try:
            self.runner.forward(first, len(self.layers) - 1 if last is None else last)
        finally:
            # Afterwards, since pictures give the input its shape only as they are prepared.
            self._check_fixed_sizes()

    def _check_fixed_sizes(self) -> None:
        for name, sizes in self._fixed_sizes.items():
            shape = self.blobs[name].shape
            if wrong := [a for a, size in sizes.items() if shape[a : a + 1] != (size,)]:
                raise ShapeError(
                    f"{self.origin}: input {name!r} is {shape}, but its layers were written for a "
                    f"size of {sizes[wrong[0]]} on axis {wrong[0]}. Give the shape when loading "
                    "it, or to `recaffe import --shape`."
                )

    def backward(self, last: int | None = None, first: int = 0) -> None:
        if self.exposes_blobs:
            self.runner.keep_everything()
        self.runner.backward(len(self.layers) - 1 if last is None else last, first)

    def loss(self, first: int = 0, last: int | None = None) -> float:
        """The weighted sum of the losses of these layers, as they now stand."""
        if not self.losses:
            return 0.0
        tops = {
            top
            for wired in self.layers[first : None if last is None else last + 1]
            for top in wired.tops
        }
        return sum(
            float(np.vdot(blob.peek(), blob.diff_memory.peek(blob.shape)))
            for blob in self.losses
            if blob in tops
        )

    def raise_faults(self) -> None:
        """Report any bad label or non-finite training loss since the last call. Waits."""
        if not (self.training or self._checking):
            return
        error = None
        faults = [fault for wired in self._checking for fault in wired.faults]
        for fault in [self.planner.loss_fault, *faults] if self.training else faults:
            value = float(fault.memory.peek(()))
            if value != -np.inf:
                fault.memory.assign(np.array(-np.inf))
                error = fault.error(value)
        if isinstance(error, DivergenceError):
            raise DivergenceError(f"{self.origin}: {error}: {self._first_non_finite()}")
        if error:
            raise error

    def _first_non_finite(self) -> str:
        for wired in self.layers:
            # A bad pass also spoils the statistics that it gathers, so those are no evidence.
            pairs = zip(wired.weights, wired.weight_gradients, strict=True)
            for blob in [weight for weight, learned in pairs if learned] + wired.tops:
                if not np.isfinite(blob.peek()).all():
                    return f"NaN or infinity first shows in {blob.name!r} of layer {wired.name!r}"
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
        memories = set(self.planner.memories())
        for wired in self.layers:
            memories.update(
                wired.feeds, wired.states.values(), (fault.memory for fault in wired.faults)
            )
            memories.update(
                c for b in wired.tops + wired.weights for c in (b.data_memory, b.diff_memory)
            )
        for memory in memories:
            memory.move_to(backend)
        self.backend = backend
        self.runner.replan(compiler=compiler)

    def clear_weight_diffs(self) -> None:
        for learnable in self.learnables:
            learnable.blob.diff_memory.clear()

    def load_weights(self, path: PathLike) -> None:
        stored = self._read_weights(path)
        ranges = int8.ranges_beside(self.layers, path) if self._seeks_calibration else None
        load_layers(self.layers, stored, os.fspath(path))
        if ranges:
            self._calibrate(ranges)

    def _calibrate(self, ranges: dict[str, tuple[float, float]]) -> None:
        self.runner.store_skipped()
        self.options = dataclasses.replace(self.options, calibration=ranges)
        self.runner.replan(compiler=self.backend.compiler(self.options))

    def save_weights(self, path: PathLike, *, diffs: bool = False, hdf5: bool = False) -> None:
        write_weights(path, self.name, self.layers_to_save(diffs), hdf5)

    def layers_to_save(self, diffs: bool = False) -> list[LayerToSave]:
        return [
            (
                wired.definition,
                [weight.read() for weight in wired.weights],
                [weight.diff_memory.copy(weight.shape) for weight in wired.weights]
                if diffs
                else None,
            )
            for wired in self.layers
        ]

    def share_weights_with(self, other: Net) -> None:
        """Use the very weights of the other net's layers of the same names."""
        if other.backend is not self.backend:
            raise DeviceError(
                f"a net on {self.backend.name} cannot share weights with one on "
                f"{other.backend.name}; copy them through a file, or use one device"
            )
        # Either net may now change the weights under the other, which rules out replays.
        for net in (self, other):
            if net.exposes_blobs:
                net.runner.keep_everything()
        self._adopt_weights(other)
        self.runner.replan(compiler=self.backend.compiler(self.options))

    def _adopt_weights(self, other: Net) -> None:
        sources: dict[str, list[Any]] = {}
        for wired in other.layers:
            if wired.weights:
                sources.setdefault(wired.name, []).append(wired.weights)
        replacements: dict[SyncedMemory, SyncedMemory] = {}
        for wired in self.layers:
            if wired.weights and sources.get(wired.name):
                theirs = sources[wired.name].pop(0)
                shapes = [[weight.shape for weight in side] for side in (wired.weights, theirs)]
                if shapes[0] != shapes[1]:
                    raise ShapeError(
                        f"{wired.place}: its weights are {shapes[0]}, but those of the same layer "
                        f"in {other.origin} are {shapes[1]}; make them agree, or rename the layer"
                    )
                for mine, source in zip(wired.weights, theirs, strict=True):
                    replacements[mine.data_memory] = source.data_memory
        self.is_tied = other.is_tied = True
        for memory in set(replacements.values()):
            memory.stamps.append(self._stamp)
        for wired in self.layers:
            for weight in wired.weights:
                weight.data_memory = replacements.get(weight.data_memory, weight.data_memory)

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
        for wired in self.layers:
            if isinstance(wired.layer, HostLayer):
                seen[wired.name] += 1
                yield f"{wired.name}#{seen[wired.name]}", wired.layer
