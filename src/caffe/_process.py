"""What pycaffe sets for the whole program: the device of new nets, the seed and the log."""

from __future__ import annotations

import logging
import os
import threading
import time
from typing import NamedTuple

from recaffe import backends, glog
from recaffe.errors import DeviceError

logger = logging.getLogger("recaffe.pycaffe")


class _Mode(NamedTuple):
    # None until a set_mode call.
    on_gpu: bool | None = None
    gpu: int = 0


class _Modes(threading.local):
    """The mode of each thread. As in Caffe it is its own, but it starts as the main thread's."""

    mode = _Mode()

    def change(self, mode: _Mode) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        (_Modes if is_main else self).mode = mode


_modes = _Modes()


def set_mode_cpu() -> None:
    """Make new nets and solvers on the CPU."""
    _modes.change(_modes.mode._replace(on_gpu=False))


def set_mode_gpu() -> None:
    """Make new nets and solvers on the GPU that `set_device` chose; with no GPU, on the CPU."""
    if not backends.gpu_names():
        logger.warning("set_mode_gpu() found no GPU, so nets will run on the CPU.")
    _modes.change(_modes.mode._replace(on_gpu=True))


def set_device(device_id: int) -> None:
    """Choose the GPU that `set_mode_gpu` means, by its number in `caffe device_query`."""
    names = backends.gpu_names()
    if names and not 0 <= device_id < len(names):
        known = ", ".join(f"{number} ({name})" for number, name in enumerate(names))
        raise DeviceError(f"there is no GPU {device_id}; this machine has {known}")
    _modes.change(_modes.mode._replace(gpu=device_id))


def chosen_device() -> str | None:
    """The device that the mode asks for. Within a mode, RECAFFE_DEVICE says which kind."""
    on_gpu, gpu = _modes.mode
    preferred = os.environ.get("RECAFFE_DEVICE", "").strip().lower()
    is_host = preferred in ("", "cpu", "reference")
    if on_gpu and (names := backends.gpu_names()):
        return names[gpu] if is_host or gpu else preferred
    return None if on_gpu is None or is_host else "cpu"


def set_random_seed(seed: int) -> None:
    """Make the fillers, dropout and data order of nets created from now on repeatable."""
    from recaffe.net import seeds

    seeds.set_seed(seed)


def layer_type_list() -> list[str]:
    from recaffe.layers import layer_types
    from recaffe.layers.providers import entry_points

    return sorted({*layer_types(), *entry_points().names})


def init_log(level: int | None = None, stderr: bool = False) -> None:
    """Log from `level` up (0 info, 1 warning, 2 error), to a file as glog does, or to stderr."""
    stderr = stderr or os.environ.get("GLOG_logtostderr", "0") not in ("0", "")  # noqa: SIM112
    glog.start(level, stderr=stderr)
    if not stderr:
        glog.add_file("pycaffe")


def log(message: str) -> None:
    logger.info("%s", message, stacklevel=2)


class Timer:
    """Wall-clock time. A pycaffe pass has finished when it returns, on any device."""

    def __init__(self) -> None:
        self._started: float | None = None
        self._seconds = 0.0

    def start(self) -> None:
        if self._started is None:
            self._started = time.perf_counter()

    def stop(self) -> None:
        if self._started is not None:
            self._seconds, self._started = time.perf_counter() - self._started, None

    @property
    def ms(self) -> float:
        """The milliseconds from `start` to `stop`. Reading it stops the timer."""
        self.stop()
        return self._seconds * 1000
