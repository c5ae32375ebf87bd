"""What the layers that stream batches from files have in common."""

from __future__ import annotations

import logging
import os
import time
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe.data.source import Loader, Source
from recaffe.data.waiting import Waiting
from recaffe.errors import DefinitionError, FileError
from recaffe.formats.caffe.schema import Message
from recaffe.formats.files import locate
from recaffe.graph.ops import Shape
from recaffe.layers.base import HostLayer, Weight

log = logging.getLogger(__name__)


class SourceLayer(HostLayer):
    bottom_count = (0, 0)
    # The layer's own block of settings, which has a source and a batch_size.
    settings_field: str

    @abstractmethod
    def open(self, path: Path, settings: Message) -> Loader: ...

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        settings, context = getattr(self.definition, self.settings_field), self.context
        if not settings.source or not settings.batch_size:
            raise DefinitionError(f"{self.settings_field} needs a source and a positive batch_size")
        loader = self.open(locate(settings.source, context.folder, "data source"), settings)
        # Each process trains on its share of the samples, but tests on them all.
        rank, world = (context.rank, context.world) if context.training else (0, 1)
        self.source = Source(
            loader,
            settings.batch_size,
            int(context.seed.generate_state(1, np.uint64)[0]) >> 11,  # JSON keeps 53 bits.
            rand_skip=getattr(settings, "rand_skip", 0),
            rank=rank,
            world=world,
        )
        self._waiting = Waiting()
        return ()

    @property
    def record_count(self) -> int:
        return len(self.source)

    @property
    def batch_size(self) -> int:
        return self.source.batch_size

    def expected_results(self, shapes: Sequence[Shape]) -> Sequence[tuple[Shape, str]]:
        return self.source.loader.layout(self.batch_size)

    def call_host(self, bottoms: Sequence[NDArray[np.float32]]) -> Sequence[NDArray[Any]]:
        asked, batch = time.perf_counter(), next(self.source)
        if self.context.training and (found := self._waiting.note(asked, time.perf_counter())):
            share, rate = found
            log.info(
                "Data is the limit: layer %r gives %.0f records a second, and training waits for "
                "it %.0f%% of the time. %s.",
                *(self.definition.name, rate * self.batch_size, 100 * share),
                self.source.loader.advice(),
            )
        return batch

    def position(self) -> Any:
        return self.source.position

    def seek(self, position: Any) -> None:
        self.source.position = position

    def root_folder(self, settings: Message) -> str:
        """The `root_folder`, found as a source is. It may also be a prefix of names, or nothing."""
        root = str(settings.root_folder)
        if not root or os.path.exists(root):
            return root
        try:
            return os.path.join(locate(root, self.context.folder, "root_folder"), "")
        except FileError:
            return root
