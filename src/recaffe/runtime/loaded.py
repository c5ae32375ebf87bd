"""A model's weights and compiled code, and the execution contexts that run them side by side."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from recaffe.data.threads import map_on_threads
from recaffe.net.net import Net
from recaffe.runtime.context import ExecutionContext

Item = TypeVar("Item")
Result = TypeVar("Result")


class LoadedModel:
    """Runs one net for many callers.

    It takes over a net whose weights are loaded, and nothing changes them afterwards. Contexts are
    made as callers overlap, up to one for each core; further callers wait. They share the weights,
    their packed forms and the compiled plans, and own only activations.
    """

    def __init__(self, net: Net, outputs: Sequence[str] | None = None) -> None:
        self.net = net
        # The shape that the definition gives each input, and the outputs' shapes for those.
        self.inputs = {name: net.blobs[name].shape for name in net.inputs}
        self.outputs = {blob.name: blob.shape for blob in net.keep(outputs or net.outputs)}
        # A net that remembers, such as an LSTM, must see every call, and in order.
        is_stateful = any(wired.is_stateful for wired in net.layers)
        self.most_callers = 1 if is_stateful else net.backend.most_callers
        if self.most_callers > 1:
            net.runner.replan(compiler=net.compiler.fork())
            # Weights go to the device when first used, which two callers must not both do.
            for wired in net.layers:
                for weight in wired.weights:
                    weight.data_memory.on_device(weight.shape)
        self._idle, self._count = [ExecutionContext(net, is_sealed=True)], 1
        self._lock = threading.Lock()
        self._returned = threading.Condition(self._lock)

    def with_context(self, work: Callable[[ExecutionContext], Result]) -> Result:
        """Call `work` with a context that no other caller has meanwhile."""
        with self._lock:
            while not self._idle and self._count == self.most_callers:
                self._returned.wait()
            # The last one used has the warmest buffers.
            context = self._idle.pop() if self._idle else self._new_context()
        try:
            return work(context)
        finally:
            with self._lock:
                self._idle.append(context)
                self._returned.notify()

    def map(self, work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """`map`, for work that runs this model: on every core that it can use, and in order."""
        return map_on_threads(work, items) if self.most_callers > 1 else map(work, items)

    def _new_context(self) -> ExecutionContext:
        net = self.net.replica(self.net.compiler.fork())
        net.keep(list(self.outputs))
        self._count += 1
        return ExecutionContext(net, is_sealed=True)
