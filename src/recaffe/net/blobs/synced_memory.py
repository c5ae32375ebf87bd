"""One array with two homes, the device and a host mirror, kept in step lazily."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from recaffe.backends.base import Backend
from recaffe.backends.host import HostBackend
from recaffe.graph.ops import Shape
from recaffe.graph.views import View
from recaffe.net.blobs.mirror import HostMirror

# Which home has the newest values, as Caffe's SyncedHead says. One that a user may have written
# through a view counts as newer.
Head = Literal["device", "both", "host"]


class _Share:
    """A token that lives as long as another library has a tensor on the device's copy."""


class WeightStamp:
    """A counter of possible changes to a net's weights, so that its plans need not ask each."""

    __slots__ = ("value",)

    def __init__(self) -> None:
        self.value = 0


class SyncedMemory:
    """The storage of a blob's data or diff, a weight, or anything else that outlives a run.

    Each access says which shape it wants. As in Caffe, the flat contents survive a change of
    size within the capacity, and growing gives zeros. One that holds nothing reads as zeros.
    """

    def __init__(self, backend: Backend, stamp: WeightStamp | None = None) -> None:
        self.backend = backend
        self.shape: Shape = ()
        self.dtype = "float32"
        # Rises whenever the device's copy changes.
        self.version = 0
        # For a weight: one for each net that uses it.
        self.stamps = [stamp] if stamp else []
        # Whether a script may go on writing through a bare address, once its view has gone.
        self.is_fed = False
        self._head: Head = "device"
        self._mirror = HostMirror()
        # The device's copy, which a program may own, and the storage that is this one's alone.
        self._device: View | None = None
        self._own: View | None = None
        self._share: Callable[[], _Share | None] | None = None
        self._produce: Callable[[SyncedMemory], None] | None = None

    @property
    def is_zero(self) -> bool:
        return self._device is None and self._head == "device" and self._produce is None

    @property
    def is_deferred(self) -> bool:
        return self._produce is not None

    @property
    def is_lent(self) -> bool:
        return self._mirror.loan() is not None or self._share is not None

    def shows(self, view: View) -> bool:
        return self._device is view

    def lend(self, shape: Shape) -> NDArray[Any]:
        """A writable view. Passes see what is written to it, and it sees what they write."""
        if self._share:
            self._expect_shared_writes()
        flat = self._fetch(shape)
        self._watch()
        # As in Caffe, a GPU does not see such writes.
        for_ever = self.is_fed and isinstance(self.backend, HostBackend)
        return self._mirror.lend(for_ever)[: flat.size].reshape(shape)

    def export(self, shape: Shape, request: dict[str, Any]) -> Any:
        """A DLPack capsule, watched as `lend`'s views are, and on the device where possible."""
        if self.backend.dlpack_device is None:
            return self.lend(shape).__dlpack__(**request)
        share = (self._share and self._share()) or _Share()
        view = self.in_own_storage(shape)
        self._share = weakref.ref(share)
        self.written()
        return self.backend.export(view, (share, view.memory), request)

    def peek(self, shape: Shape) -> NDArray[Any]:
        """The contents, to be read at once and not written."""
        if self._share:
            self._expect_shared_writes()
        return self._fetch(shape).reshape(shape)

    def copy(self, shape: Shape) -> NDArray[Any]:
        """The contents in a new array, leaving no mirror behind."""
        if self._share:
            self._expect_shared_writes()
        if self._head != "device" or self._device is None or self._device.shape != shape:
            return self.peek(shape).copy()
        array = np.empty(shape, self.dtype)
        self.backend.download(self._device, array)
        return array

    def start_copy(self, shape: Shape) -> Callable[[], NDArray[Any]]:
        """Begin a `copy`, and return a function that waits for the device and gives the array."""
        view = self._device
        if self._share or self._head != "device" or view is None or view.shape != shape:
            ready = self.copy(shape)
            return lambda: ready
        array = np.empty(shape, self.dtype)
        wait = self.backend.start_download(view, array)

        def arrive() -> NDArray[Any]:
            wait()
            return array

        return arrive

    def assign(self, array: NDArray[Any]) -> None:
        """Take over `array` as the contents. The device keeps its copy until that is next used."""
        if self._mirror.loan() is not None and array.size <= self._mirror.buffer.size:
            self._mirror.buffer[: array.size] = array.reshape(-1)
        else:
            self._mirror.replace(np.require(array, self.dtype, ["C", "W", "A"]).reshape(-1))
        self._note_change()
        self.shape, self._produce, self._device, self._mirror.snapshot = (
            array.shape,
            None,
            None,
            None,
        )
        self._head = "host"

    def send(self, array: NDArray[Any], for_fp16: bool = False) -> None:
        """Put `array` straight on the device. `for_fp16`, it may be rounded to float16."""
        if array.dtype != self.dtype:  # NumPy takes microseconds to find a type's name.
            self.dtype = array.dtype.name
        upload = self.backend.upload_for_fp16 if for_fp16 else self.backend.upload
        upload(self.storage(array.shape), array)
        self.written()

    def defer(self, shape: Shape, produce: Callable[[SyncedMemory], None]) -> None:
        """Hold nothing until asked, and then call `produce`, which must assign or bind."""
        self.shape, self._produce, self._device = shape, produce, None
        self._head = "device"

    def clear(self) -> None:
        self.bind(None)

    def bind(self, view: View | None) -> None:
        """Make the contents those of `view`, which a program has just written."""
        is_unread = view and view is self._device and self._head == "device"
        if is_unread and not (self._share or self.stamps):
            # The same plan has run again, and nobody has looked: the usual case, for every blob.
            self.version += 1
            return
        if self._share and view is not self._own:
            view = self._shown_to_sharers(view)
        self._device, self._produce, self._mirror.snapshot = view, None, None
        self._head = "device"
        self.version += 1
        self._note_change()
        if view is not None:
            self.shape = view.shape
        if self._mirror.loan() is not None:
            self._fetch(self.shape)
            self._watch()

    def written(self) -> None:
        """Note that the own storage has new contents."""
        self.bind(self._own)

    def on_device(self, shape: Shape) -> View:
        """The current contents, in whatever layout they have."""
        if self._share:
            self._expect_shared_writes()
        view = self._device
        if view is not None and self._head != "host" and view.shape == shape:
            return view
        if self._produce is not None and self.shape == shape:
            self._produce(self)
            return self.on_device(shape)
        if view is not None and self._head != "host" and view.size == math.prod(shape):
            reshaped = view.reshape(shape)
            if reshaped is not None:
                return reshaped
        return self._upload(shape)

    def in_own_storage(self, shape: Shape) -> View:
        """The current contents, dense and in memory that nothing else uses."""
        view = self.on_device(shape)
        if view is not self._own:
            own = self.storage(shape)
            if view.memory is not own.memory:
                self.backend.copy(view, own)
            self._device, self.shape = own, shape
            return own
        return view

    def storage(self, shape: Shape) -> View:
        """Its own storage, for a program to fill."""
        own = self._own
        if own is None or own.shape != shape or own.dtype != self.dtype:
            own = self._own = self.backend.empty(shape, self.dtype, reuse=own)
        return own

    def live_in(self, view: View) -> None:
        """Make a dense view, perhaps of a larger buffer, its own storage."""
        self._own = view

    def move_to(self, backend: Backend) -> None:
        if self._share:
            self._expect_shared_writes()
            self._share = None
        if self._device is not None and self._device.size == math.prod(self.shape):
            self._fetch(self.shape)
        self.backend, self._device, self._own, self._mirror.snapshot = backend, None, None, None

    def _upload(self, shape: Shape) -> View:
        flat = self._fetch(shape)
        view = self._device
        if view is None or view.shape != shape or not self._mirror.is_as_in_snapshot(flat.size):
            view = self._device = self.storage(shape)
            self.backend.upload(view, flat.reshape(shape))
            self._mirror.snapshot = None
            self.version += 1
            self._note_change()
        self._head = "both"
        if self._mirror.loan() is not None:
            self._watch()
        elif self.stamps:
            self._mirror.replace(np.empty(0, self.dtype))
            self._head, self._mirror.snapshot = "device", None
        return view

    def _expect_shared_writes(self) -> None:
        """Take the device's copy for the newer one, unless the host's has really been changed."""
        assert self._share is not None
        is_over, size = self._share() is None, math.prod(self.shape)
        is_untouched = self._head != "host" or self._mirror.is_as_in_snapshot(size)
        if self._device is not None and self._device is self._own and is_untouched:
            self.written()
        if is_over:
            self._share = None
        self._note_change()

    def _shown_to_sharers(self, view: View | None) -> View | None:
        own = self._own
        if own is None or not (self._share and self._share()) or (view or own).shape != own.shape:
            self._share = None
            return view
        if view is None:
            self.backend.upload(own, np.zeros(own.shape, own.dtype))
        else:
            self.backend.copy(view, own)
        return own

    def _watch(self) -> None:
        if self.stamps or self._share:
            self._note_change()
            if self._device is not None and self._mirror.snapshot is None and self._head != "host":
                self._mirror.snapshot = self._mirror.buffer[: math.prod(self.shape)].copy()
        self._head = "host"

    def _note_change(self) -> None:
        for stamp in self.stamps:
            stamp.value += 1

    def _fetch(self, shape: Shape) -> NDArray[Any]:
        """Bring the host mirror up to date, and return its first elements."""
        size = math.prod(shape)
        resized = shape != self.shape and size != math.prod(self.shape)
        if self._produce is not None:
            produce, self._produce = self._produce, None
            if size <= math.prod(self.shape):
                produce(self)
        if self._head == "device":
            source = self._device
            if source is None:
                self._mirror.reserve(size, self.dtype)
                self._mirror.buffer[:size] = 0
            else:
                self._mirror.reserve(source.size, self.dtype)
                self.backend.download(
                    source, self._mirror.buffer[: source.size].reshape(source.shape)
                )
            self._head = "both"
        if resized:
            self._mirror.reserve(size, self.dtype)
            self._device = self._mirror.snapshot = None
        self.shape = shape
        return self._mirror.buffer[:size]
