"""A snapshot's two files: the weights, and the state that points to them."""

from __future__ import annotations

import logging
import os
import tempfile
from pathlib import Path, PureWindowsPath

import numpy as np

from recaffe.errors import DivergenceError, FileError
from recaffe.formats.caffe.schema import Message
from recaffe.formats.caffe.solver_state import SolverState, read_solver_state, write_solver_state
from recaffe.formats.files import PathLike
from recaffe.net.net import Net
from recaffe.solver.optimizer import Optimizer

logger = logging.getLogger(__name__)


def check_folder(settings: Message, origin: str) -> None:
    """Create the snapshots' folder and try it, before there is anything to lose."""
    prefix = settings.snapshot_prefix
    folder = os.path.dirname(prefix) or "."
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise FileError(
            f"{origin}: cannot write snapshots in {folder}: {cause}. Change snapshot_prefix."
        ) from None


def check_finite(net: Net, iteration: int) -> None:
    """The last update may have ruined the weights, and no loss has shown it yet."""
    for blob, _, _ in net.learnables:
        if not np.isfinite(blob.read()).all():
            raise DivergenceError(
                f"{net.origin}: the weight {blob.name} holds NaN or infinity after {iteration} "
                "iterations, so no snapshot was taken. Lower base_lr, or set clip_gradients."
            )


def write(settings: Message, net: Net, state: SolverState) -> str:
    """The weights go first, so that a state never points to nothing. Returns the state's path."""
    hdf5 = settings.snapshot_format == settings.HDF5
    kind, ending = ("HDF5", ".h5") if hdf5 else ("binary proto", "")
    stem = f"{settings.snapshot_prefix}_iter_{state.iteration}"
    state.learned_net, path = f"{stem}.caffemodel{ending}", f"{stem}.solverstate{ending}"
    logger.info("Snapshotting to %s file %s", kind, state.learned_net)
    net.save_weights(state.learned_net, diffs=settings.snapshot_diff, hdf5=hdf5)
    logger.info("Snapshotting solver state to %s file %s", kind, path)
    write_solver_state(path, state, hdf5)
    return path


def read(path: PathLike, settings: Message, net: Net, optimizer: Optimizer) -> SolverState:
    """Load the weights that a state points to, once it is known to fit, and return the state."""
    state, slots = read_solver_state(path), optimizer.history
    advice = "Resume with the solver and net that wrote it, or start afresh from its weights."
    if len(state.history) != len(slots):
        raise FileError(
            f"{path} has {len(state.history)} blobs of history, but {settings.type} on this net "
            f"has {len(slots)}: it is truncated, or from another net or solver type. {advice}"
        )
    for array, (blob, _) in zip(state.history, slots, strict=True):
        if np.squeeze(array).shape != tuple(size for size in blob.shape if size != 1):
            raise FileError(
                f"{path}: the history of {blob.name} is {array.shape}, not {blob.shape}. {advice}"
            )
    if (kind := state.extra.get("type", settings.type)) != settings.type:
        logger.warning(
            "%s holds the history of %s, which %s will misread.", path, kind, settings.type
        )
    if state.learned_net:
        net.load_weights(_find_weights(state.learned_net, Path(path)))
    return state


def _find_weights(stored: str, state_path: Path) -> Path:
    # The state may have been written on Windows, whose paths also split at slashes.
    beside = state_path.parent / PureWindowsPath(stored).name
    if not os.path.exists(beside):
        if os.path.exists(stored):
            return Path(stored)
        raise FileError(
            f"{state_path}: its weights are neither at {stored} nor at {beside}. "
            "Keep the caffemodel beside its solverstate."
        )
    # After a pair was copied away, a later run may have written other weights at the old path.
    if not (os.path.exists(stored) and os.path.samefile(stored, beside)):
        logger.warning("The snapshot has moved: using the weights %s, not %s.", beside, stored)
    return beside
