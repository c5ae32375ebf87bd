"""Run our commands as a user would, without the cost of a new interpreter."""

import contextlib
import io
import re
import sys
from dataclasses import dataclass

from recaffe.cli.main import main

GLOG_LINE = re.compile(r"^([IWEF])\d{4} \d\d:\d\d:\d\d\.\d{6} +\d+ \S+:\d+\] (.*)$", re.MULTILINE)


@dataclass
class Result:
    status: int
    stdout: str
    stderr: str

    @property
    def messages(self):
        """The log's lines, without their prefixes."""
        return [text for _, text in GLOG_LINE.findall(self.stderr)]

    @property
    def warnings(self):
        """The warnings of the log, as one text."""
        return "\n".join(text for level, text in GLOG_LINE.findall(self.stderr) if level == "W")


def run(program, *arguments, status=0):
    """`run("caffe", "train", "-solver", path)`. Fails on another exit status; None takes any."""
    __tracebackhide__ = True
    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        actual = main(program, [str(argument) for argument in arguments])
    result = Result(actual, stdout.getvalue(), stderr.getvalue())
    if status is not None and actual != status:
        raise AssertionError(f"{program} exited {actual}, not {status}:\n{result.stderr[-3000:]}")
    return result


def command_line(name, *arguments):
    """The words that start a command in a process of its own, for tests of signals and limits."""
    return [sys.executable, "-m", "recaffe", name, *map(str, arguments)]
