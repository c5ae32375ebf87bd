"""The text of a .cfg: `[kind]` headings, each followed by `key=value` lines."""

import math
import re
from dataclasses import dataclass, field

from recaffe.errors import DefinitionError
from recaffe.formats.datasets.lists import read_lines
from recaffe.formats.files import PathLike


@dataclass
class Section:
    path: PathLike
    line: int
    kind: str
    # Each key's line and text.
    entries: dict[str, tuple[int, str]] = field(default_factory=dict)

    def error(self, message: str, key: str = "") -> DefinitionError:
        line = self.entries[key][0] if key in self.entries else self.line
        return DefinitionError(f"{self.path}:{line}: [{self.kind}]: {message}.")

    def text(self, key: str, default: str) -> str:
        return self.entries[key][1] if key in self.entries else default

    def numbers(self, key: str) -> list[float]:
        text = self.text(key, "")
        try:
            values = [float(part) for part in text.split(",") if part]
        except ValueError:
            values = [math.nan]
        if not all(abs(value) < 2**31 for value in values):
            raise self.error(f"{key} must be a number, or several with commas, not {text!r}", key)
        return values

    def integers(self, key: str) -> list[int]:
        values = self.numbers(key)
        if not all(value.is_integer() for value in values):
            raise self.error(f"{key} must be whole, not {self.text(key, '')}", key)
        return [int(value) for value in values]

    def number(self, key: str, default: float) -> float:
        value, *others = self.numbers(key) or [default]
        if others:
            raise self.error(f"{key} takes one number, not {self.text(key, '')}", key)
        return value

    def integer(self, key: str, default: int, least: int = 0) -> int:
        value = self.number(key, default)
        if value < least or value != int(value):
            found = f"not {value:g}" if key in self.entries else "but is missing"
            raise self.error(f"{key} must be a whole number from {least}, {found}", key)
        return int(value)

    def choice(self, key: str, *allowed: str) -> int:
        """The position of its text among these, of which the first is the default."""
        if (text := self.text(key, allowed[0])) not in allowed:
            raise self.error(f"{key}={text} is not supported, only {', '.join(allowed)}", key)
        return allowed.index(text)

    def refuse(self, *keys: str) -> None:
        """For settings that would change the numbers."""
        for key in keys:
            if (value := self.text(key, "0")) not in ("0", "none"):
                raise self.error(f"{key}={value} is not supported", key)


def read_sections(path: PathLike, last_wins: bool = False) -> list[Section]:
    """Parse a .cfg into its sections.

    Of a key given twice, Darknet takes the first, and OpenCV the last.
    """
    sections: list[Section] = []
    for number, written in read_lines(path, "Darknet .cfg"):
        # Darknet drops all white space.
        line = re.sub(r"\s+|[#;].*", "", written)
        key, equals, value = line.partition("=")
        if heading := re.fullmatch(r"\[(\w+)\]", line):
            sections.append(Section(path, number, heading[1]))
        elif key and equals and sections:
            if last_wins or key not in sections[-1].entries:
                sections[-1].entries[key] = number, value
        elif line:
            raise DefinitionError(
                f"{path}:{number}: expected a [section] or its key=value, not {written[:60]!r}."
            )
    if len(sections) < 2 or sections[0].kind not in ("net", "network"):
        raise DefinitionError(f"{path}: a Darknet .cfg begins with [net], and then has layers.")
    return sections
