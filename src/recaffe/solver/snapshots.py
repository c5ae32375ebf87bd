"""A snapshot's two files: the weights, and the state that points to them."""

from __future__ import annotations

import dataclasses
import logging
import os
import secrets
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PureWindowsPath

import numpy as np

from recaffe.errors import DivergenceError, FileError
from recaffe.formats.atomic import check_writable, write_together
from recaffe.formats.caffe.schema import Message
from recaffe.formats.caffe.solver_state import SolverState, encode_solver_state, read_solver_state
from recaffe.formats.caffe.weights import LayerToSave, encode_weights, write_weights
from recaffe.formats.caffe.wire import Chunks
from recaffe.formats.files import PathLike, reading
from recaffe.net.net import Net
from recaffe.solver.optimizer import Optimizer

logger = logging.getLogger(__name__)

# The state's record of which weights it was saved with: the CRC-32 of their file.
_CHECKSUM = "weights_crc32"


def rehearse(settings: Message, origin: str, net: Net, optimizer: Optimizer) -> None:
    """Find what would make a snapshot fail, before there is anything to lose."""
    folder, hdf5 = check_folder(settings, origin), settings.snapshot_format == settings.HDF5
    paths = _paths(f"{settings.snapshot_prefix}_iter_{settings.max_iter}", hdf5)
    hollow = [(wired.definition, [np.empty(0)] * len(wired.weights), None) for wired in net.layers]
    weights = sum(weight.count for wired in net.layers for weight in wired.weights)
    sizes = (
        4 * weights * (1 + settings.snapshot_diff)
        + _size(encode_weights(origin, "", hollow, hdf5)),
        4 * sum(blob.count for blob, _ in optimizer.history),
    )
    for path, size in zip(paths, sizes, strict=True):
        check_writable(path, size)
    free, count = shutil.disk_usage(folder).free, settings.max_iter // (settings.snapshot or 2**31)
    room = f"{origin}: a snapshot takes {sum(sizes) / 1e6:,.1f} MB, and {folder} has room for"
    if free < sum(sizes):
        raise FileError(f"{room} none. Free some space, or change snapshot_prefix.")
    if free < count * sum(sizes):
        logger.warning("%s %d of the %d to come.", room, free // sum(sizes), count)


def check_folder(settings: Message, origin: str) -> str:
    """Create the snapshots' folder, try writing there, and return it."""
    prefix = settings.snapshot_prefix
    folder = os.path.dirname(prefix) or "."
    try:
        os.makedirs(folder, exist_ok=True)
        # Not by `tempfile`, which on Windows takes a refusal for a name in use, and tries 2^31.
        probe = Path(folder, f".{secrets.token_hex(8)}.partial")
        probe.touch(exist_ok=False)
        probe.unlink()
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise FileError(
            f"{origin}: cannot write snapshots in {folder}: {cause}. Change snapshot_prefix."
        ) from None
    return folder


def check_finite(net: Net, iteration: int) -> None:
    """Refuse to save weights that hold NaN or infinity.

    The last update may have ruined them, and no loss has shown it yet.
    """
    for blob, _, _ in net.learnables:
        if not np.isfinite(blob.read()).all():
            raise DivergenceError(
                f"{net.origin}: the weight {blob.name} holds NaN or infinity after {iteration} "
                "iterations, so no snapshot was taken. Lower base_lr, or set clip_gradients."
            )


def write(settings: Message, net: Net, state: SolverState) -> str:
    """Publish both files or neither, and return the state's path. A failure saves what it can."""
    hdf5 = settings.snapshot_format == settings.HDF5
    stem = f"{settings.snapshot_prefix}_iter_{state.iteration}"
    layers = net.layers_to_save(settings.snapshot_diff)
    try:
        write_together(_pair(stem, net.name, layers, state, hdf5))
    except FileError as error:
        raise FileError(f"{error} {_rescue(stem, net.name, layers, state)}") from None
    return _paths(stem, hdf5)[1]


def _paths(stem: str, hdf5: bool) -> tuple[str, str]:
    ending = ".h5" if hdf5 else ""
    return f"{stem}.caffemodel{ending}", f"{stem}.solverstate{ending}"


def _pair(
    stem: str, name: str, layers: Sequence[LayerToSave], state: SolverState, hdf5: bool
) -> Iterator[tuple[str, Chunks]]:
    """The path and bytes of a snapshot's two files.

    The weights go first, so that a state never points to nothing.
    """
    (weights_path, state_path), kind = _paths(stem, hdf5), "HDF5" if hdf5 else "binary proto"
    logger.info("Snapshotting to %s file %s", kind, weights_path)
    chunks = encode_weights(weights_path, name, layers, hdf5)
    yield weights_path, chunks
    logger.info("Snapshotting solver state to %s file %s", kind, state_path)
    extra = state.extra | {_CHECKSUM: _checksum(chunks)}
    state = dataclasses.replace(state, learned_net=weights_path, extra=extra)
    yield state_path, encode_solver_state(state, hdf5)


def _rescue(stem: str, name: str, layers: Sequence[LayerToSave], state: SolverState) -> str:
    """Try the plainest format under a new name, wherever there may be room. Says how it went."""
    rescued = f"rescued_{secrets.token_hex(4)}_iter_{state.iteration}"
    folders = dict.fromkeys([os.path.dirname(stem), "", tempfile.gettempdir()])
    stems = [os.path.join(folder, rescued) for folder in folders]
    layers = [(definition, data, None) for definition, data, _ in layers]
    for other in stems:
        with suppress(FileError):
            write_together(_pair(other, name, layers, state, hdf5=False))
            return f"The snapshot was saved as {other}.solverstate instead."
    for other in stems:
        with suppress(FileError):
            write_weights(f"{other}.caffemodel", name, layers)
            return f"The weights alone were saved, as {other}.caffemodel."
    return "The weights could not be saved in the working or the temporary folder either."


def _size(chunks: Chunks) -> int:
    return sum(map(len, chunks))


def _checksum(chunks: Iterable[bytes | memoryview]) -> int:
    total = 0
    for chunk in chunks:
        total = zlib.crc32(chunk, total)
    return total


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
        net.load_weights(_find_weights(state, Path(path)))
    return state


def _find_weights(state: SolverState, state_path: Path) -> Path:
    # The state may have been written on Windows, whose paths also split at slashes.
    stored = state.learned_net
    beside = state_path.parent / PureWindowsPath(stored).name
    present = [path for path in (beside, Path(stored)) if os.path.exists(path)]
    if not present:
        raise FileError(
            f"{state_path}: its weights are neither at {stored} nor at {beside}. "
            "Keep the caffemodel beside its solverstate."
        )
    found = next((path for path in present if _belongs(path, state)), None)
    if found is None:
        raise FileError(
            f"{state_path} was not saved with {present[0]}, which has been replaced or changed "
            "since. Resume from another snapshot, or start afresh from that file with --weights."
        )
    # After a pair was copied away, a later run may have written other weights at the old path.
    if not (os.path.exists(stored) and os.path.samefile(stored, found)):
        logger.warning("The snapshot has moved: using the weights %s, not %s.", found, stored)
    return found


def _belongs(weights: Path, state: SolverState) -> bool:
    """Whether these are the state's weights.

    A state without a checksum, such as Caffe's, is taken at its word.
    """
    if _CHECKSUM not in state.extra:
        return True
    with reading(weights, "weights file"), open(weights, "rb") as file:
        return bool(_checksum(iter(lambda: file.read(1 << 20), b"")) == state.extra[_CHECKSUM])
