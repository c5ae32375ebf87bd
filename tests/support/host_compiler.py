"""A pytest plugin for an emulated Python: the host's Python compiles its kernels.

LLVM is most of a test's time, and about twenty times slower under qemu. The code is the same,
and is still linked and run by the emulated process.
"""

import pickle
import subprocess
import sys

from recaffe.codegen import jit
from tests.backends.cpu.emulation import TARGETS


def pytest_addoption(parser):
    parser.addoption("--host-python", required=True, help="one with the same recaffe and llvmlite")


def pytest_configure(config):
    words = config.getoption("--host-python"), "-E", "-m", __name__
    host = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    config.add_cleanup(host.kill)
    compile_here = jit.compile_kernel

    def compile_on_host(kernel, target, symbol):
        # The first cannot be pickled, and the second needs the tests' patches.
        if "<locals>" in kernel.template.__qualname__ or target in TARGETS.values():
            return compile_here(kernel, target, symbol)
        _send((kernel, target, symbol), host.stdin)
        return pickle.load(host.stdout)

    jit.compile_kernel = compile_on_host


def _send(value, pipe):
    pipe.write(pickle.dumps(value))
    pipe.flush()


if __name__ == "__main__":
    while sys.stdin.buffer.peek():
        _send(jit.compile_kernel(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
