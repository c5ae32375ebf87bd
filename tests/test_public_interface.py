"""What has been released keeps working, and the page and the examples keep to it."""

import ast
import importlib
import json
import re
import subprocess
import sys

import pytest

import recaffe
from recaffe import moved
from tests.support import interface
from tests.support.references import CHECKOUT


def test_every_pinned_name_parameter_and_flag_is_still_there():
    pinned = json.loads(interface.PINNED.read_text("utf-8"))
    assert len(pinned) > 250
    assert interface.breaks(pinned, interface.current()) == []


@pytest.mark.parametrize(
    ("new", "is_kept"),
    [
        (["a", "b=1", "*c=2"], True),
        (["a=None", "b=1", "d=0", "*e=0", "*c=2"], True),
        (["b=1", "a", "*c=2"], False),
        (["a", "b=2", "*c=2"], False),
        (["a", "*b=1", "*c=2"], False),
        (["a", "b=1"], False),
        (["a", "b=1", "*c=2", "*d"], False),
    ],
)
def test_the_pin_tells_an_extension_from_a_break(new, is_kept):
    assert (not interface.breaks({"f": ["a", "b=1", "*c=2"]}, {"f": new})) == is_kept


def test_the_page_lists_every_name():
    listed = set(re.findall(r"`(\w+)`", (CHECKOUT / "docs/public.md").read_text("utf-8")))
    assert set(recaffe.__all__) <= listed


def test_examples_import_only_what_is_public():
    used = []
    for path in (CHECKOUT / "examples").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                used += [(node.module, name.name) for name in node.names]
            elif isinstance(node, ast.Import):
                used += [tuple(name.name.rpartition(".")[::2]) for name in node.names]
    ours = {(module, name) for module, name in used if module.startswith("recaffe")}
    assert ours
    for module, name in ours:
        is_module = f"{module}.{name}" in interface.MODULES
        assert is_module or name in importlib.import_module(module).__all__, (module, name)
        assert module in interface.MODULES


@pytest.mark.parametrize("old", sorted(moved._MOVED))
def test_an_old_module_name_gives_the_new_module(old):
    with pytest.warns(DeprecationWarning, match="is now"):
        sys.modules.pop(f"recaffe.{old}", None)
        module = importlib.import_module(f"recaffe.{old}")
    assert module.__name__ == moved.new_name(f"recaffe.{old}")


def test_what_the_first_releases_examples_imported_still_works(tmp_path):
    (tmp_path / "list").write_text("a\n\nb\n")
    script = "from recaffe.formats.lists import read_lines; print(list(read_lines('list', 'x')))"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.stdout.strip() == b"[(1, 'a'), (3, 'b')]"
