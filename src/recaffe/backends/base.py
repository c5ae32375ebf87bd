"""What a back end must do. Devices may be asynchronous and have memory of their own.

Work on one back end happens in the order in which it was asked for. Only `download` and
`synchronize` wait for it.
"""

from __future__ import annotations

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recaffe.errors import DeviceError, UsageError
from recaffe.graph.ops import Convolution, ConvolutionDataGradient, MatrixProduct, Shape
from recaffe.graph.passes.fold import stable_values
from recaffe.graph.tensor import ITEM_SIZES, Function, Origin, Tensor
from recaffe.graph.views import View, dense_strides

PRECISIONS = ("float32", "tf32", "bf16", "fp16", "int8")
_PRODUCTS = (Convolution, ConvolutionDataGradient, MatrixProduct)

# Runs a program on dense arrays of the host, and returns its results in new ones.
DirectCall = Callable[[Sequence[NDArray[Any]]], list[NDArray[np.float32]]]


@dataclass(frozen=True)
class Options:
    """How a net asks to be compiled."""

    precision: str = "float32"
    # Whether to time each kernel's candidates, and keep the winners for later runs.
    tune: bool = False
    # For int8: the low and high of each layer's input, by the layer's name. Low <= 0 <= high.
    calibration: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    # The most CPU threads that one run may use. By default it may use all.
    threads: int | None = None

    def __post_init__(self) -> None:
        if self.threads is not None and (not isinstance(self.threads, int) or self.threads < 1):
            raise UsageError(f"threads must be a whole number, 1 or more, not {self.threads!r}.")
        if self.precision not in PRECISIONS:
            raise UsageError(
                f"{self.precision!r} is not a precision. Choose one of {', '.join(PRECISIONS)}."
            )

    def ranges(self, function: Function) -> dict[Tensor, tuple[float, float]]:
        """The low and high of each calibrated value that meets weights in a convolution or product.

        Values belong to one trace, and passes replace them: ask with the function in hand, before
        fusion. A value that is left out stays in floating point.
        """
        stable, found = stable_values(function), {}
        for node in function.nodes:
            if isinstance(node.op, _PRODUCTS) and node.origins:
                layer, stage = node.origins[0]
                varying = [value for value in node.inputs if value not in stable]
                if stage == "forward" and layer in self.calibration and len(varying) == 1:
                    found[varying[0]] = self.calibration[layer]
        return found


class Timing(NamedTuple):
    """One launch of a program: the layers it works for, what runs it, and what it costs."""

    origins: tuple[Origin, ...]
    kernel: str
    seconds: float
    flops: int


class Memory(NamedTuple):
    """A device's bytes, as far as this process may have them."""

    available: int
    total: int


class OutOfMemory(DeviceError):
    """The device lacks memory.

    `needed` is the bytes that the process wanted in all, and `available` those that it could have.
    """

    def __init__(self, message: str, needed: int = 0, available: int = 0) -> None:
        super().__init__(message)
        self.needed, self.available = needed, available


class Program(ABC):
    """A compiled function."""

    # The bytes that this program alone keeps allocated.
    held_bytes = 0

    @abstractmethod
    def run(
        self, inputs: Sequence[View], stable_version: int = 0, timings: list[Timing] | None = None
    ) -> Sequence[View]:
        """Start a run and return the outputs, which are valid until the next one.

        Outputs may share memory with each other but never with an input, and no input may be
        one of them. Update targets are dense in Caffe's order. `stable_version` changes
        whenever a stable input of any of the compiler's programs does. Given `timings`, the run
        goes launch by launch and adds one for each.
        """

    def direct_call(self, fed: Sequence[View], fetched: Sequence[View]) -> DirectCall | None:
        """A quicker way to repeat the last run, if there is one.

        It takes arrays like the inputs `fed`, and returns the outputs `fetched`. It is valid until
        any of the compiler's programs runs in the usual way, or another input changes.
        """
        return None


class Compiler(ABC):
    """Compiles the programs of one net, which share scratch memory and prepared weights."""

    # Whether compiling costs nothing, so that there is no point in avoiding it.
    is_instant = False

    @abstractmethod
    def compile(self, function: Function, inputs: Sequence[View]) -> Program:
        """A program for a pruned function. Later runs pass views with the strides of `inputs`."""

    def fork(self) -> Compiler:
        """A compiler whose programs may run beside this one's, on the same prepared weights."""
        return self


class Backend(ABC):
    """One device."""

    # As given to RECAFFE_DEVICE.
    name: str
    # Whether waiting for a result leaves the device idle, so that callers should put it off.
    asynchronous = False
    # How many threads can usefully run programs on it at the same time.
    most_callers = 1
    # Whether a device that is not the host has the host's memory, so that `share` may work.
    shares_memory = False
    # The most bytes that `allocate` gives at once.
    largest_buffer = sys.maxsize
    # The precisions in which it trains faster than in float32, the most advisable first.
    faster_precisions: Sequence[str] = ()
    # DLPack's type and number of the device, if `export` and `borrow` work.
    dlpack_device: tuple[int, int] | None = None

    @abstractmethod
    def compiler(self, options: Options) -> Compiler: ...

    @abstractmethod
    def allocate(self, size: int) -> Any:
        """Allocate `size` bytes, possibly none.

        The result has `nbytes`, and is freed when dropped.
        """

    @abstractmethod
    def upload(self, target: View, source: NDArray[Any]) -> None:
        """Fill a dense view. The caller may change `source` as soon as this returns."""

    @abstractmethod
    def download(self, source: View, target: NDArray[Any]) -> None:
        """Copy any view into a C-contiguous array of its shape, converting the type."""

    def upload_for_fp16(self, target: View, source: NDArray[Any]) -> None:
        """As `upload`, for floats that all their readers will round to float16.

        Rounded before they are sent, half as many bytes cross the bus.
        """
        self.upload(target, source)

    def share(self, array: NDArray[Any]) -> View | None:
        """A view of the array itself, for programs to read, or None if it has to be uploaded."""
        return None

    def start_download(self, source: View, target: NDArray[Any]) -> Callable[[], None]:
        """As `download`, but `target` is filled only once the returned function has been called.

        That waits for no work that is asked for meanwhile, which may overwrite `source`.
        """
        self.download(source, target)
        return lambda: None

    def copy(self, source: View, target: View) -> None:
        """Copy any view into a dense one. A device can do better than this trip to the host."""
        array = np.empty(source.shape, target.dtype)
        self.download(source, array)
        self.upload(target, array)

    def memory(self) -> Memory | None:
        """The device's memory, or None if it does not say. Nets too large for it are refused."""
        return None

    def export(self, view: View, owner: object, request: dict[str, Any]) -> Any:
        """What `__dlpack__(**request)` returns for a dense view. It keeps `owner` alive."""
        raise NotImplementedError

    def borrow(self, array: Any) -> View:
        """A view of another library's array on `dlpack_device`. It keeps the array alive."""
        raise NotImplementedError

    def synchronize(self) -> None:  # noqa: B027
        """Wait for everything asked for so far."""

    def empty(self, shape: Shape, dtype: str = "float32", reuse: View | None = None) -> View:
        """A dense view in Caffe's order, on the memory of `reuse` if that is large enough."""
        size = math.prod(shape) * ITEM_SIZES[dtype]
        fits = reuse is not None and reuse.memory.nbytes >= size
        memory = reuse.memory if reuse and fits else self.allocate(size)
        return View(memory, 0, shape, dense_strides(shape), dtype)


def address_of(view: View) -> int:
    """Where a view begins, on a back end whose memory has addresses."""
    return int(view.memory.address + view.offset * view.item_size)
