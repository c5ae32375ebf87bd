"""Runs inside real Caffe's Python 3.8, answering requests from `tests.support.oracle`."""

import io
import os
import pickle
import signal
import sys
import traceback

import numpy as np


class _Pickler(pickle.Pickler):
    """NumPy's pickles do not cross its major versions, but .npy files do."""

    def persistent_id(self, value):
        if isinstance(value, os.PathLike):
            return "path", os.fspath(value)
        if isinstance(value, (np.ndarray, np.generic)):
            file = io.BytesIO()
            np.save(file, value, allow_pickle=False)
            return "array" if isinstance(value, np.ndarray) else "scalar", file.getvalue()
        return None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, reference):
        kind, content = reference
        if kind == "path":
            return content
        array = np.load(io.BytesIO(content))
        return array if kind == "array" else array[()]


def encode(value):
    file = io.BytesIO()
    _Pickler(file, protocol=4).dump(value)
    return file.getvalue()


def receive(stream):
    return _Unpickler(stream).load()


def serve():
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a script prints goes to the log, not among the replies.
    import caffe
    from caffe.proto import caffe_pb2

    while sys.stdin.buffer.peek(1):
        source, variables, folder, seconds = receive(sys.stdin.buffer)
        signal.alarm(seconds)
        try:
            os.chdir(folder)
            names = {"caffe": caffe, "caffe_pb2": caffe_pb2, "np": np, **variables}
            exec(compile(source, "<oracle>", "exec"), names)
            reply = encode((True, names.get("result")))
        except Exception:
            reply = encode((False, traceback.format_exc()))
        signal.alarm(0)
        replies.write(reply)
        replies.flush()


if __name__ == "__main__":
    serve()
