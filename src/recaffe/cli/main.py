"""The entry points, and the table of commands.

A command is the module NAME in `caffe` or `commands`. Its docstring is its help, and it defines

    def add_flags(parser: Parser) -> None
    def run(flags: argparse.Namespace) -> int | None    # the exit status; None is 0

One that sets `QUIET = True` logs only warnings, unless it is asked for more.
It is imported only when it runs. Every command is `recaffe NAME`. An ACTION is also `caffe NAME`.
A TOOL is also a program called NAME, given `NAME = "recaffe.cli.main:NAME"` in pyproject.toml.
"""

import argparse
import errno
import importlib
import io
import logging
import os
import stat
import sys
from collections.abc import Callable, Sequence
from types import ModuleType

from recaffe.cli import log
from recaffe.cli.flags import Parser
from recaffe.errors import RecaffeError, UsageError
from recaffe.version import __version__

ACTION, TOOL, OWN = "Caffe's actions", "Caffe's tools", "More"

COMMANDS: dict[str, tuple[str, str]] = {
    # name: (kind, summary)
    "train": (ACTION, "train, resume or fine-tune a net"),
    "test": (ACTION, "score trained weights"),
    "time": (ACTION, "time a net's passes, layers and kernels"),
    "device_query": (ACTION, "list the GPUs"),
    "demo": (OWN, "train LeNet on a sample of Fashion-MNIST"),
    "finetune": (OWN, "train a classifier on your photos, from a pretrained net"),
    "evaluate": (OWN, "score a classifier on folders, a list or a database"),
    "deploy": (OWN, "write the deploy definition of a training definition"),
    "classify": (OWN, "classify images, prepared as in training"),
    "quantize": (OWN, "measure the ranges that int8 needs"),
    "tune": (OWN, "find the fastest kernels for a net on a device"),
    "self_check": (OWN, "compare a device with the reference, and print a report"),
    "summary": (OWN, "list a net's shapes, costs and mistakes"),
    "view": (OWN, "write an interactive page of a net"),
    "import": (OWN, "write an ONNX model as a Caffe definition and weights"),
    "optimize": (OWN, "fold and trim a trained net into a plainer Caffe model"),
    "export": (OWN, "write a trained net as ONNX"),
    "detect": (OWN, "find objects in images or a video, with SSD or YOLO"),
    "plot": (OWN, "draw the curves of a training log"),
    "parse_log": (TOOL, "turn a training log into tables"),
    "convert_imageset": (TOOL, "convert a list of images into a database"),
    "convert_annoset": (TOOL, "convert images and their boxes into a database for SSD"),
    "get_image_size": (TOOL, "list the sizes of images, for scoring an SSD"),
    "convert_mnist_data": (TOOL, "convert MNIST's IDX files into a database"),
    "convert_mnist_siamese_data": (TOOL, "convert IDX files into a database of pairs"),
    "convert_cifar_data": (TOOL, "convert CIFAR-10 into two databases"),
    "compute_image_mean": (TOOL, "compute the mean image of a database"),
    "classification": (TOOL, "print the likeliest classes of images"),
    "extract_features": (TOOL, "store a net's blobs in databases"),
    "draw_net": (TOOL, "draw a net with Graphviz"),
    "upgrade_net_proto_binary": (TOOL, "rewrite an old caffemodel in the current form"),
    "upgrade_net_proto_text": (TOOL, "rewrite an old net definition in the current form"),
    "upgrade_solver_proto_text": (TOOL, "rewrite an old solver definition in the current form"),
}

_FOOTER = """The actions also run as `caffe train` and so on, and the tools under their own names.
To start, try `recaffe demo`."""
_CAFFE_FOOTER = "`recaffe --help` lists the other commands."

# Caffe has one set of flags for all its actions, and scripts pass some that an action ignores.
_ACTION_FLAGS = (
    "gpu iterations level model phase sighup_effect sigint_effect snapshot solver stage weights"
)


def main(program: str, arguments: Sequence[str]) -> int:
    """Run `recaffe`, `caffe` or a tool, and return its exit status."""
    return _status_of(lambda: _dispatch(program, list(arguments)))


def run_script(name: str, command: ModuleType, arguments: Sequence[str]) -> int:
    """As `main`, for a command that lives in pycaffe and so is not in the table."""
    return _status_of(lambda: _run_module(name, name, command, arguments))


def _status_of(work: Callable[[], int]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        # Such as a pipe on Windows, whose code page may lack the letters of a user's label.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = work()
        sys.stdout.flush()
    except RecaffeError as error:
        print(error, file=sys.stderr)
        return 1
    except MemoryError as error:
        print(f"Out of memory. {error}".strip(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except OSError as error:
        if not _is_closed_pipe(error):
            raise
        # Otherwise Python reports the same pipe again while it shuts down.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status


def _is_closed_pipe(error: OSError) -> bool:
    if sys.platform == "win32" and error.errno == errno.EINVAL:
        # Windows' word for it, when the error names no file.
        return error.filename is None and stat.S_ISFIFO(os.fstat(1).st_mode)
    return isinstance(error, BrokenPipeError)


def _dispatch(program: str, arguments: list[str]) -> int:
    if program in COMMANDS:
        return _run(program, program, arguments)
    offered = [name for name, (kind, _) in COMMANDS.items() if program != "caffe" or kind == ACTION]
    index = _first_positional(arguments)
    if index is None:
        version = {"-version", "--version"}.intersection(arguments)
        print(f"recaffe {__version__}" if version else _overview(program, offered))
        return 0
    name = arguments.pop(index)
    if name not in offered:
        raise UsageError(f"{program}: unknown command {name!r}.\n\n{_overview(program, offered)}")
    return _run(f"{program} {name}", name, arguments)


def _first_positional(arguments: Sequence[str]) -> int | None:
    """Where the command's name is: flags and their values may come before it."""
    switches = ("h", "help", "version", *log.SWITCHES, *(f"no{name}" for name in log.SWITCHES))
    is_value = False
    for index, word in enumerate(arguments):
        if not is_value and not word.startswith("-"):
            return index
        is_value = not is_value and "=" not in word and word.lstrip("-") not in switches
    return None


def _overview(program: str, names: Sequence[str]) -> str:
    lines = [f"usage: {program} COMMAND [flags]"]
    width = max(map(len, names), default=0)
    for kind in (ACTION, TOOL, OWN):
        rows = [f"  {n:{width}}  {COMMANDS[n][1]}" for n in names if COMMANDS[n][0] == kind]
        lines += ["", f"{kind}:", *rows] if rows else []
    lines += ["", f"`{program} COMMAND --help` describes one. Flags take one dash or two."]
    return "\n".join([*lines, _CAFFE_FOOTER if program == "caffe" else _FOOTER])


def module_of(name: str) -> ModuleType:
    """The module that implements a command."""
    package = "commands" if COMMANDS[name][0] == OWN else "caffe"
    return importlib.import_module(f"recaffe.cli.{package}.{name}")


def _run(title: str, name: str, arguments: Sequence[str]) -> int:
    return _run_module(title, name, module_of(name), arguments)


def _run_module(title: str, name: str, command: ModuleType, arguments: Sequence[str]) -> int:
    is_action = name in COMMANDS and COMMANDS[name][0] == ACTION
    parser = Parser(title, command.__doc__)
    command.add_flags(parser)
    parser.add_argument("--version", action="version", version=f"recaffe {__version__}")
    log.add_flags(parser)
    unused = [flag for flag in _ACTION_FLAGS.split() if is_action and not parser.declares(flag)]
    for flag in unused:
        parser.add_argument(f"--{flag}", help=argparse.SUPPRESS)
    try:
        flags = parser.parse(arguments)
    except SystemExit:  # argparse has answered --help or --version.
        return 0
    is_level_given = flags.minloglevel is not None or "GLOG_minloglevel" in os.environ
    if getattr(command, "QUIET", False) and not is_level_given:
        flags.minloglevel = 1
    with log.logging_to("caffe" if is_action else name, flags, keep_file=is_action):
        for flag in unused:
            if getattr(flags, flag) is not None:
                logging.getLogger(__name__).warning("`%s` ignores --%s.", title, flag)
        return command.run(flags) or 0


def __getattr__(program: str) -> Callable[[], int]:
    """The console scripts: `recaffe`, `caffe` and each tool."""
    if program not in ("recaffe", "caffe", *COMMANDS):
        raise AttributeError(program)
    return lambda: main(program, sys.argv[1:])
