"""Flags, logs and exits, as every command has them."""

import logging
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from recaffe import __version__
from recaffe.cli import main
from recaffe.errors import FileError
from recaffe.progress import progress
from tests.support.commands import command_line, run
from tests.support.references import CHECKOUT


@pytest.fixture
def probe(monkeypatch):
    """`caffe probe`, which keeps its flags and logs two lines."""

    def add_flags(parser):
        parser.add_argument("paths", nargs="*")
        parser.add_argument("--max_iter", type=int, default=5)
        parser.add_switch("gray", "help")

    def act(flags):
        command.flags = flags
        logging.getLogger("recaffe.probe").info("Iteration 1, lr = 0.01")
        logging.getLogger("recaffe.probe").warning("careful")

    command = SimpleNamespace(add_flags=add_flags, run=act, __doc__="Probes.")
    monkeypatch.setitem(sys.modules, "recaffe.cli.caffe.probe", command)
    monkeypatch.setitem(main.COMMANDS, "probe", (main.ACTION, "probe"))
    return command


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("probe", ([], 5, False)),
        ("probe a -max_iter 7 b --gray", (["a", "b"], 7, True)),
        ("--max_iter -3 probe -gray a", (["a"], -3, True)),
        ("-logtostderr probe --max-iter=2 --gray --nogray", ([], 2, False)),
        ("probe --gray --gray=false", ([], 5, False)),
        ("probe -gray=1 -- --max_iter", (["--max_iter"], 5, True)),
    ],
)
def test_gflags_syntax(probe, words, expected):
    run("caffe", *words.split())
    assert (probe.flags.paths, probe.flags.max_iter, probe.flags.gray) == expected


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("probe --gray false a", "write --gray=false"),
        ("probe a --gray False", "write --gray=false"),
        ("probe --gray=maybe", "true or false"),
        ("probe --grey", "did you mean --gray?"),
        ("probe --max_iter", "needs a value"),
        ("probe --max_iter many", "invalid int value"),
        ("prove", "unknown command 'prove'"),
    ],
)
def test_bad_flags(probe, words, message):
    assert message in run("caffe", *words.split(), status=1).stderr


def test_another_actions_flag_is_ignored_with_a_warning(probe):
    assert "ignores --weights" in run("caffe", "probe", "-weights", "w").warnings


def test_log_lines_are_glogs(probe, monkeypatch):
    first = run("caffe", "probe").stderr.splitlines()[0]
    assert re.fullmatch(r"I\d{4} [\d:]{8}\.\d{6} +\d+ test_frame\.py:\d+\] Iteration 1.*", first)
    assert first.split()[8] == "0.01"  # The field that parse_log.sh takes.
    monkeypatch.setenv("GLOG_minloglevel", "1")
    assert run("caffe", "probe").messages == ["careful"]


def test_the_log_file(probe, monkeypatch, tmp_path):
    monkeypatch.delenv("GLOG_logtostderr")
    monkeypatch.setenv("GLOG_log_dir", str(tmp_path / "logs"))
    result = run("caffe", "probe")
    (file,) = (tmp_path / "logs").glob("caffe.*.log.INFO.*")
    assert file.read_text() == result.stderr


@pytest.mark.parametrize(
    ("error", "status", "text"),
    [(FileError("x: gone."), 1, "x: gone.\n"), (KeyboardInterrupt(), 130, "Interrupted.\n")],
)
def test_a_failure_prints_its_message_alone(probe, error, status, text):
    def fail(flags):
        raise error

    probe.run = fail
    assert run("caffe", "probe", status=status).stderr == text


def test_a_closed_pipe_is_silent():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(command_line("--help"), stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_every_command_is_listed_has_help_and_is_installed():
    overview, project = run("recaffe", "--help").stdout, (CHECKOUT / "pyproject.toml").read_text()
    for name, (kind, _) in main.COMMANDS.items():
        assert f"  {name} " in overview
        assert run("recaffe", name, "--help").stdout.startswith(f"usage: recaffe {name}")
        assert kind != main.TOOL or f'{name} = "recaffe.cli.main:{name}"' in project
    assert __version__ in run("caffe", "--version").stdout


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_only_on_a_terminal(capsys, monkeypatch, terminal):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    with progress("[red]name", 4) as advance:
        advance(4)
    assert ("[red]name" in capsys.readouterr().err) == terminal


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_a_name_that_the_output_cannot_encode_is_escaped(tmp_path, monkeypatch, encoding):
    model = tmp_path / "net.prototxt"
    model.write_text(
        'layer { name: "猫" type: "Input" top: "x" input_param { shape { dim: [1, 2] } } }', "utf-8"
    )
    monkeypatch.setenv("PYTHONIOENCODING", encoding)
    done = subprocess.run(command_line("summary", model), capture_output=True, check=True)
    assert rb"\u732b" in done.stdout
