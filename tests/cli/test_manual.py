"""The help, and the pages that list the commands and show how to move to them."""

import argparse
import re

import numpy as np
import pytest

from recaffe.cli.flags import Parser
from recaffe.cli.main import ACTION, COMMANDS, OWN, TOOL, module_of
from recaffe.formats.caffe.schema import pb
from recaffe.net.net import Net
from tests.support.layers import input_text, layer_text
from tests.support.numbers import assert_close
from tests.support.references import CHECKOUT

DOCS = CHECKOUT / "docs"
HEADINGS = {ACTION: ACTION, TOOL: TOOL, OWN: "recaffe's own"}


def arguments(name):
    parser = Parser(name)
    module_of(name).add_flags(parser)
    return parser._actions


def synopsis(name):
    """The command with the arguments that it requires, and its optional positional ones."""
    words = [name]
    for action in arguments(name):
        word = action.metavar or action.dest.upper()
        if not action.option_strings:
            words.append({"?": f"[{word}]", "+": f"{word}..."}.get(action.nargs, word))
        elif action.required:
            words.append(f"{action.option_strings[0]} {word}")
    return " ".join(words).replace("|", r"\|")


@pytest.mark.parametrize("kind", HEADINGS)
def test_the_page_lists_exactly_the_commands_with_their_arguments(kind):
    page = (DOCS / "commands.md").read_text("utf-8")
    section = page.split(f"## {HEADINGS[kind]}\n")[1].split("\n## ")[0]
    listed = re.findall(r"^\| `(.+?)` \|", section, re.MULTILINE)
    assert sorted(listed) == sorted(
        synopsis(name) for name in COMMANDS if COMMANDS[name][0] == kind
    )


@pytest.mark.parametrize("name", COMMANDS)
def test_every_argument_has_help(name):
    assert module_of(name).__doc__
    assert not [action.dest for action in arguments(name) if not action.help]


@pytest.mark.parametrize("name", ["commands", "moving", "inspection", "export"])
def test_a_page_names_only_flags_and_pages_that_exist(name):
    page = (DOCS / f"{name}.md").read_text("utf-8")
    actions = [a for command in COMMANDS for a in arguments(command) if a.help != argparse.SUPPRESS]
    known = {flag for action in actions for flag in action.option_strings}
    # Those that the frame adds to every command, and one of OpenVINO's.
    known |= {"--version", "--log_dir", "--minloglevel", "--compress_to_fp16"}
    assert set(re.findall(r"--[a-z]\w+", page)) <= known
    assert not [link for link in re.findall(r"\]\(([^)#]+)", page) if not (DOCS / link).exists()]


def test_the_ways_of_moving_give_the_same_numbers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dense = 'inner_product_param { num_output: 4 weight_filler { type: "xavier" } }'
    (tmp_path / "deploy.prototxt").write_text(
        input_text({"data": (5, 3, 28, 28)})
        + layer_text("InnerProduct", ["data"], ["scores"], dense, "fc")
        + layer_text("Softmax", ["scores"], ["prob"])
    )
    Net("deploy.prototxt", pb.TEST).save_weights("net.caffemodel")
    picture = np.random.default_rng(0).integers(256, size=(28, 28, 3), dtype=np.uint8)
    results = []
    for code in re.findall(r"```python\n(.*?)```", (DOCS / "moving.md").read_text("utf-8"), re.S):
        names = {"picture": picture, "images": picture.transpose(2, 0, 1)[None] / np.float32(255)}
        exec(code, names)
        results.append(names["prob"].copy())
    first, *others = results
    assert len(others) == 2
    for other in others:
        assert_close(other, first)
