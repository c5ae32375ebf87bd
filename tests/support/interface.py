"""The public names, parameters and flags as data. `python -m tests.support.interface` pins them."""

import importlib
import inspect
import json
import sys
from pathlib import Path

from recaffe.cli.flags import Parser
from recaffe.cli.main import COMMANDS, module_of

PINNED = Path(__file__).parents[1] / "public_interface.json"
MODULES = ["recaffe", "recaffe.ops", "recaffe.detection", "recaffe.dnn", "caffe"]
# Functions return these, and their constructors take the engine's own objects.
_MADE_FOR_THE_USER = ["recaffe.Model", "recaffe.Training", "recaffe.dnn.Net", "recaffe.ops.Tensor"]


def current():
    """By name, the parameters: `name`, `name=default`, and `*` before those by keyword."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            _describe(f"{module.__name__}.{name}", getattr(module, name), found)
    for name in COMMANDS:
        parser = Parser(name)
        module_of(name).add_flags(parser)
        found[f"command {name}"] = _flags(parser)
    return found


def breaks(pinned, now):
    """What a program written against `pinned` could no longer do."""
    return [
        f"{name}({', '.join(old)}) is "
        + (f"now ({', '.join(now[name])})" if name in now else "gone")
        for name, old in pinned.items()
        if name not in now or not _extends(now[name], old)
    ]


def _describe(name, value, found):
    is_ours = str(getattr(value, "__module__", "")).startswith(("recaffe", "caffe"))
    is_called = inspect.isfunction(value) or (inspect.isclass(value) and is_ours)
    is_opaque = name in _MADE_FOR_THE_USER or name.endswith("Error")
    found[name] = _parameters(value) if is_called and not is_opaque else []
    if inspect.isclass(value) and is_ours and not issubclass(value, Exception):
        for member in dir(value):
            if not member.startswith("_") or member in ("__call__", "__iter__", "__len__"):
                function = inspect.getattr_static(value, member)
                found[f"{name}.{member}"] = (
                    _parameters(function) if inspect.isfunction(function) else []
                )


def _parameters(function):
    words = []
    for p in inspect.signature(function).parameters.values():
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            words.append("*..." if p.kind == p.VAR_POSITIONAL else "*keywords=...")
            continue
        is_plain = isinstance(p.default, bool | int | float | str | tuple | None)
        default = "" if p.default is p.empty else f"={p.default!r}" if is_plain else "=..."
        words.append("*" * (p.kind == p.KEYWORD_ONLY) + p.name + default)
    return words


def _flags(parser):
    words = []
    for action in parser._actions:
        if action.option_strings:
            default = "" if action.required else f"={action.default or None!r}"
            words += [f"*{flag}{default}" for flag in action.option_strings]
        else:
            words.append(action.dest + "=None" * (action.nargs in ("?", "*")))
    return words


def _extends(new, old):
    """Whether every call that fitted `old` means the same to `new`."""

    def keeps(now, before):
        return now == before or now.startswith(f"{before}=")

    positional = [[word for word in words if word[0] != "*"] for words in (new, old)]
    in_order = len(positional[0]) >= len(positional[1]) and all(map(keeps, *positional))
    named = all(any(keeps(w.lstrip("*"), before.lstrip("*")) for w in new) for before in old)
    added = [w for w in new if not any(keeps(w.lstrip("*"), b.lstrip("*")) for b in old)]
    return in_order and named and all("=" in word or word == "*..." for word in added)


if __name__ == "__main__":
    now = current()
    if broken := breaks(json.loads(PINNED.read_text("utf-8")), now):
        sys.exit("\n".join(broken))
    lines = [f"{json.dumps(name)}: {json.dumps(words)}" for name, words in sorted(now.items())]
    PINNED.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
