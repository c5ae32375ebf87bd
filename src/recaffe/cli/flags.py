"""Flags as gflags reads them, on top of argparse.

A flag takes one dash or two, then `=value` or a separate value, in any position. A switch is
`--name`, `--noname` or `--name=false`, and never takes a separate value.
"""

import argparse
import difflib
import re
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from recaffe.errors import UsageError

_TRUTH = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(
    ("false", "f", "no", "n", "0"), False
)
_FLAG = re.compile(r"--?([A-Za-z][\w-]*)(?:=(.*))?", re.DOTALL)


class _Switch(argparse.Action):
    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        setattr(namespace, self.dest, option_string == self.option_strings[0])


class _HelpFormatter(argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        text = action.help or ""
        if action.default in (None, False, "", argparse.SUPPRESS) or "default" in text:
            return text
        return f"{text} (default: %(default)s)"


class Parser(argparse.ArgumentParser):
    """Parses flags as Caffe's gflags does.

    Declare values with `add_argument("--name", ...)` and booleans with `add_switch`.
    """

    def __init__(self, program: str, description: str | None = None) -> None:
        super().__init__(
            program, description=description, formatter_class=_HelpFormatter, allow_abbrev=False
        )

    def add_switch(self, name: str, help: str, default: bool = False) -> None:
        """Add the boolean flag `name`, given with or without its dashes."""
        name = name.lstrip("-")
        self.add_argument(
            f"--{name}", f"--no{name}", action=_Switch, nargs=0, default=default, help=help
        )

    def declares(self, name: str) -> bool:
        return self._find(name) is not None

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        flags: list[str] = []
        positionals: list[str] = []
        words = iter(arguments)
        switch = None
        for word in words:
            if switch and word.lower() in ("true", "false"):
                self.error(f"{switch} takes no separate value: write {switch}={word.lower()}")
            switch = None
            if word == "--":
                positionals.extend(words)
            elif match := _FLAG.fullmatch(word):
                name, value = match.groups()
                spelt = self._respell(name, value, words)
                flags.extend(spelt)
                if value is None and "=" not in spelt[0]:
                    switch = f"--{name}"
            else:
                positionals.append(word)
        return self.parse_args([*flags, "--", *positionals] if positionals else flags)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{self.prog}: {message}\nRun `{self.prog} --help` for its usage.")

    def _find(self, name: str) -> str | None:
        for option in (f"--{name}", f"--{name.replace('-', '_')}", f"--{name.replace('_', '-')}"):
            if option in self._option_string_actions:
                return option
        return f"-{name}" if f"-{name}" in self._option_string_actions else None

    def _respell(self, name: str, value: str | None, rest: Iterator[str]) -> list[str]:
        """One flag, as argparse wants it."""
        option = self._find(name)
        if option is None:
            near = difflib.get_close_matches(f"--{name}", self._option_string_actions, n=1)
            self.error(f"unknown flag --{name}" + (f"; did you mean {near[0]}?" if near else ""))
        action = self._option_string_actions[option]
        if action.nargs != 0:
            value = next(rest, None) if value is None else value
            if value is None:
                self.error(f"{option} needs a value")
            return [f"{option}={value}"]
        truth = True if value is None else _TRUTH.get(value.lower())
        if truth is None:
            self.error(f"{option} is true or false, not {value!r}")
        if truth:
            return [option]
        return [other for other in action.option_strings if other != option]


def comma_list(text: str) -> list[str]:
    """An argparse type: `a,b,c`."""
    return [item for item in text.split(",") if item]


def numbers(text: str) -> list[float]:
    """An argparse type: `104,117,123`."""
    return [float(part) for part in comma_list(text.replace(" ", ","))]


def at_least(lowest: int) -> Any:
    """An argparse type: a whole number that is `lowest` or more."""

    def integer(text: str) -> int:
        if int(text) < lowest:
            raise argparse.ArgumentTypeError(f"must be {lowest} or more, not {text}")
        return int(text)

    return integer
