"""The names of classes."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from recaffe.errors import UsageError
from recaffe.formats.caffe.prototxt import read_text_message
from recaffe.formats.caffe.schema import pb
from recaffe.formats.datasets.lists import read_lines
from recaffe.formats.files import PathLike


def class_names(source: PathLike | Sequence[str], classes: int, first_label: int) -> dict[int, str]:
    """The names by label, from a label map, a file of lines or a list.

    The background may have a name or not.
    """
    if isinstance(source, str | os.PathLike):
        origin, names = os.fspath(source), [line for _, line in read_lines(source, "list of names")]
        if any(re.match(r"item\s*[:{]", line) for line in names):
            items = read_text_message(source, pb.LabelMap()).item
            return {item.label: item.display_name or item.name for item in items}
    else:
        origin, names = "names", list(source)
    if len(names) not in (classes, first_label + classes):
        raise UsageError(f"{origin} has {len(names)} names, but the model has {classes} classes")
    return dict(enumerate(names, first_label + classes - len(names)))
