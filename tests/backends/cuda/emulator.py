"""A stand-in for the GPU, under the real CUDA back end.

Generated kernels are compiled by g++ and run on the host, and NumPy plays cuBLAS and cuDNN. New
memory holds NaNs, and a graph's steps run in a random order among those that it allows.
"""

import contextlib
import ctypes
import functools
import random
import re
import subprocess
import time
import types
from pathlib import Path

import numpy as np

from recaffe.backends.base import Memory, OutOfMemory
from recaffe.backends.cuda.cublas import leading_stride
from recaffe.backends.cuda.launch import Call, Unsupported
from recaffe.backends.cuda.memory import Borrowed
from recaffe.backends.gpu.dialect import CUDA
from recaffe.backends.host import HostMemory
from recaffe.backends.reference import spatial
from recaffe.graph import ops
from recaffe.graph.views import View, channels_last

# What the dialect says in PTX.
_INSTRUCTIONS = {
    "cvt.f32.f16": "x = same_bits<_Float16>(bits);",
    "cvt.rn.f16.f32": "bits = same_bits<ushort>((_Float16)x);",
    "cvt.rn.bf16.f32": "",
}
_RANKS = 2


class Emulator:
    index, model, units, capability, stream = 0, "Emulator", 2, 90, None

    def __init__(self, folder, total_bytes=1 << 32):
        self.total_bytes, self.versions = total_bytes, {}
        self.cublas, self.cudnn = _Cublas(), _Cudnn()
        self.recordings = 0
        # Every kernel so far, by its name.
        self.launches = {}
        self._folder, self._kernels, self._random = folder, {}, random.Random(0)

    def current(self):
        return contextlib.nullcontext()

    def memory(self):
        return Memory(self.total_bytes, self.total_bytes)

    def allocate(self, size):
        if size > self.total_bytes:
            raise OutOfMemory("cuda:0 is out of memory", size, self.total_bytes)
        memory = HostMemory(size)
        memory.bytes[:] = 0xFF
        return memory

    def upload(self, target, source, halves=False):
        with np.errstate(over="ignore"):
            source = source.view("f4").astype("f2").view("u1") if halves else source
        self.copy(target, source.ctypes.data, source.size)

    def start_download(self, target, source):
        pinned = np.empty_like(target)
        self.copy(pinned.ctypes.data, source, target.size)
        return functools.partial(np.copyto, target, pinned)

    def borrow(self, array):
        seen = np.from_dlpack(array)
        return Borrowed(seen.ctypes.data, seen.shape, seen.strides, seen.dtype.name, seen)

    def copy(self, target, source, size):
        ctypes.memmove(target, source, size)

    def synchronize(self):
        pass

    def export(self, address, view, owner, request):
        interface = _elements(view, address).__array_interface__
        holder = types.SimpleNamespace(__array_interface__=interface, owner=owner)
        return np.asarray(holder).__dlpack__(**request)

    def load(self, launches):
        new = {x.name: x for x in launches if not (isinstance(x, Call) or x.name in self.launches)}
        if not new:
            return
        # emulator.h has its own tensor cores.
        kernels = [launch._replace(definitions=()) for launch in new.values()]
        # Other instructions stay, and fail to assemble unless the preprocessor drops them.
        source = re.sub(
            r'asm\("(\S+) .*;', lambda m: _INSTRUCTIONS.get(m[1], m[0]), CUDA.program(kernels)
        )
        waits = {name: bool(x.definitions or "BARRIER" in x.source) for name, x in new.items()}
        ends = [f"LAUNCHER({name}, {int(waits[name])})" for name in new]
        path = self._folder / f"{len(list(self._folder.iterdir()))}.so"
        flags = "-O0 -w -shared -fPIC -fsanitize=alignment -fno-sanitize-recover -x c++ - -include"
        command = ["g++", *flags.split(), Path(__file__).with_suffix(".h"), "-o", path]
        subprocess.run(command, input="\n".join([source, *ends]), text=True, check=True)
        library = ctypes.CDLL(str(path))
        self._kernels |= {name: library[f"launch_{name}"] for name in new}
        self.launches |= new

    def start(self, launches, address):
        for launch in launches:
            if isinstance(launch, Call):
                launch.start(address, 0)
                continue
            assert 0 not in launch.groups and max(launch.groups[1:]) < 65536
            assert launch.shared_bytes <= 227 << 10
            values = [np.uint64(address(x)) if isinstance(x, View) else x for x in launch.arguments]
            packed = b"".join(value.tobytes().ljust(8, b"\0") for value in values)
            sizes = (ctypes.c_uint * 4)(*launch.groups, launch.group_size)
            self._kernels[launch.name](packed, sizes)

    def record(self, work, address, after):
        def replay():
            done = set()
            while ready := [i for i in range(len(work)) if i not in done and done >= {*after[i]}]:
                chosen = self._random.choice([ready[-1], *ready[-3:]])
                self.start(work[chosen], address)
                done.add(chosen)

        self.recordings += 1
        return replay

    def record_timed(self, work, address):
        def seconds(launches):
            start = time.perf_counter()
            self.start(launches, address)
            return time.perf_counter() - start

        return lambda: [seconds(launches) for launches in work]


class _Cublas:
    # Some of the real one's kernels have np.fmax instead, which drops NaN.
    maximum = np.maximum

    def launch(self, step, problem, tensor_cores, rank):
        a, b, output, residual, bias, _ = problem
        lines = [leading_stride(view) for view in (a, b, output, residual or output)]
        if None in lines or lines[2][1] or lines[3][1] or rank >= _RANKS:
            raise Unsupported
        assert a.dtype == b.dtype and output.dtype in (a.dtype, "float32")
        assert {view.dtype for view in (residual, bias) if view} <= {output.dtype}
        return _call("cuBLAS", np.matmul, self.maximum, *problem)


class _Cudnn:
    def launch(self, step, problem, tensor_cores, rank):
        op, first, _, output, *_ = problem
        # Like the real one, it refuses some problems.
        if rank >= _RANKS or 4 in output.shape[2:]:
            raise Unsupported
        for view in problem.views.values():
            assert view.dtype == first.dtype
            assert view.is_dense(channels_last(len(view.shape)))
        function = {
            ops.Convolution: spatial.convolution,
            ops.ConvolutionDataGradient: spatial.data_gradient,
            ops.ConvolutionWeightGradient: spatial.weight_gradient,
        }[type(op)]
        settings = {"window": op.window, "groups": op.groups, "shape": output.shape}
        return _call("cuDNN", functools.partial(function, **settings), np.maximum, *problem[1:])


def _call(label, function, maximum, first, second, output, residual, bias, relu):
    def start(address, stream):
        def read(view):
            array = _elements(view, address(view))
            is_brain = view.dtype == "bfloat16"
            return (
                (array.astype(np.uint32) << 16).view(np.float32) if is_brain else array.astype("f")
            )

        with np.errstate(all="ignore"):
            addends = map(read, filter(None, (residual, bias)))
            result = sum(addends, function(read(first), read(second)))
        result = (maximum(result, 0) if relu else result).astype(np.float32)
        if output.dtype == "bfloat16":
            result = (result.view(np.uint32) + 0x8000) >> 16
        with np.errstate(over="ignore"):
            _elements(output, address(output))[...] = result

    return Call(label, start)


def _elements(view, address):
    memory = (ctypes.c_char * (view.span * view.item_size)).from_address(address)
    dtype = "uint16" if view.dtype == "bfloat16" else view.dtype
    return np.ndarray(view.shape, dtype, memory, 0, [s * view.item_size for s in view.strides])
