"""A model's class names and image preparation, which travel in its own file.

A prototxt holds them in comments, so that Caffe still reads it, and an ONNX file in its properties:

    # recaffe mean: [104, 117, 123]
    # recaffe labels: ["cat", "dog"]
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from recaffe.errors import DefinitionError
from recaffe.formats.files import PathLike, decode_text, read_bytes

_COMMENT = re.compile(r"^[ \t]*#[ \t]*recaffe[ \t]+(\w+):(.*)$", re.MULTILINE)
_PREFIX = "recaffe."


def _numbers(kind: Any) -> Callable[[Any], bool]:
    def holds(value: Any) -> bool:
        items = value if isinstance(value, list) else [value]
        return bool(items) and all(isinstance(item, kind) for item in items)

    return holds


_CHECKS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "size": (_numbers(int), "a side, or [height, width]"),
    "crop": (_numbers(int), "a side, or [height, width]"),
    "letterbox": (lambda value: isinstance(value, bool), "true or false"),
    "rgb": (lambda value: isinstance(value, bool), "true or false"),
    "mean": (_numbers(int | float), "a number, or a list of them"),
    "std": (_numbers(int | float), "a number, or a list of them"),
    "scale": (lambda value: isinstance(value, int | float), "a number"),
    "labels": (lambda value: isinstance(value, list) and _numbers(str)(value), "a list of names"),
}


def read_comments(path: PathLike) -> dict[str, Any]:
    contents = read_bytes(path, "net definition")
    # Without the zeros, UTF-16 is found too.
    if b"recaffe" not in contents.replace(b"\0", b""):
        return {}
    text, found = decode_text(contents), {}
    for match in _COMMENT.finditer(text):
        if match[1] in _CHECKS:
            line = text.count("\n", 0, match.start()) + 1
            found[match[1]] = _parsed(match[1], match[2], f"{path}:{line}")
    return found


def as_comments(metadata: Mapping[str, Any]) -> str:
    """Lines for the top of a prototxt. JSON keeps any name on its line."""
    return "".join(f"# recaffe {key}: {_text(value)}\n" for key, value in metadata.items())


def read_properties(properties: Mapping[str, str], origin: str) -> dict[str, Any]:
    present = [key for key in _CHECKS if _PREFIX + key in properties]
    return {key: _parsed(key, properties[_PREFIX + key], origin) for key in present}


def as_properties(metadata: Mapping[str, Any]) -> dict[str, str]:
    return {_PREFIX + key: _text(value) for key, value in metadata.items()}


def _text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _parsed(key: str, text: str, place: str) -> Any:
    is_sound, form = _CHECKS[key]
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not is_sound(value):
        raise DefinitionError(
            f"{place}: recaffe's {key} must be {form}, in JSON; not {text.strip()}"
        )
    return value
