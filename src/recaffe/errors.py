"""Every failure that a user can cause. The message names the place, the cause and the fix."""

import difflib
from collections.abc import Iterable


class RecaffeError(RuntimeError):
    """The base of our errors. pycaffe raises RuntimeError, so old handlers still catch these."""


class FileError(RecaffeError):
    """A file is missing, damaged, of the wrong kind, or cannot be written."""


class DefinitionError(RecaffeError):
    """A net or solver definition is malformed, or its settings make no sense."""


class ShapeError(DefinitionError):
    """Blobs or weights do not have the shapes that a layer needs."""


class DataError(RecaffeError):
    """A record, image or label cannot be used."""


class DivergenceError(RecaffeError):
    """The numbers stopped being finite."""


class DeviceError(RecaffeError):
    """A device is absent, out of memory, or cannot run what was asked."""


class UsageError(RecaffeError):
    """A command or call was given arguments that do not fit together."""


def suggestion(name: str, known: Iterable[str], otherwise: str = "") -> str:
    """The end of a message about an unknown name: the nearest known one, or else other advice."""
    nearest = difflib.get_close_matches(name, list(known), 1)
    advice = f"did you mean {nearest[0]!r}?" if nearest else otherwise
    return f"; {advice}" if advice else ""
