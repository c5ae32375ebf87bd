"""A .solverstate, in binary or HDF5: what a solver needs, beside the weights, to resume."""

import json
import logging
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recaffe.errors import FileError
from recaffe.formats.caffe import binary
from recaffe.formats.caffe import hdf5 as h5
from recaffe.formats.caffe.blobs import decode_blob, encode_blob
from recaffe.formats.caffe.schema import pb
from recaffe.formats.caffe.wire import SIZED, VARINT, Chunks, WireError, sized
from recaffe.formats.files import PathLike, decode_text

log = logging.getLogger(__name__)

EXTRA_VERSION = 1

_ITERATION, _LEARNED_NET, _HISTORY, _CURRENT_STEP, _EXTRA = 1, 2, 3, 4, 2001
_HDF5_EXTRA = "recaffe_extra"


@dataclass
class SolverState:
    iteration: int
    learned_net: str  # the path of the weights, as it was written
    current_step: int
    history: list[NDArray[np.float32]]
    # Data positions and random state, as JSON values. Caffe ignores them; its files have none.
    extra: dict[str, Any] = field(default_factory=dict)


def read_solver_state(path: PathLike) -> SolverState:
    """Read a solverstate. The file's contents, not its name, tell the format."""
    if binary.is_hdf5(path, binary.STATE):
        return _read_hdf5(path)
    with binary.open_message(path, binary.STATE) as reader:
        state = SolverState(-1, "", 0, [])
        for part in reader.fields(reader.whole):
            if part.tag == (_ITERATION, VARINT):
                state.iteration = part.value
            elif part.tag == (_LEARNED_NET, SIZED):
                state.learned_net = reader.text(part)
            elif part.tag == (_HISTORY, SIZED):
                state.history.append(decode_blob(reader, part).data)
            elif part.tag == (_CURRENT_STEP, VARINT):
                state.current_step = part.value
            elif part.tag == (_EXTRA, SIZED):
                state.extra = _decode_extra(reader.raw(part), path)
        if not 0 <= state.iteration < 1 << 31:
            raise WireError("it holds no valid iteration number")
        return state


def write_solver_state(path: PathLike, state: SolverState, hdf5: bool = False) -> None:
    """Writes a file from which BVLC Caffe resumes too. It takes HDF5 by the ending `.h5`."""
    binary.write_message(path, encode_solver_state(state, hdf5))


def encode_solver_state(state: SolverState, hdf5: bool = False) -> Chunks:
    extra = json.dumps({"version": EXTRA_VERSION, "extra": state.extra}, sort_keys=True).encode()

    def fill(file: Any) -> None:
        file["iter"] = np.array([state.iteration], np.int32)
        file["current_step"] = np.array([state.current_step], np.int32)
        # Caffe reads a C string of fixed size.
        file["learned_net"] = np.array(state.learned_net.encode() + b"\0")
        file[_HDF5_EXTRA] = np.array(extra)
        h5.write_numbered(file.create_group("history"), state.history)

    if hdf5:
        return h5.encode_file(fill)
    # History goes last. A file cut between two fields still parses, but then lacks a blob.
    head = pb.SolverState(
        iter=state.iteration,
        learned_net=state.learned_net,
        current_step=state.current_step,
        extra=extra,
    )
    chunks: Chunks = [head.SerializeToString()]
    for array in state.history:
        chunks += sized(_HISTORY, encode_blob(array))
    return chunks


def _read_hdf5(path: PathLike) -> SolverState:
    with h5.open_file(path, binary.STATE) as file:
        learned_net = bytes(file["learned_net"][()]) if "learned_net" in file else b""
        return SolverState(
            iteration=int(file["iter"][...].item()),
            learned_net=decode_text(learned_net),
            current_step=int(file["current_step"][...].item()),
            history=list(h5.read_numbered(file["history"]).values()),
            extra=_decode_extra(bytes(file[_HDF5_EXTRA][()]), path) if _HDF5_EXTRA in file else {},
        )


def _decode_extra(encoded: bytes, path: PathLike) -> dict[str, Any]:
    try:
        envelope = json.loads(encoded)
        if envelope["version"] <= EXTRA_VERSION:
            return dict(envelope["extra"])
    except (KeyError, TypeError, ValueError):
        raise FileError(f"{path}: the saved data positions and random state are damaged.") from None
    log.warning("%s comes from a newer recaffe; data and random numbers will start afresh", path)
    return {}
