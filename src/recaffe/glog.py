"""Logs in glog's format, which Caffe's log parsers and its users' scripts read."""

import contextlib
import logging
import os
import platform
import sys
import tempfile
import time
from pathlib import Path

LOGGER = logging.getLogger("recaffe")
_LEVELS = (logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)


class GlogFormatter(logging.Formatter):
    """`I0226 16:32:47.178556 18561 solver.py:239] message`: always four fields, then the text."""

    def format(self, record: logging.LogRecord) -> str:
        severity = "IWEF"[sum(record.levelno >= level for level in _LEVELS[1:])]
        stamp = time.strftime("%m%d %H:%M:%S", time.localtime(record.created))
        microseconds = int(record.created % 1 * 1e6)
        place = f"{record.process:5d} {record.filename}:{record.lineno}"
        return f"{severity}{stamp}.{microseconds:06d} {place}] {super().format(record)}"


class _StderrHandler(logging.Handler):
    """Writes the log to stderr.

    It looks up `sys.stderr` for each line, because notebooks and progress bars replace it.
    """

    def emit(self, record: logging.LogRecord) -> None:
        # A closed pipe or a full disk under the log must not end a training run.
        with contextlib.suppress(OSError):
            sys.stderr.write(self.format(record) + "\n")
            sys.stderr.flush()


class _FileHandler(logging.Handler):
    """`PROGRAM.HOST.USER.log.INFO.DATE-TIME.PID`, with a link to it called `PROGRAM.INFO`."""

    def __init__(self, folder: Path, program: str) -> None:
        user = os.environ.get("USER") or os.environ.get("USERNAME") or "invalid-user"
        stamp = time.strftime("%Y%m%d-%H%M%S")
        name = f"{program}.{platform.node()}.{user}.log.INFO.{stamp}.{os.getpid()}"
        folder.mkdir(parents=True, exist_ok=True)
        # The temporary folder is shared with other users: never write through their link.
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | getattr(os, "O_NOFOLLOW", 0)
        self._descriptor = os.open(folder / name, flags, 0o664)
        super().__init__()
        link = folder / f"{program}.INFO"
        with contextlib.suppress(OSError):  # Links need a privilege on Windows.
            link.unlink(missing_ok=True)
            link.symlink_to(name)

    def emit(self, record: logging.LogRecord) -> None:
        line = self.format(record) + "\n"
        with contextlib.suppress(OSError):
            os.write(self._descriptor, line.encode(errors="backslashreplace"))

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1
        super().close()


def start(level: int | None = None, *, stderr: bool = True) -> None:
    """Send the "recaffe" logger to stderr, in place of whatever an earlier call set up.

    `level` is glog's: 0 info, 1 warning, 2 error, 3 fatal. It defaults to `GLOG_minloglevel`.
    """
    stop()
    if level is None:
        setting = os.environ.get("GLOG_minloglevel", "")  # noqa: SIM112
        level = int(setting) if setting.isdecimal() else 0
    LOGGER.setLevel(_LEVELS[min(max(level, 0), len(_LEVELS) - 1)])
    _add(_StderrHandler() if stderr else logging.NullHandler())


def add_file(program: str, folder: str | None = None) -> None:
    """Also log to a file in `folder`, or `GLOG_log_dir`, or the temporary folder."""
    if os.environ.get("GLOG_logtostderr", "").lower() in ("1", "true", "yes"):  # noqa: SIM112
        return
    folder = folder or os.environ.get("GLOG_log_dir") or tempfile.gettempdir()  # noqa: SIM112
    try:
        _add(_FileHandler(Path(folder), program))
    except OSError as error:
        LOGGER.warning("Cannot write a log file in %s: %s.", folder, error.strerror)


def stop() -> None:
    """Undo `start` and `add_file`."""
    for handler in LOGGER.handlers[:]:
        if isinstance(handler.formatter, GlogFormatter):
            LOGGER.removeHandler(handler)
            handler.close()
    LOGGER.setLevel(logging.NOTSET)


def _add(handler: logging.Handler) -> None:
    handler.setFormatter(GlogFormatter())
    LOGGER.addHandler(handler)
