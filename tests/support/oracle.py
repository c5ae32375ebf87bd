"""Real BVLC Caffe, as a reference.

    def forward(path, data):          # Runs in Caffe's Python 3.8, which has `caffe`,
        net = caffe.Net(path, caffe.TEST)  # `caffe_pb2` and `np` but none of the test's globals.
        return net.forward(data=data)

    outputs = oracle.call(forward, tmp_path / "net.prototxt", data)
    oracle.tool("convert_imageset", root, listing, database)

Arguments and results are plain Python values, paths (which arrive as text) and NumPy arrays.
"""

import contextlib
import inspect
import os
import pickle
import subprocess
import tempfile
import textwrap
from pathlib import Path

from tests.support import oracle_worker
from tests.support.commands import Result


class OracleError(Exception):
    """Real Caffe raised an exception, aborted or ran out of time."""


class Oracle:
    def __init__(self, root, timeout=300):
        self.root = Path(root)
        self.timeout = timeout
        self._worker = None
        self._log = None

    def tool(self, name, *arguments, status=0, cwd=None):
        """Run one of Caffe's programs. Fails on another exit status; None takes any."""
        done = subprocess.run(
            [self.root / "bin" / name, *map(str, arguments)],
            capture_output=True,
            text=True,
            errors="replace",
            cwd=cwd,
            env=_environment(minloglevel=0),
            timeout=self.timeout,
        )
        if status is not None and done.returncode != status:
            raise OracleError(f"{name} exited {done.returncode}:\n{done.stderr[-3000:]}")
        return Result(done.returncode, done.stdout, done.stderr)

    def call(self, function, /, *arguments, **keywords):
        """Run a self-contained function in Caffe's interpreter, in our working directory."""
        source = textwrap.dedent(inspect.getsource(function))
        source += f"\nresult = {function.__name__}(*_arguments, **_keywords)"
        return self.script(source, _arguments=arguments, _keywords=keywords)

    def script(self, source, /, **variables):
        """Run source code that sees `variables`, and return what it assigns to `result`."""
        if self._worker is None:
            self._start()
        self._log.seek(0)
        self._log.truncate()
        request = (textwrap.dedent(source), variables, os.getcwd(), self.timeout)
        try:
            self._worker.stdin.write(oracle_worker.encode(request))
            self._worker.stdin.flush()
            succeeded, result = oracle_worker.receive(self._worker.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            status = self._worker.wait()
            self._log.seek(0)
            log = self._log.read().decode(errors="replace").split("*** Check failure")[0]
            self.close()
            raise OracleError(f"real Caffe died with status {status}:\n{log[-3000:]}") from None
        except BaseException:
            self.close()  # Its reply would be taken for the next request's.
            raise
        if not succeeded:
            raise OracleError(result)
        return result

    def close(self):
        """End the interpreter, and with it any database it holds. The next call starts another."""
        if self._worker is not None:
            self._worker.kill()
            with contextlib.suppress(BrokenPipeError):
                self._worker.communicate()
            self._log.close()
            self._worker = None

    def _start(self):
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._worker = subprocess.Popen(
            # -I keeps our own `caffe` package, and this folder's `numbers`, off its path.
            [self.root / "bin" / "python", "-I", oracle_worker.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=_environment(minloglevel=2),
        )


def _environment(minloglevel):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "GLOG_"))}
    return inherited | {"GLOG_logtostderr": "1", "GLOG_minloglevel": str(minloglevel)}
