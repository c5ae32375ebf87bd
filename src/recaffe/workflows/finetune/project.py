"""The folder of a fine-tuning run: ordinary Caffe files, and a record of how far it has come."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from recaffe.errors import FileError
from recaffe.formats.atomic import atomic_file
from recaffe.formats.caffe.prototxt import to_text
from recaffe.formats.caffe.schema import Message, pb
from recaffe.formats.caffe.weights import write_weights
from recaffe.formats.files import read_bytes
from recaffe.formats.model_file import ModelFile
from recaffe.runtime.deploy import deploy_definition
from recaffe.workflows.finetune.surgery import Classifier


@dataclass
class Record:
    # All that decides the run. Another run may not take this one's snapshots for its own.
    request: dict[str, Any]
    skipped: list[str] = field(default_factory=list)
    # Of the best test so far.
    accuracy: float = -1
    loss: float = 0
    is_done: bool = False


@dataclass(frozen=True)
class Recipe:
    iterations: int
    iterations_an_epoch: int
    batch: int
    tests: int
    rate: float
    seed: int


class Project:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.deploy, self.weights = folder / "deploy.prototxt", folder / "model.caffemodel"
        self.solver, self.start = folder / "solver.prototxt", folder / "start.caffemodel"
        self.databases = folder / "train_lmdb", folder / "test_lmdb"
        self.record_file = folder / "finetune.json"

    def read_record(self) -> Record | None:
        if not self.record_file.exists():
            return None
        try:
            return Record(**json.loads(read_bytes(self.record_file, "record")))
        except (TypeError, ValueError):
            raise FileError(f"{self.record_file} is damaged. Delete it to start again.") from None

    def write_record(self, record: Record) -> None:
        _write(self.record_file, json.dumps(asdict(record), indent=1) + "\n")

    def states(self) -> list[Path]:
        """The solver states, oldest first."""
        found = self.folder.glob("snapshot_iter_*[0-9].solverstate")
        return sorted(found, key=lambda path: int(path.stem.rpartition("_")[2]))

    def drop_snapshots(self, keep: int) -> None:
        for state in self.states()[: -keep or None]:
            state.unlink()
            state.with_suffix(".caffemodel").unlink(missing_ok=True)

    def write(self, classifier: Classifier, labels: Sequence[str], recipe: Recipe) -> None:
        """Write all but the databases. Paths are absolute, so that Caffe can run anywhere."""
        # Caffe's test nets have no last, shorter batch.
        test_batch = max(n for n in range(1, recipe.batch + 1) if recipe.tests % n == 0)
        training = self._training_definition(classifier, recipe.batch, test_batch)
        path = self.folder / "train_val.prototxt"
        file = ModelFile(str(path), training, classifier.images, labels=tuple(labels))
        _write(path, file.as_prototxt())
        deploy = file.with_definition(deploy_definition(file, classifier.shape))
        _write(self.deploy, deploy.as_prototxt())
        _write(self.folder / "labels.txt", "".join(f"{label}\n" for label in labels))
        steps = [(step.definition, step.weights, None) for step in classifier.steps]
        write_weights(self.start, classifier.name, steps)
        solver = pb.SolverParameter(
            net=_absolute(path),
            type="Adam",
            base_lr=recipe.rate,
            momentum=0.9,
            lr_policy="poly",
            power=1,
            max_iter=recipe.iterations,
            test_iter=[recipe.tests // test_batch],
            test_interval=recipe.iterations_an_epoch,
            test_initialization=False,
            display=recipe.iterations_an_epoch,
            snapshot=recipe.iterations_an_epoch,
            snapshot_prefix=_absolute(self.folder / "snapshot"),
            random_seed=recipe.seed,
            solver_mode="CPU",
        )
        _write(self.solver, to_text(solver))

    def _training_definition(self, classifier: Classifier, batch: int, test_batch: int) -> Message:
        net = pb.NetParameter(name=classifier.name or None)
        for phase, database, size in zip(
            ("TRAIN", "TEST"), self.databases, (batch, test_batch), strict=True
        ):
            net.layer.add(
                name=f"{phase.lower()}_photos",
                type="Data",
                top=[classifier.input, "label"],
                include=[{"phase": phase}],
                data_param={"source": _absolute(database), "backend": "LMDB", "batch_size": size},
                transform_param={
                    "mirror": phase == "TRAIN",
                    "crop_size": classifier.images.crop,
                    "mean_value": classifier.mean,
                    "scale": classifier.scale,
                },
            )
        net.layer.extend(step.definition for step in classifier.steps)
        compared = [classifier.scores, "label"]
        net.layer.add(name="loss", type="SoftmaxWithLoss", bottom=compared, top=["loss"])
        only_tests = [{"phase": "TEST"}]
        net.layer.add(
            name="accuracy", type="Accuracy", bottom=compared, top=["accuracy"], include=only_tests
        )
        return net


def _absolute(path: Path) -> str:
    return path.resolve().as_posix()


def _write(path: Path, text: str) -> None:
    with atomic_file(path) as staged:
        staged.write_text(text, "utf-8")
